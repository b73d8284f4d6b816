package kernelarg

import (
	"slices"
	"strings"
	"testing"
)

// A line that is cut and joined again gives the kernel the same arguments.
func FuzzFields(f *testing.F) {
	f.Add("root=/dev/sda2  dyndbg=\"file a.c +p\"\t\"a b\"=c -- init")
	f.Fuzz(func(t *testing.T, line string) {
		tokens, closed := Fields(line)
		if !closed {
			return
		}
		if again, ok := Fields(strings.Join(tokens, " ")); !ok || !slices.Equal(again, tokens) {
			t.Errorf("%q has become %q", tokens, again)
		}
		for _, token := range tokens {
			if p := Parse(token); strings.ContainsAny(p.Key, `"=-`) || p.HasValue != strings.Contains(token, "=") {
				t.Errorf("%q is %+v", token, p)
			}
		}
	})
}
