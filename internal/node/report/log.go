//go:build linux

package report

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/coreos/go-systemd/v22/journal"

	"github.com/prole-image/prole-image/internal/lib/text"
)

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
