// Package text turns files, as editors save them, into plain text, and makes anyone's text safe to show.
package text

import (
	"io"
	"os"
	"slices"
	"strings"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const bom = "\ufeff"

// Decode returns a file's content without its byte order mark, and as UTF-8 if it was UTF-16.
// Bytes of any other encoding pass through.
func Decode(data []byte) string {
	switch {
	case len(data) == 0 || len(data)%2 != 0: // not UTF-16
		return strings.TrimLeft(string(data), bom)
	case (data[0] == 0) != (data[1] == 0): // without a mark, UTF-16 shows in the zero half of an ASCII character
		return decode(data, utf.UTF16(utf.Endianness(data[0] != 0), utf.IgnoreBOM).NewDecoder())
	}
	return decode(data, transform.Nop)
}

func decode(data []byte, unmarked transform.Transformer) string {
	data, _, _ = transform.Bytes(utf.BOMOverride(unmarked), data) // these decoders put U+FFFD where others fail
	return strings.TrimLeft(string(data), bom)
}

// Plain is Decode, with lines that end in LF and without DOS's end-of-file mark.
// A backup's passphrase passes it, so any change in its result may lock a user out.
func Plain(data []byte) string { return plainLines(Decode(data)) }

// PlainNoGuess is Plain for a file that may not be text: only a byte order mark makes it UTF-16.
func PlainNoGuess(data []byte) string { return plainLines(decode(data, transform.Nop)) }

var lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")

func plainLines(s string) string { return lineEnds.Replace(strings.TrimRight(s, "\x1a")) }

// ReadLimited returns up to one byte more than limit, so that the caller can tell a file that is too large.
func ReadLimited(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit+1))
}

// Printable makes s one line that cannot drive a terminal. Text from a node, or from a disk's label, passes it
// before it is shown.
func Printable(s string) string {
	return mask(s, func(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar })
}

// PrintableLines is Printable for prose: it keeps newlines, tabs, and the spaces and joiners of other scripts.
func PrintableLines(s string) string {
	return mask(s, func(r rune) bool {
		return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp) && r != '\n' && r != '\t'
	})
}

func mask(s string, unsafe func(rune) bool) string {
	return strings.Map(func(r rune) rune {
		if unsafe(r) {
			return '?'
		}
		return r
	}, s)
}

func HasPrefix(s string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(s, prefix) })
}
