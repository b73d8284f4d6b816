package fat

import (
	"errors"
	"fmt"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// table is the allocation table. As a fat12.FATTable it keeps the library
// within the clusters that exist.
type table struct {
	geometry
	raw []byte
	// dirtyFrom and dirtyTo bound the bytes that differ from the device.
	dirtyFrom, dirtyTo int
}

func (t *table) ClusterValue(n uint32) uint32 {
	at := int64(n) * int64(t.width) / 8
	switch {
	case t.width == 32:
		return le.Uint32(t.raw[at:]) & t.mask()
	case t.width == 12 && n%2 == 1:
		return uint32(le.Uint16(t.raw[at:]) >> 4)
	}
	return uint32(le.Uint16(t.raw[at:])) & t.mask()
}

func (t *table) SetCluster(n, value uint32) {
	at, length := int(int64(n)*int64(t.width)/8), 2
	switch b := t.raw[at:]; {
	case t.width == 32:
		le.PutUint32(b, le.Uint32(b)&^t.mask()|value)
		length = 4
	case t.width == 12 && n%2 == 1:
		le.PutUint16(b, le.Uint16(b)&0xf|uint16(value)<<4)
	default:
		le.PutUint16(b, le.Uint16(b)&^uint16(t.mask())|uint16(value))
	}
	if t.dirtyTo == 0 {
		t.dirtyFrom = at
	}
	t.dirtyFrom, t.dirtyTo = min(t.dirtyFrom, at), max(t.dirtyTo, at+length)
}

func (t *table) IsEOC(value uint32) bool { return value >= t.mask()-7 }
func (t *table) EOCMarker() uint32       { return t.mask() }
func (t *table) UnusedMarker() uint32    { return 0 }
func (t *table) FATID() uint32           { return t.ClusterValue(0) }
func (t *table) Size() uint32            { return uint32(t.tableSize) }
func (t *table) FromBytes(b []byte)      { copy(t.raw, b) }

// MaxCluster is one past the last cluster, which is how the library's allocator reads it.
func (t *table) MaxCluster() uint32 { return t.clusters + 2 }

// Bytes gives the library nothing to write: it would write megabytes after each
// allocation, and to exactly two tables. See flush.
func (t *table) Bytes() []byte { return nil }

func (t *table) free() (clusters int64) {
	for n := uint32(2); n < t.MaxCluster(); n++ {
		if t.ClusterValue(n) == 0 {
			clusters++
		}
	}
	return clusters
}

// chain returns the clusters from first on. An empty file has first 0, and none.
func (t *table) chain(first uint32) ([]uint32, error) {
	if first == 0 {
		return nil, nil
	}
	var chain []uint32
	for n := first; ; {
		if n < 2 || n >= t.MaxCluster() || len(chain) >= int(t.clusters) {
			return nil, errors.New("the FAT filesystem is damaged: a cluster chain is broken")
		}
		chain = append(chain, n)
		n = t.ClusterValue(n)
		if t.IsEOC(n) {
			return chain, nil
		}
	}
}

// flush writes what changed to every copy of the table, and FAT32's free count.
func (f *FS) flush() error {
	t := f.table
	if t.dirtyTo == 0 {
		return nil
	}
	for i := range f.tables {
		at := f.tableAt + i*f.tableSize + int64(t.dirtyFrom)
		if _, err := f.dev.WriteAt(t.raw[t.dirtyFrom:t.dirtyTo], at); err != nil {
			return fmt.Errorf("write the allocation table: %w", err)
		}
	}
	t.dirtyTo = 0
	if f.infoAt == 0 {
		return nil
	}
	const freeCountAt = 488
	_, err := f.dev.WriteAt(le.AppendUint32(nil, uint32(t.free())), f.infoAt+freeCountAt)
	return err
}

// release zeroes and frees a chain.
func (f *FS) release(first uint32) error {
	chain, err := f.table.chain(first)
	if err != nil {
		return err
	}
	zeros := make([]byte, f.clusterSize)
	for _, n := range chain {
		if _, err := f.dev.WriteAt(zeros, f.clusterAt(n)); err != nil {
			return err
		}
		f.table.SetCluster(n, 0)
	}
	return nil
}

// extents returns where a chain's bytes are.
func (f *FS) extents(first uint32) (ranges []sparse.Range, size int64, err error) {
	chain, err := f.table.chain(first)
	for _, n := range chain {
		ranges = sparse.Extend(ranges, f.clusterAt(n), f.clusterSize)
	}
	return ranges, int64(len(chain)) * f.clusterSize, err
}
