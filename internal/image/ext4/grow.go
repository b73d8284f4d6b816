package ext4

import (
	"fmt"
	"math"
	"math/bits"
)

// minGroupData is the least room for data that makes a last group worth having, as in mke2fs.
const minGroupData = 50

const useResize2fs = "enlarge it with resize2fs instead"

// Grow extends the filesystem to fill size bytes, which the device must already
// hold. Like resize2fs, it leaves out a tail too short to be a block group. If
// the filesystem cannot reach that size, nothing is changed.
func (e *Editor) Grow(size int64) error {
	next, err := e.planGrowth(size)
	if err == nil && next.blocks > e.blocks {
		err = e.grow(next)
	}
	if err != nil {
		return fmt.Errorf("grow the ext4 filesystem to %d bytes: %w", size, err)
	}
	return nil
}

func (e *Editor) planGrowth(size int64) (geometry, error) {
	next := e.geometry
	if size < e.Size() {
		return next, fmt.Errorf("it has %d already, and cannot shrink", e.Size())
	}
	if size > e.maxBlocks()*e.blockSize+e.blockSize-1 {
		return next, fmt.Errorf("its group table and counters have room for %d at most; "+useResize2fs,
			e.maxBlocks()*e.blockSize)
	}
	resize := func(blocks int64) {
		next.blocks = blocks
		next.reservedGDT = e.reservedGDT - (e.plainDescBlocks(next) - e.plainDescBlocks(e.geometry))
	}
	resize(size / e.blockSize)
	overhead := func(n int64) int64 { return e.headBlocks(next, n) + 2 + e.tableBlocks() }
	if last := next.groups() - 1; last >= e.groups() && next.span(last).count < overhead(last)+minGroupData {
		resize(next.span(last).start)
	}
	for n := e.groups(); n < next.groups(); n++ {
		if overhead(n) > next.span(n).count {
			return next, fmt.Errorf("groups of %d blocks are too small for their tables; "+useResize2fs, e.groupBlocks)
		}
	}
	if err := e.readAt(make([]byte, 1), next.blocks*e.blockSize-1); err != nil {
		return next, fmt.Errorf("the image is too short: %w", err)
	}
	return next, nil
}

// maxBlocks is the size that can be reached without moving any data.
func (e *Editor) maxBlocks() int64 {
	groups := math.MaxUint32 / e.groupInodes
	if !e.has(metaBG) {
		groups = min(groups, (e.descBlocks()+e.reservedGDT)*e.descsPerBlock())
	}
	blocks := min(e.firstBlock+groups*e.groupBlocks, 1<<47)
	if !e.has(bit64) || e.has(resizeInode) {
		blocks = min(blocks, math.MaxUint32)
	}
	return max(blocks, e.blocks)
}

func (e *Editor) grow(next geometry) error {
	old := e.geometry
	last, b, err := e.groupBitmap(old.groups()-1, ofBlocks)
	if err != nil {
		return err
	}
	var reserve *inode
	if e.has(resizeInode) {
		reserve, err = e.inode(resizeInodeNo)
		if err != nil {
			return err
		}
		if !e.holds(run{reserveList(reserve), 1}) {
			return corrupt("the resize inode has no list of blocks")
		}
	}

	e.geometry, e.grown = next, true
	gained := run{old.span(last.n).count, next.span(last.n).count - old.span(last.n).count}
	b.fill(gained, false)
	last.add(bgFreeBlocks, gained.count)
	e.freeBlocks += gained.count
	if err := e.commitBitmap(last, ofBlocks, b); err != nil {
		return err
	}
	for n := old.groups(); n < next.groups(); n++ {
		if err := e.addGroup(n); err != nil {
			return err
		}
	}

	// Root's reserve keeps its share.
	hi, lo := bits.Mul64(min(uint64(e.sized(sbRootBlocks).get(e.super)), uint64(old.blocks)), uint64(next.blocks))
	rootBlocks, _ := bits.Div64(hi, lo, uint64(old.blocks))
	e.sized(sbRootBlocks).set(e.super, int64(rootBlocks))
	e.sized(sbBlocks).set(e.super, next.blocks)
	sbInodes.set(e.super, next.inodes())
	sbReservedGDT.set(e.super, next.reservedGDT)
	sbOverhead.set(e.super, 0) // has the kernel count it again
	if reserve == nil {
		return nil
	}
	return e.writeResizeInode(reserve)
}

// addGroup lays out an empty group that holds its own tables, as any feature set allows.
func (e *Editor) addGroup(n int64) error {
	span, head := e.span(n), e.headBlocks(e.geometry, n)
	used := head + 2 + e.tableBlocks()
	if err := e.zero(run{span.start, used}); err != nil {
		return err
	}
	if n%e.descsPerBlock() == 0 {
		if err := e.zero(run{e.descBlock(n / e.descsPerBlock()), 1}); err != nil {
			return err
		}
	}
	g := group{record{n, make([]byte, e.descSize)}}
	g.set(bgBlockBitmap, span.start+head)
	g.set(bgInodeBitmap, span.start+head+1)
	g.set(bgInodeTable, span.start+head+2)
	g.set(bgFreeBlocks, span.count-used)
	g.set(bgFreeInodes, e.groupInodes)
	if e.groupsChecked() {
		g.set(bgFlags, groupTableZeroed)
		g.set(bgUnusedInodes, e.groupInodes)
	}
	e.freeBlocks += span.count - used
	e.freeInodes += e.groupInodes
	if err := e.writeBitmap(g, ofInodes, e.emptyBitmap(e.groupInodes)); err != nil {
		return err
	}
	b := e.emptyBitmap(span.count)
	b.fill(run{0, used}, true)
	return e.commitBitmap(g, ofBlocks, b)
}

// reserveList returns the resize inode's doubly indirect block.
func reserveList(in *inode) int64 { return int64(le.Uint32(in.root()[4*(directBlocks+1):])) }

// writeResizeInode renews the file that owns the reserved descriptor blocks: its
// list names each of them, and each of them names its own backups. The kernel
// checks all of that before it grows a mounted filesystem.
func (e *Editor) writeResizeInode(in *inode) error {
	pointers := e.blockSize / 4
	var backups []int64
	for n := int64(1); n < e.groups() && int64(len(backups)) < pointers; n++ {
		if e.superBlocks(n) == 1 {
			backups = append(backups, n*e.groupBlocks)
		}
	}
	list, b := make([]byte, e.blockSize), make([]byte, e.blockSize)
	for i := e.descBlocks(); i < e.descBlocks()+e.reservedGDT; i++ {
		at := e.firstBlock + 1 + i
		le.PutUint32(list[i%pointers*4:], uint32(at))
		for j, distance := range backups {
			le.PutUint32(b[4*j:], uint32(at+distance))
		}
		if err := e.writeBlock(at, b); err != nil {
			return err
		}
	}
	if err := e.writeBlock(reserveList(in), list); err != nil {
		return err
	}
	in.set(inSectors, (1+e.reservedGDT*int64(1+len(backups)))*e.blockSize/512)
	return e.writeInode(in)
}
