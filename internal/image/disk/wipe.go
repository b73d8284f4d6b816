package disk

import (
	"context"
	"fmt"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// swapHeader is the part of a swap partition that says what it is.
const swapHeader = 4096

// Wipe zeroes what no file holds: free blocks, spent journals and swap. In a base that
// has been used, they still have the content of deleted files and of earlier versions.
func (im *Image) Wipe(ctx context.Context) error {
	used, err := im.Used()
	if err != nil {
		return err
	}
	var stale []sparse.Range
	var done int64
	for _, r := range append(used, sparse.Range{Offset: im.size}) {
		stale, done = sparse.Extend(stale, done, r.Offset-done), r.End()
	}
	for _, v := range im.volumes {
		if v.Type == "swap" {
			stale = sparse.Extend(stale, v.Offset+swapHeader, v.Size-swapHeader)
		}
		if v.ext4 == nil {
			continue
		}
		journal, err := v.ext4.SpentJournal()
		if err != nil {
			return fmt.Errorf("map partition %d: %w", v.Number, err)
		}
		for _, r := range journal {
			stale = sparse.Extend(stale, v.Offset+r.Offset, r.Length)
		}
	}
	buf := make([]byte, mib/4)
	for _, r := range stale {
		for start, end := range sparse.Data(im.file, r.Offset, r.End()) {
			if err := im.zero(ctx, buf, start, end); err != nil {
				return err
			}
		}
	}
	return nil
}

// zero writes only where there is something else, so that holes stay.
func (im *Image) zero(ctx context.Context, buf []byte, start, end int64) error {
	for at := start; at < end && ctx.Err() == nil; at += int64(len(buf)) {
		p := buf[:min(int64(len(buf)), end-at)]
		if _, err := im.file.ReadAt(p, at); err != nil {
			return err
		}
		if sparse.IsZero(p) {
			continue
		}
		clear(p)
		if _, err := im.file.WriteAt(p, at); err != nil {
			return err
		}
	}
	return ctx.Err()
}
