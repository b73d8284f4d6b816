package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"text/tabwriter"

	"github.com/mattn/go-runewidth"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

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
	bars   liveBars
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

func (u *ui) say(format string, args ...any) { fmt.Fprintf(u, format+"\n", args...) }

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

// screen is a terminal that can redraw.
type screen struct {
	file  *os.File
	color bool
}

// screenOf returns nil for a stream that is no such terminal.
func screenOf(stream io.Writer) *screen {
	f, ok := stream.(*os.File)
	if !ok || !prompt.IsTerminal(f) || os.Getenv("TERM") == "dumb" || !enableEscapes(f) {
		return nil
	}
	return &screen{f, os.Getenv("NO_COLOR") == ""}
}

// size is asked each time, as the window may have changed.
func (s *screen) size() (columns, rows int) {
	columns, rows, err := term.GetSize(int(s.file.Fd()))
	if err != nil || columns == 0 || rows == 0 {
		return 80, 24 // a serial line has no size
	}
	return columns, rows
}

// paint leaves text as it is if colour is not enabled, or color is 0.
func paint(enabled bool, color int, text string) string {
	if !enabled || color == 0 {
		return text
	}
	return fmt.Sprintf("\x1b[1;%dm%s\x1b[0m", color, text)
}

// word takes a `command` as one, so that it can be copied from one line.
var word = regexp.MustCompile("(?:`[^`]*`|\\S)+")

// wrap breaks text into indented lines of at most that many columns, or with 0 into one. It returns at least one.
func wrap(text, indent string, columns int) (lines []string) {
	if columns == 0 {
		return []string{indent + text}
	}
	room, line := max(columns-len(indent), 2), ""
	for _, w := range word.FindAllString(text, -1) {
		if line != "" && runewidth.StringWidth(line+" "+w) <= room {
			line += " " + w
			continue
		}
		for part := range strings.SplitSeq(runewidth.Wrap(w, room), "\n") {
			if line != "" {
				lines = append(lines, indent+line)
			}
			line = part
		}
	}
	return append(lines, indent+line)
}
