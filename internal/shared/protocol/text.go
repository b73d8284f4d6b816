package protocol

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strings"
	"unicode"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// maxText bounds a line or a field of a node's, in bytes. k3s logs command lines of half this length.
const maxText = 8 << 10

// Scrub makes every string in an answer printable, and bounds its length.
func Scrub[T any](answer *T) { scrub(reflect.ValueOf(answer)) }

func scrub(v reflect.Value) {
	switch v.Kind() {
	case reflect.String:
		if s := v.String(); v.CanSet() {
			v.SetString(text.Printable(s[:min(len(s), maxText)]))
		}
	case reflect.Pointer:
		scrub(v.Elem())
	case reflect.Slice:
		for i := range v.Len() {
			scrub(v.Index(i))
		}
	case reflect.Struct:
		for i := range v.NumField() {
			scrub(v.Field(i))
		}
	}
}

// escapeSequence matches ECMA-48's control sequences, control strings and plain escapes, of 7 and of 8 bits.
// It only tidies: what it misses is harmless once the control characters are gone.
var escapeSequence = regexp.MustCompile(`(?:\x1b\[|\x{9b})[0-?]*[ -/]*[@-~]` +
	`|(?:\x1b[\]PX^_]|[\x{90}\x{98}\x{9d}-\x{9f}])[^\a\x1b\x{9c}]*(?:\a|\x1b\\|\x{9c})` +
	`|\x1b[ -/]*[0-~]`)

// CopyLines copies a node's text as each line arrives. It leaves out escape sequences, all
// control and format characters but the tab, and the end of a line that is too long.
func CopyLines(dst io.Writer, src io.Reader) error {
	r := bufio.NewReaderSize(src, maxText)
	for skipping := false; ; {
		raw, err := r.ReadSlice('\n')
		cut := errors.Is(err, bufio.ErrBufferFull)
		if len(raw) > 0 && !skipping {
			line := strings.Map(func(r rune) rune {
				if r == '\t' || unicode.IsGraphic(r) {
					return r
				}
				return -1
			}, string(escapeSequence.ReplaceAll(raw, nil)))
			if cut {
				line += " [cut]"
			}
			if _, err := fmt.Fprintln(dst, line); err != nil {
				return err
			}
		}
		skipping = cut
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && !cut:
			return err
		}
	}
}

func (s Status) String() string {
	var b strings.Builder
	row := func(label, value string) {
		if value != "" {
			fmt.Fprintf(&b, "%-10s %s\n", label, text.Printable(value))
		}
	}
	row("name", s.Name)
	row("role", string(s.Role))
	row("state", string(s.State))
	row("step", s.Step)
	row("address", strings.TrimSpace(s.Address+" "+s.Interface))
	row("data disk", s.Data())
	row("k3s", s.K3sVersion)
	row("cluster", fmt.Sprintf("%.12s", s.ClusterID))
	row("key", fmt.Sprintf("%.16s", s.Key))
	for _, p := range s.Problems() {
		row("reason", fmt.Sprintf("%s: %s", p.Code, p.Message))
		row("next", p.Next)
	}
	return b.String()
}

// Data names the data disk, and the override if it is set.
func (s Status) Data() string {
	if s.AllowSD {
		return strings.TrimSpace(s.DataDisk + " (allow-sd)")
	}
	return s.DataDisk
}

// Problems returns the reason, if there is one, then the warnings, and then a change that is on trial.
func (s Status) Problems() (all []Problem) {
	if s.Reason != nil {
		all = append(all, *s.Reason)
	}
	all = append(all, s.Warnings...)
	if s.Trial != nil {
		all = append(all, NewProblem(reason.ChangeOnTrial.Errorf("It is revision %d.", s.Trial.Number)))
	}
	return all
}
