package ext4

import (
	"errors"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// Locate returns where a file of up to one block has its content, counted from the filesystem's
// start. No checksum covers that, so it can be written over with nothing else changed.
func (f *FS) Locate(name string) (sparse.Range, error) {
	return withInode(f, "locate", name, true, func(in *inode) (sparse.Range, error) {
		m, err := f.blockMap(in)
		if err != nil {
			return sparse.Range{}, err
		}
		x, found := m.find(0)
		if in.isDir() || in.get(inSize) > f.blockSize || !found || x.logical != 0 || x.unwritten {
			return sparse.Range{}, errors.New("it is not a file of one block")
		}
		return sparse.Range{Offset: x.start * f.blockSize, Length: in.get(inSize)}, nil
	})
}
