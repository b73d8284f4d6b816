package base

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// copyRaw copies a raw image into the empty dst: by sharing its blocks where the
// filesystem can, and otherwise by copying all but its holes. If src is known to
// have holes for all its zeros, the kernel can do that without our looking.
func copyRaw(ctx context.Context, dst, src *os.File, hasHoles bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	before, err := src.Stat()
	if err != nil {
		return err
	}
	if clone(dst, src) {
		return nil
	}
	out := newSink(dst)
	defer out.stop()
	size := before.Size()
	if err := out.resize(size); err != nil {
		return err
	}
	buf := make([]byte, chunkSize)
	for start, end := range sparse.Data(src, 0, size) {
		for hasHoles && start < end && ctx.Err() == nil {
			n := copyRange(dst, src, start, min(end-start, flushEvery))
			// The plain way below takes over from a failure, and can name its cause.
			start, hasHoles = start+n, n > 0
			out.wrote(n)
		}
		if _, _, err := out.pour(ctx, io.NewSectionReader(src, start, end-start), start, buf); err != nil {
			return err
		}
	}
	after, err := src.Stat()
	if err == nil && (after.Size() != size || !after.ModTime().Equal(before.ModTime())) {
		return errChanged
	}
	return err
}

var errChanged = hint.With(errors.New("it changed while it was being read"),
	"wait until nothing writes to it, and try again")
