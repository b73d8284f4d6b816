//go:build linux

// Package report shows a node's state wherever someone might look: the journal,
// systemctl, the console, the login banner, the LED, and a file on the boot partition.
package report

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/coreos/go-systemd/v22/journal"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	statusFile = paths.RunDir + "/status.json"
	// BootFile is on the FAT partition, which any laptop can read.
	BootFile = "prole-status.txt"
	motdFile = "/run/motd.d/prole"
)

// Reporter shows each state once. Only one goroutine may call Show.
type Reporter struct {
	Root string
	// BootDir is where the FAT partition is mounted; empty if there is none.
	BootDir string
	Log     *slog.Logger
	Notify  func(string)

	line, settled string
	// shown counts the notices since the reason became code.
	code  reason.Code
	shown int
	led   led

	// identifying guards the fields below it.
	identifying sync.Mutex
	marking     background
	closed      bool
}

// Show brings every place up to date. A place that cannot be written does not stop the node.
func (r *Reporter) Show(s protocol.Status) {
	data, _ := json.Marshal(s) // plain data
	errs := []error{r.write(statusFile, string(data)+"\n")}

	if r.line == "" {
		r.led.show(r.Root, s) // a program that was killed may have left it borrowed
	}
	if line := summary(s); line != r.line {
		r.line = line
		r.Notify(line)
		if s.State == protocol.StateBlocked {
			r.Log.Error(line + " " + s.Reason.Next)
		} else {
			r.Log.Info(line)
		}
	}
	// A boot passes through many states, and only where it ends is worth a write to the boot disk.
	if text := notice(s); s.State != protocol.StateStarting && text != r.settled {
		errs = append(errs, r.showNotice(s, text))
	}
	if err := errors.Join(errs...); err != nil {
		r.Log.Warn("cannot show the node's state", "error", err)
	}
}

func (r *Reporter) showNotice(s protocol.Status, text string) error {
	// A detail that never stays the same, such as a port in an error, must not wear the boot disk.
	const mostPerReason = 5
	var code reason.Code
	if s.Reason != nil {
		code = s.Reason.Code
	}
	if code != r.code {
		r.code, r.shown = code, 0
	}
	if r.shown == mostPerReason {
		return nil
	}
	r.settled, r.shown = text, r.shown+1
	r.toConsoles("\n" + text)
	r.led.show(r.Root, s)
	err := errors.Join(r.write(motdFile, text), r.write(paths.Banner, strings.ReplaceAll(text, `\`, `\\`)+"\n"),
		// agetty watches this file, and then prints its banner again.
		os.WriteFile(filepath.Join(r.Root, "/run/agetty.reload"), nil, 0o600))
	if r.BootDir == "" {
		return err
	}
	return errors.Join(err, r.write(filepath.Join(r.BootDir, BootFile), strings.ReplaceAll(text, "\n", "\r\n")))
}

func (r *Reporter) write(name, text string) error {
	_, err := atomicfile.Write(filepath.Join(r.Root, name), []byte(text), 0o644)
	return err
}

// toConsoles writes to each of the kernel's consoles; /dev/console is only the last of them.
func (r *Reporter) toConsoles(text string) (written bool) {
	active, _ := os.ReadFile(filepath.Join(r.Root, "/sys/class/tty/console/active"))
	for name := range strings.FieldsSeq(string(active)) {
		// A serial line that nobody reads must not hold up the node.
		const flags = syscall.O_WRONLY | syscall.O_NOCTTY | syscall.O_NONBLOCK | syscall.O_CLOEXEC
		fd, err := syscall.Open(filepath.Join(r.Root, "/dev", name), flags, 0)
		if err == nil {
			_, err = syscall.Write(fd, []byte(strings.ReplaceAll(text, "\n", "\r\n")))
			_ = syscall.Close(fd)
		}
		written = written || err == nil
	}
	return written
}

// Read returns what the running node last showed.
func Read(root string) (s protocol.Status, err error) {
	data, err := os.ReadFile(filepath.Join(root, statusFile))
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	return s, err
}

// summary is the state in one line.
func summary(s protocol.Status) string {
	switch {
	case s.State == protocol.StateJoined:
		return fmt.Sprintf("joined as %s %s", s.Role, s.Name)
	case s.Reason == nil:
		return "step " + s.Step
	}
	return text.Printable(fmt.Sprintf("%s at %s (%s): %s", s.State, s.Step, s.Reason.Code, s.Reason.Message))
}

// notice is the state for a person at the machine. A joined node's has no
// address, so that a new lease is no reason to write to the boot disk.
func notice(s protocol.Status) string {
	if s.State == protocol.StateJoined {
		return fmt.Sprintf("prole: %s has joined as %s.\n", s.Name, s.Role)
	}
	if s.Reason == nil {
		return ""
	}
	who, message := strings.TrimSpace(s.Name+" "+s.Address), text.Printable(s.Reason.Message)
	return fmt.Sprintf("prole: %s is blocked (%s).\n  %s\n  Next: %s\n", who, s.Reason.Code, message, s.Reason.Next)
}

// logHandler writes "message key=value" lines. The journal adds the time itself.
type logHandler struct {
	out     io.Writer
	journal bool
	attrs   []slog.Attr
}

// NewLogHandler logs to out, with the priority that the journal reads from a prefix if that is where stderr goes.
func NewLogHandler(out io.Writer) slog.Handler {
	toJournal, _ := journal.StderrIsJournalStream()
	return logHandler{out: out, journal: toJournal}
}

func (h logHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }

func (h logHandler) Handle(_ context.Context, r slog.Record) error {
	line := r.Message
	r.AddAttrs(h.attrs...)
	for attr := range r.Attrs {
		line += " " + attr.String()
	}
	line = text.Printable(line)
	if h.journal {
		priority := journal.PriInfo
		if r.Level >= slog.LevelError {
			priority = journal.PriErr
		} else if r.Level >= slog.LevelWarn {
			priority = journal.PriWarning
		}
		line = fmt.Sprintf("<%d>%s", priority, line)
	}
	_, err := fmt.Fprintln(h.out, line)
	return err
}

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.attrs = slices.Concat(h.attrs, attrs)
	return h
}

func (h logHandler) WithGroup(string) slog.Handler { return h }
