package ext4

import (
	"iter"
	"math/bits"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

type bitmap []byte

func (b bitmap) isSet(i int64) bool { return b[i/8]>>(i%8)&1 == 1 }

func (b bitmap) fill(r run, used bool) {
	for i := r.start; i < r.end(); i++ {
		if used {
			b[i/8] |= 1 << (i % 8)
		} else {
			b[i/8] &^= 1 << (i % 8)
		}
	}
}

// next returns the first bit in [from, limit) that has the given value, or limit.
func (b bitmap) next(from, limit int64, used bool) int64 {
	for from < limit {
		rest := b[from/8]
		if !used {
			rest = ^rest
		}
		rest >>= from % 8
		if rest != 0 {
			return min(limit, from+int64(bits.TrailingZeros8(rest)))
		}
		from += 8 - from%8
	}
	return limit
}

// runs yields the stretches of used or of free bits below limit.
func (b bitmap) runs(limit int64, used bool) iter.Seq[run] {
	return func(yield func(run) bool) {
		for start := b.next(0, limit, used); start < limit; {
			end := b.next(start, limit, !used)
			if !yield(run{start, end - start}) {
				return
			}
			start = b.next(end, limit, used)
		}
	}
}

func (b bitmap) free(limit int64) (n int64) {
	for r := range b.runs(limit, false) {
		n += r.count
	}
	return n
}

// emptyBitmap has n free bits, and after them the set padding that the format demands.
func (f *FS) emptyBitmap(n int64) bitmap {
	b := make(bitmap, f.blockSize)
	b.fill(run{n, 8*f.blockSize - n}, true)
	return b
}

type bitmapKind struct {
	name             string
	block, sum, free field
	perGroup         field // in the superblock
	uninit           int64
}

var (
	ofBlocks = bitmapKind{"block", bgBlockBitmap, bgBlockBitmapSum, bgFreeBlocks, sbGroupBlocks, groupBlockUninit}
	ofInodes = bitmapKind{"inode", bgInodeBitmap, bgInodeBitmapSum, bgFreeInodes, sbGroupInodes, groupInodeUninit}
)

func (f *FS) bitmapChecksum(k bitmapKind, b bitmap) uint32 {
	return crc32c(f.seed, b[:k.perGroup.get(f.super)/8])
}

// bitmap reads one of g's bitmaps, or works it out if it was never written.
func (f *FS) bitmap(g group, k bitmapKind) (b bitmap, err error) {
	count := f.groupInodes
	if k == ofBlocks {
		count = f.span(g.n).count
	}
	switch {
	case !f.groupsChecked() || g.get(bgFlags)&k.uninit == 0:
		b, err = f.readBlock(g.get(k.block))
		if err == nil && f.has(metadataCsum) && !k.sum.matches(g.raw, f.bitmapChecksum(k, b)) {
			err = corrupt("the %s bitmap of group %d has a wrong checksum", k.name, g.n)
		}
	case k == ofBlocks:
		b, err = f.impliedBlockBitmap(g)
	default:
		b = f.emptyBitmap(count)
	}
	if err == nil && b.free(count) != g.get(k.free) {
		err = corrupt("the %s bitmap of group %d disagrees with its free count", k.name, g.n)
	}
	return b, err
}

// impliedBlockBitmap is the bitmap of a group that holds nothing but metadata.
func (f *FS) impliedBlockBitmap(g group) (bitmap, error) {
	span := f.span(g.n)
	b := f.emptyBitmap(span.count)
	mark := func(runs ...run) {
		for _, r := range runs {
			start := max(r.start, span.start)
			b.fill(run{start - span.start, min(r.end(), span.end()) - start}, true)
		}
	}
	mark(run{span.start, f.headBlocks(f.geometry, g.n)})
	mark(f.tables(g)...)
	// The search for other groups' tables is only needed when the count shows that some are here.
	for n := int64(0); n < f.groups() && b.free(span.count) > g.get(bgFreeBlocks); n++ {
		other, err := f.group(n)
		if err != nil {
			return nil, err
		}
		mark(f.tables(other)...)
	}
	return b, nil
}

// writeBitmap stores b, and notes it in g, which the caller then writes.
func (e *Editor) writeBitmap(g group, k bitmapKind, b bitmap) error {
	g.set(bgFlags, g.get(bgFlags)&^k.uninit)
	if e.has(metadataCsum) {
		g.set(k.sum, int64(e.bitmapChecksum(k, b)))
	}
	return e.writeBlock(g.get(k.block), b)
}

func (f *FS) groupBitmap(n int64, k bitmapKind) (group, bitmap, error) {
	g, err := f.group(n)
	if err != nil {
		return g, nil, err
	}
	b, err := f.bitmap(g, k)
	return g, b, err
}

// Used returns, in order, every byte that must be written to a disk full of old
// data for the filesystem to be right, counted from its start. That includes blocks in use that hold only zeros.
func (f *FS) Used() ([]sparse.Range, error) {
	used := sparse.Extend(nil, 0, superOffset)
	for n := range f.groups() {
		_, b, err := f.groupBitmap(n, ofBlocks)
		if err != nil {
			return nil, err
		}
		span := f.span(n)
		for r := range b.runs(span.count, true) {
			used = sparse.Extend(used, (span.start+r.start)*f.blockSize, r.count*f.blockSize)
		}
	}
	return used, nil
}
