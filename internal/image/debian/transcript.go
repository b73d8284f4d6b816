package debian

import (
	"bytes"
	"fmt"
	"io"
	"strings"
)

// transcript passes on mmdebstrap's stage lines, and keeps the last lines of
// everything for an error message.
type transcript struct {
	stages  io.Writer
	partial []byte
	last    []string
}

func (t *transcript) Write(p []byte) (int, error) {
	t.partial = append(t.partial, p...)
	for {
		line, rest, ok := bytes.Cut(t.partial, []byte("\n"))
		if !ok {
			return len(p), nil
		}
		t.partial = rest
		t.last = append(t.last[max(0, len(t.last)-24):], string(line))
		stage, ok := strings.CutPrefix(string(line), "I: ")
		if ok && t.stages != nil && strings.HasSuffix(stage, "...") {
			fmt.Fprintln(t.stages, "  debian:", stage)
		}
	}
}

func (t *transcript) tail() string {
	return "  " + strings.Join(t.last, "\n  ") + string(t.partial)
}
