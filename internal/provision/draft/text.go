package draft

import (
	"fmt"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// ReadText returns a text file of the base as Linux programs want it, however
// an editor saved it: no byte-order mark, not UTF-16, and lines that end in LF.
func ReadText(tree plan.Tree, p string) (string, error) {
	data, err := tree.ReadFile(Name(p))
	if err == nil {
		data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	}
	if err != nil {
		return "", fmt.Errorf("read %s in the base: %w", p, err)
	}
	text := strings.TrimRight(string(data), "\x00\x1a")
	if strings.Contains(text, "\x00") {
		return "", hint.With(fmt.Errorf("read %s in the base: it holds a NUL byte, so it is damaged or not text", p), "mend it in the base, or use the vendor's image")
	}
	return lineEnds.Replace(text), nil
}
