package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/vbauerster/mpb/v8/decor"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/prompt"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// ui is how a command talks to whoever runs it.
type ui struct {
	prompt.Prompt
	stdout, stderr io.Writer
	// live says that stderr is a terminal that can redraw; interactive, that someone can also answer.
	live, interactive, color bool
	// screen is stdout, if that is a terminal that can redraw.
	screen *screen
}

func newUI(stdin io.Reader, stdout, stderr io.Writer) *ui {
	messages := screenOf(stderr)
	return &ui{
		Prompt: prompt.New(stdin, stderr), stdout: stdout, stderr: stderr,
		live:        messages != nil,
		interactive: prompt.IsTerminal(stdin) && prompt.IsTerminal(stderr),
		color:       messages != nil && messages.color,
		screen:      screenOf(stdout),
	}
}

// The ANSI colours of the labels.
const (
	red    = 31
	green  = 32
	yellow = 33
)

func (u *ui) labelled(color int, label, message string) {
	fmt.Fprintln(u.stderr, paint(u.color, color, label), text.PrintableLines(message))
}

func (u *ui) say(format string, args ...any) { fmt.Fprintf(u.stderr, format+"\n", args...) }

// tell says a line that may hold a node's text.
func (u *ui) tell(line string) { u.say("%s", text.Printable(line)) }

func (u *ui) warn(messages ...string) {
	for _, message := range messages {
		u.labelled(yellow, "warning:", message)
	}
}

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

// consent asks before something that cannot be undone. Without a terminal only --yes will do.
func (u *ui) consent(ctx context.Context, yes bool, question string) error {
	if yes {
		return nil
	}
	if !u.interactive {
		return badUsage(errors.New("nothing was changed, as there is no terminal to ask on"),
			"check the above, and add --yes")
	}
	agreed, err := u.Confirm(ctx, question, false)
	if err == nil && !agreed {
		return errors.New("nothing was changed")
	}
	return err
}

// size writes a number of bytes in the unit that suits it.
func size(n int64) string {
	if n < 1024 {
		return fmt.Sprintf("%d B", n)
	}
	return fmt.Sprintf("% .1f", decor.SizeB1024(n))
}
