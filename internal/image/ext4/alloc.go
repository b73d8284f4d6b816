package ext4

import (
	"errors"
	"iter"
	"math/bits"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// ErrNoSpace means that the filesystem has too few free blocks or inodes.
// It is left intact, so the caller may grow it and try again.
var ErrNoSpace = errors.New("no space left in the ext4 filesystem")

// longRun is the length of a hole worth putting part of a large file in.
const longRun = 256

// allocBlocks takes count blocks, or none, starting the search in the owner's group.
func (e *Editor) allocBlocks(owner *inode, count int64) ([]run, error) {
	if count > e.freeBlocks {
		return nil, ErrNoSpace
	}
	var taken []run
	for _, shortest := range []int64{longRun, 1} {
		for i := int64(0); i < e.groups() && count > 0; i++ {
			runs, err := e.allocInGroup((e.groupOf(owner.n)+i)%e.groups(), count, shortest)
			if err != nil {
				return nil, err
			}
			for _, r := range runs {
				count -= r.count
			}
			taken = append(taken, runs...)
		}
	}
	if count > 0 {
		return nil, corrupt("its groups have fewer free blocks than they claim")
	}
	return taken, nil
}

// allocInGroup takes up to count blocks from holes that are long enough.
func (e *Editor) allocInGroup(n, count, shortest int64) ([]run, error) {
	g, err := e.group(n)
	if err != nil || g.get(bgFreeBlocks) < min(count, shortest) {
		return nil, err
	}
	b, err := e.bitmap(g, ofBlocks)
	if err != nil {
		return nil, err
	}
	span := e.span(n)
	var taken []run
	for r := range b.runs(span.count, false) {
		if r.count < min(count, shortest) {
			continue
		}
		r.count = min(r.count, count)
		b.fill(r, true)
		g.add(bgFreeBlocks, -r.count)
		e.freeBlocks -= r.count
		taken = append(taken, run{span.start + r.start, r.count})
		count -= r.count
		if count == 0 {
			break
		}
	}
	if taken == nil {
		return nil, nil
	}
	return taken, e.commitBitmap(g, ofBlocks, b)
}

func (e *Editor) commitBitmap(g group, k bitmapKind, b bitmap) error {
	if err := e.writeBitmap(g, k, b); err != nil {
		return err
	}
	return e.writeGroup(g)
}

// freeRuns zeroes blocks and gives them back.
func (e *Editor) freeRuns(runs []run) error {
	for _, r := range runs {
		for r.count > 0 {
			n := (r.start - e.firstBlock) / e.groupBlocks
			part := run{r.start, min(r.count, e.span(n).end()-r.start)}
			if err := e.freeInGroup(n, part); err != nil {
				return err
			}
			r = run{part.end(), r.count - part.count}
		}
	}
	return nil
}

func (e *Editor) freeInGroup(n int64, r run) error {
	g, b, err := e.groupBitmap(n, ofBlocks)
	if err != nil {
		return err
	}
	bits := run{r.start - e.span(n).start, r.count}
	if b.next(bits.start, bits.end(), false) < bits.end() {
		return corrupt("a file holds free blocks near block %d", r.start)
	}
	if err := e.zero(r); err != nil {
		return err
	}
	b.fill(bits, false)
	g.add(bgFreeBlocks, r.count)
	e.freeBlocks += r.count
	return e.commitBitmap(g, ofBlocks, b)
}

// allocInode takes the first free inode in or after the group of parent.
func (e *Editor) allocInode(parent *inode, isDir bool) (int64, error) {
	for i := range e.groups() {
		g, err := e.group((e.groupOf(parent.n) + i) % e.groups())
		if err != nil {
			return 0, err
		}
		if g.get(bgFreeInodes) == 0 {
			continue
		}
		b, err := e.bitmap(g, ofInodes)
		if err != nil {
			return 0, err
		}
		index := b.next(0, e.groupInodes, false)
		n := g.n*e.groupInodes + index + 1
		if n < e.firstInode {
			return 0, corrupt("the reserved inode %d is marked free", n)
		}
		if err := e.extendTable(g, index); err != nil {
			return 0, err
		}
		return n, e.markInode(g, b, index, isDir, true)
	}
	return 0, ErrNoSpace
}

// extendTable moves the end of the used part of g's inode table past index.
// Beyond that end, a lazily made table holds whatever the disk held before.
func (e *Editor) extendTable(g group, index int64) error {
	if !e.groupsChecked() || index < e.groupInodes-g.get(bgUnusedInodes) {
		return nil
	}
	g.set(bgUnusedInodes, e.groupInodes-index-1)
	at := index * e.inodeSize
	if err := e.writeAt(make([]byte, e.blockSize-at%e.blockSize), g.get(bgInodeTable)*e.blockSize+at); err != nil {
		return err
	}
	// As the kernel does, give a group a real block bitmap once it has an inode in use.
	b, err := e.bitmap(g, ofBlocks)
	if err != nil {
		return err
	}
	return e.writeBitmap(g, ofBlocks, b)
}

func (e *Editor) markInode(g group, b bitmap, index int64, isDir, used bool) error {
	change := int64(-1)
	if used {
		change = 1
	}
	b.fill(run{index, 1}, used)
	g.add(bgFreeInodes, -change)
	e.freeInodes -= change
	if isDir {
		g.add(bgDirs, change)
	}
	return e.commitBitmap(g, ofInodes, b)
}

// freeInode zeroes an inode and gives it back.
func (e *Editor) freeInode(in *inode) error {
	g, b, err := e.groupBitmap(e.groupOf(in.n), ofInodes)
	if err != nil {
		return err
	}
	index := (in.n - 1) % e.groupInodes
	if !b.isSet(index) {
		return corrupt("inode %d is in use and marked free", in.n)
	}
	if err := e.writeAt(make([]byte, e.inodeSize), in.at); err != nil {
		return err
	}
	return e.markInode(g, b, index, in.isDir(), false)
}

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
