package base

import (
	"context"
	"errors"
	"io"
	"os"
)

// follow unpacks a base while it is being downloaded, into a scratch file that enters
// the cache only once the download has passed its check. It may fill dst on the way.
//
// Its errors are not for the user: a fault of the download is the download's to report,
// and any other comes up again when the checked file is unpacked.
func (b *Base) follow(ctx context.Context, dst *os.File) (filled bool, err error) {
	head := make([]byte, headSize)
	n, err := b.arriving.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	if b.format = containerOf(head[:n]); unpackers[b.format] == nil {
		return false, nil
	}
	if dst != nil {
		if err := dst.Truncate(0); err != nil {
			return false, err
		}
	}
	filled, err = b.unpackEntry(ctx, b.arriving.Scratch, dst)
	if err != nil {
		return false, err
	}
	_, sum, err := b.arriving.Wait()
	if err != nil {
		return false, err
	}
	_, err = b.cache.Entry(ctx, kindUnpacked, string(sum), b.Name, func(path string) error {
		return os.Rename(b.arriving.Scratch, path)
	})
	return filled, err
}
