package protocol

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"unicode"
	"unicode/utf8"
)

var nodeText = map[string]string{
	"plain\ttext, Ærø 日本\n\nlast":                  "plain\ttext, Ærø 日本\n\nlast\n",
	"\x1b[1;31mred\x1b[0m\r\n":                     "red\n",
	"a\x1b]0;title\ab\x1b]52;c;aGk=\x1b\\c\n":      "abc\n",
	"a\x1b]0;never ended\nnext\n":                  "a0;never ended\nnext\n",
	"a\u009b2Jb\u0090q\u009cc\u0085d\x9be\n":       "abcd\ufffde\n",
	"a\x1bcb\x1b(0c\x1b\n":                         "abc\n",
	"a\u202eb\u2066c\u200fd\u2028e\bf\x00g\x7f\n":  "abcdefg\n",
	strings.Repeat("x", 3*maxText+1) + "\nafter\n": strings.Repeat("x", maxText) + " [cut]\nafter\n",
}

func TestCopyLines(t *testing.T) {
	for text, want := range nodeText {
		var got strings.Builder
		if err := CopyLines(&got, iotest.OneByteReader(strings.NewReader(text))); err != nil || got.String() != want {
			t.Errorf("%.60q gives %.60q, %v", text, got.String(), err)
		}
	}
	var got strings.Builder
	err := CopyLines(&got, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF)))
	if !errors.Is(err, io.ErrUnexpectedEOF) || got.String() != "half\n" {
		t.Errorf("a cut gives %q, %v", got.String(), err)
	}
}

func FuzzCopyLines(f *testing.F) {
	for text := range nodeText {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var got strings.Builder
		if err := CopyLines(&got, strings.NewReader(text)); err != nil {
			t.Fatal(err)
		}
		if !utf8.ValidString(got.String()) || strings.ContainsFunc(got.String(), func(r rune) bool {
			return r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp)
		}) {
			t.Errorf("%q gives %q", text, got.String())
		}
	})
}

func TestScrubReachesEveryString(t *testing.T) {
	s := Status{
		Name: "a\x1b", State: "b\u009b", Reason: &Problem{Code: "c\u202e"},
		Warnings: []Problem{{Next: "d\n", Message: strings.Repeat("x", 2*maxText)}},
	}
	Scrub(&s)
	got := s.Name + string(s.State) + string(s.Reason.Code) + s.Warnings[0].Next
	if got != "a?b?c?d?" || len(s.Warnings[0].Message) != maxText {
		t.Errorf("got %q, and a message of %d bytes", got, len(s.Warnings[0].Message))
	}
}
