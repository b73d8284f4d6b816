//go:build unix

// Package terminal runs a program in a pseudo-terminal, and shows a test the
// screen as a user would see it: after wrapping, redrawing and scrolling.
package terminal

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/hinshun/vt10x"
)

// The size of the screen. It is tall, since what scrolls off is lost.
const (
	Columns = 80
	Rows    = 60
)

// Keys for Type.
const (
	Enter = "\r"
	CtrlC = "\x03"
	CtrlD = "\x04"
)

// Terminal is a running program and its screen.
type Terminal struct {
	// Timeout bounds each Await and Wait.
	Timeout time.Duration

	t      testing.TB
	cmd    *exec.Cmd
	pty    *os.File
	screen vt10x.Terminal
	// ended is closed once the program has exited and all its output is on the screen.
	ended chan struct{}
}

// Start runs cmd with the terminal as its controlling one, and as each stream
// that cmd leaves unset. TERM is xterm, unless cmd.Env differs from the test's
// own on that. The program is killed when the test ends.
func Start(t testing.TB, cmd *exec.Cmd) *Terminal {
	t.Helper()
	cmd.Env = cmd.Environ()
	if name := lastTERM(cmd.Env); name == "" || name == os.Getenv("TERM") {
		cmd.Env = append(cmd.Env, "TERM=xterm")
	}
	master, err := pty.StartWithSize(cmd, &pty.Winsize{Cols: Columns, Rows: Rows})
	if err != nil {
		t.Fatalf("start %s in a terminal: %v", cmd.Path, err)
	}
	term := &Terminal{
		Timeout: 2 * time.Minute, t: t, cmd: cmd, pty: master, ended: make(chan struct{}),
		screen: vt10x.New(vt10x.WithSize(Columns, Rows), vt10x.WithWriter(master)),
	}
	go func() {
		defer close(term.ended)
		// Reading fails once the program's side is closed.
		for output := bufio.NewReader(master); ; {
			r, _, err := output.ReadRune()
			if err != nil {
				break
			}
			_, _ = term.screen.Write([]byte(string(r))) // whole characters, or the emulator drops the halves
		}
		_ = cmd.Wait() // Wait gives the status
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = master.Close()
	})
	return term
}

func lastTERM(env []string) (name string) {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, "TERM="); ok {
			name = value
		}
	}
	return name
}

// Type presses keys.
func (term *Terminal) Type(keys string) {
	term.t.Helper()
	if _, err := term.pty.WriteString(keys); err != nil {
		term.t.Fatalf("type %q: %v", keys, err)
	}
}

// Screen returns the rows, without the blanks to their right and below them.
func (term *Terminal) Screen() string {
	rows := strings.Split(term.screen.String(), "\n")
	for i, row := range rows {
		rows[i] = strings.TrimRight(row, " ")
	}
	return strings.TrimRight(strings.Join(rows, "\n"), "\n")
}

// Await waits until the screen shows text, and returns that screen. It ends the
// test if the program exits first.
func (term *Terminal) Await(text string) string {
	term.t.Helper()
	deadline := time.After(term.Timeout)
	for ended := false; ; {
		screen := term.Screen()
		if strings.Contains(screen, text) {
			return screen
		}
		if ended {
			term.t.Fatalf("the program ended without showing %q:\n%s", text, screen)
		}
		select {
		case <-term.ended:
			ended = true
		case <-deadline:
			term.t.Fatalf("the screen does not show %q:\n%s", text, screen)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Wait waits for the program to exit, and returns its status, or -1 if a signal ended it.
func (term *Terminal) Wait() int {
	term.t.Helper()
	select {
	case <-term.ended:
	case <-time.After(term.Timeout):
		term.t.Fatalf("the program does not end:\n%s", term.Screen())
	}
	return term.cmd.ProcessState.ExitCode()
}
