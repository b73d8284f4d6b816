package ext4

import "errors"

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
