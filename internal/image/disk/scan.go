package disk

import (
	"cmp"
	"errors"
	"io"
	"io/fs"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// InUse is Used for any partitioned image, whether or not it holds a system.
func InUse(r *io.SectionReader) ([]sparse.Range, error) {
	f := &readOnly{SectionReader: r}
	_, volumes, err := readTable(f, r.Size())
	if err != nil {
		return nil, cmp.Or(f.err, err)
	}
	for _, v := range volumes {
		// A journal that has yet to be replayed may claim blocks that are marked free.
		v.probe(f)
		if v.ext4 != nil && !v.ext4.Clean() {
			v.ext4 = nil
		}
	}
	used, err := (&Image{size: r.Size(), volumes: volumes}).Used()
	return used, cmp.Or(f.err, err)
}

// Contents lists what can be recognised on any disk. A filesystem that starts
// where the disk does has the number 0. The only errors are those of reading.
func Contents(r *io.SectionReader) ([]Partition, error) {
	f := &readOnly{SectionReader: r}
	_, volumes, _ := readTable(f, r.Size()) // a disk need have no table
	var found []Partition
	whole := &volume{Partition: Partition{Size: r.Size()}}
	// Boot code in front of a table often looks like the start of FAT.
	whole.probe(f)
	if whole.Type != "unknown" && (whole.Type != "fat" || len(volumes) == 0) {
		found = append(found, whole.Partition)
	}
	for _, v := range volumes {
		v.probe(f)
		found = append(found, v.Partition)
	}
	return found, f.err
}

// readOnly is a reader in the shape that the libraries want. It keeps the first
// failure, which probing would otherwise take for unknown content.
type readOnly struct {
	*io.SectionReader
	err error
}

func (r *readOnly) ReadAt(p []byte, at int64) (int, error) {
	n, err := r.SectionReader.ReadAt(p, at)
	if r.err == nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}

func (*readOnly) WriteAt([]byte, int64) (int, error) { return 0, errors.ErrUnsupported }
func (*readOnly) Stat() (fs.FileInfo, error)         { return nil, errors.ErrUnsupported }
func (*readOnly) Close() error                       { return nil }
