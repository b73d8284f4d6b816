package cli

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"

	"golang.org/x/term"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// ui is how a command talks to whoever runs it.
type ui struct {
	stdin          *bufio.Reader
	stdout, stderr io.Writer
	// live says that stderr is a terminal that can redraw; interactive, that someone can also answer.
	live, interactive, color bool
	// screen is stdout, if that is a terminal that can redraw.
	screen *screen
}

func newUI(stdin io.Reader, stdout, stderr io.Writer) *ui {
	messages := screenOf(stderr)
	return &ui{
		stdin: bufio.NewReader(stdin), stdout: stdout, stderr: stderr,
		live:        messages != nil,
		interactive: isTerminal(stdin) && isTerminal(stderr),
		color:       messages != nil && messages.color,
		screen:      screenOf(stdout),
	}
}

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// The ANSI colours of the labels.
const (
	red    = 31
	green  = 32
	yellow = 33
)

func (u *ui) labelled(color int, label, text string) {
	if u.color {
		label = paint(color, label)
	}
	fmt.Fprintln(u.stderr, label, printable(text))
}

func (u *ui) say(format string, args ...any) { fmt.Fprintf(u.stderr, format+"\n", args...) }
func (u *ui) warn(text string)               { u.labelled(yellow, "warning:", text) }
func (u *ui) next(format string, args ...any) {
	u.labelled(green, "next:", fmt.Sprintf(format, args...))
}

func (u *ui) fail(err error) {
	u.labelled(red, "error:", err.Error())
	if next := hint.Next(err); next != "" {
		u.next("%s", next)
	}
}

// table aligns tab-separated columns on stdout. The caller flushes it.
func (u *ui) table() *tabwriter.Writer { return tabwriter.NewWriter(u.stdout, 0, 0, 2, ' ', 0) }

// printable keeps text that came from an image or a server from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) && r != '\n' && r != '\t' {
			return '?'
		}
		return r
	}, text)
}

// ask returns the line that is typed, or fallback for an empty one.
func (u *ui) ask(ctx context.Context, question, fallback string) (string, error) {
	if fallback != "" {
		question += " [" + fallback + "]"
	}
	fmt.Fprint(u.stderr, question, " ")
	type reply struct {
		line string
		err  error
	}
	// A read from a terminal cannot be cancelled, so Ctrl-C leaves it behind.
	typed := make(chan reply, 1)
	go func() {
		line, err := u.stdin.ReadString('\n')
		typed <- reply{line, err}
	}()
	select {
	case <-ctx.Done():
		u.say("")
		return "", ctx.Err()
	case r := <-typed:
		if r.err != nil {
			u.say("")
			return "", hint.With(fmt.Errorf("no answer was given: %w", r.err), "run it again and answer, or add --yes")
		}
		return cmp.Or(strings.TrimSpace(r.line), fallback), nil
	}
}

// confirm asks until the answer is yes or no.
func (u *ui) confirm(ctx context.Context, question string, fallback bool) (bool, error) {
	choices := "y/N"
	if fallback {
		choices = "Y/n"
	}
	for {
		answer, err := u.ask(ctx, question, choices)
		switch {
		case err != nil:
			return false, err
		case answer == choices:
			return fallback, nil
		case strings.HasPrefix("yes", strings.ToLower(answer)):
			return true, nil
		case strings.HasPrefix("no", strings.ToLower(answer)):
			return false, nil
		}
	}
}

// size writes a number of bytes in the unit that suits it.
func size(n int64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	value, units := float64(n)/1024, "KMGT"
	for ; value >= 1024 && len(units) > 1; units = units[1:] {
		value /= 1024
	}
	return fmt.Sprintf("%.1f %ciB", value, units[0])
}
