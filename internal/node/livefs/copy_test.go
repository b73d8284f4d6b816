//go:build linux

package livefs

import (
	"context"
	"errors"
	"os"
	"testing"
)

func TestCompareGoesByBytesAndNotByHoles(t *testing.T) {
	const size = 1 << 40
	file := func(size int64, writes map[int64][]byte) (dir string) {
		dir = t.TempDir()
		f, err := os.Create(dir + "/replica.img")
		for at, data := range writes {
			_, writeErr := f.WriteAt(data, at)
			err = errors.Join(err, writeErr)
		}
		if err := errors.Join(err, f.Truncate(size), f.Close()); err != nil {
			t.Fatal(err)
		}
		return dir
	}
	one, noSync := []byte{1}, func(context.Context, string, ...string) ([]byte, error) { return nil, nil }
	original := file(size, map[int64][]byte{1 << 30: one})
	for name, c := range map[string]struct {
		dir  string
		want error
	}{
		"zeros for a hole": {file(size, map[int64][]byte{1 << 30: one, 1 << 20: make([]byte, 1<<20)}), nil},
		"a byte moved":     {file(size, map[int64][]byte{1 << 31: one}), ErrDiffers},
		"a last byte":      {file(size, map[int64][]byte{1 << 30: one, size - 1: one}), ErrDiffers},
		"a shorter hole":   {file(size-1, map[int64][]byte{1 << 30: one}), ErrDiffers},
	} {
		if err := Compare(t.Context(), noSync, original, c.dir); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}
