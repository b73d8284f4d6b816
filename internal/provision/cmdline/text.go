package cmdline

import (
	"errors"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// editorMarks are what editors and web pages leave in a file, unseen.
var editorMarks = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "", "\u200b", "", "\u00a0", " ", "\x1a", "")

// Text returns a boot file's content with plain line ends and no byte order
// mark, from UTF-8 or UTF-16. Bytes of any other encoding pass through.
func Text(content []byte) (string, error) {
	plain := text.Decode(content)
	// Taking one mark out can bring the bytes of another together.
	for previous := ""; plain != previous; {
		previous, plain = plain, editorMarks.Replace(plain)
	}
	plain = strings.TrimRight(plain, "\x00")
	if strings.Contains(plain, "\x00") || strings.Contains(plain, "\xff\xfe") || strings.Contains(plain, "\xfe\xff") {
		return "", hint.With(errors.New("it is not a text file"), "save it again as plain UTF-8 text")
	}
	return plain, nil
}
