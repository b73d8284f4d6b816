package draft

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// ReadText returns a text file of the base as Linux programs want it, however an editor saved it:
// no byte-order mark, not UTF-16, and lines that end in LF. A missing file is empty.
func ReadText(tree plan.Tree, p string) (string, error) {
	data, err := tree.ReadFile(Name(p))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read %s in the base: %w", p, err)
	}
	plain := strings.TrimRight(text.PlainNoGuess(data), "\x00\x1a")
	if strings.Contains(plain, "\x00") {
		return "", Damaged(p, "it holds a NUL byte, so it is damaged or not text")
	}
	return plain, nil
}

// Damaged is the error for a file of the base that cannot be understood.
func Damaged(p, why string) error {
	return hint.With(fmt.Errorf("read %s in the base: %s", p, why), "fix it in the base, or use the vendor's image")
}
