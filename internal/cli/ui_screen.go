package cli

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/mattn/go-runewidth"
	"golang.org/x/term"

	"github.com/prole-image/prole-image/internal/lib/prompt"
)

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
