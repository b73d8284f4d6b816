package cmdline

import (
	"bytes"
	"errors"
	"strings"

	"golang.org/x/text/encoding/unicode"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// editorMarks are what editors and web pages leave in a file, unseen.
var editorMarks = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "", "\u200b", "", "\u00a0", " ", "\x1a", "")

// Text returns a boot file's content with plain line ends and no byte order
// mark, from UTF-8 or UTF-16. Bytes of any other encoding pass through.
func Text(content []byte) (string, error) {
	if order, ok := utf16Order(content); ok {
		decoded, err := unicode.UTF16(order, unicode.IgnoreBOM).NewDecoder().Bytes(content)
		if err != nil {
			return "", err
		}
		content = decoded
	}
	text := string(content)
	// Taking one mark out can bring the bytes of another together.
	for previous := ""; text != previous; {
		previous, text = text, editorMarks.Replace(text)
	}
	text = strings.TrimRight(text, "\x00")
	if strings.Contains(text, "\x00") || strings.Contains(text, "\xff\xfe") || strings.Contains(text, "\xfe\xff") {
		return "", hint.With(errors.New("it is not a text file"), "save it again as plain UTF-8 text")
	}
	return text, nil
}

func utf16Order(b []byte) (unicode.Endianness, bool) {
	switch {
	case bytes.HasPrefix(b, []byte{0xff, 0xfe}), len(b) >= 4 && b[0] != 0 && b[1] == 0 && b[2] != 0 && b[3] == 0:
		return unicode.LittleEndian, true
	case bytes.HasPrefix(b, []byte{0xfe, 0xff}), len(b) >= 4 && b[0] == 0 && b[1] != 0 && b[2] == 0 && b[3] != 0:
		return unicode.BigEndian, true
	}
	return unicode.LittleEndian, false
}
