package ext4

// geometry is the filesystem's shape. Only blocks and reservedGDT change, when it grows.
type geometry struct {
	blockSize, inodeSize, descSize int64 // in bytes
	blocks, firstBlock, firstInode int64
	groupBlocks, groupInodes       int64
	reservedGDT                    int64 // blocks set aside for more group descriptors
}

// run is a stretch of adjacent blocks.
type run struct{ start, count int64 }

func (r run) end() int64 { return r.start + r.count }

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func (g geometry) groups() int64        { return ceilDiv(g.blocks-g.firstBlock, g.groupBlocks) }
func (g geometry) inodes() int64        { return g.groups() * g.groupInodes }
func (g geometry) descsPerBlock() int64 { return g.blockSize / g.descSize }
func (g geometry) descBlocks() int64    { return ceilDiv(g.groups(), g.descsPerBlock()) }
func (g geometry) tableBlocks() int64   { return ceilDiv(g.groupInodes*g.inodeSize, g.blockSize) }

// span returns the blocks of group n. The last group may be short.
func (g geometry) span(n int64) run {
	start := g.firstBlock + n*g.groupBlocks
	return run{start, min(g.groupBlocks, g.blocks-start)}
}

// holds reports whether r lies within the filesystem, past the superblock.
func (g geometry) holds(r run) bool {
	return r.start > g.firstBlock && r.start < g.blocks && r.count <= g.blocks-r.start
}

// superBlocks is 1 if group n starts with a copy of the superblock, and else 0.
func (f *FS) superBlocks(n int64) int64 {
	isPowerOf := func(base int64) bool {
		p := int64(1)
		for p < n {
			p *= base
		}
		return p == n
	}
	var has bool
	if f.has(sparseSuper2) {
		has = n == sbBackupGroups[0].get(f.super) || n == sbBackupGroups[1].get(f.super)
	} else {
		has = !f.has(sparseSuper) || isPowerOf(3) || isPowerOf(5) || isPowerOf(7)
	}
	if has || n == 0 {
		return 1
	}
	return 0
}

// plainDescBlocks counts the descriptor blocks that follow each superblock.
// Under meta_bg, later ones live among the groups that they describe.
func (f *FS) plainDescBlocks(g geometry) int64 {
	if f.has(metaBG) {
		return sbFirstMetaBG.get(f.super)
	}
	return g.descBlocks()
}

// descCopies returns which blocks of the descriptor table have a copy at the head of group n.
func (f *FS) descCopies(g geometry, n int64) run {
	per, plain := g.descsPerBlock(), f.plainDescBlocks(g)
	if n/per < plain {
		return run{0, plain * f.superBlocks(n)}
	}
	if i := n % per; i == 0 || i == 1 || i == per-1 {
		return run{n / per, 1}
	}
	return run{}
}

// headBlocks counts the superblock, descriptor and reserved blocks that start group n.
func (f *FS) headBlocks(g geometry, n int64) int64 {
	return f.superBlocks(n)*(1+g.reservedGDT) + f.descCopies(g, n).count
}

// descBlock returns where block i of the descriptor table has its main copy.
func (f *FS) descBlock(i int64) int64 {
	if i < f.plainDescBlocks(f.geometry) {
		return f.firstBlock + 1 + i
	}
	n := i * f.descsPerBlock()
	return f.span(n).start + f.superBlocks(n)
}

func (f *FS) descOffset(n int64) int64 {
	return f.descBlock(n/f.descsPerBlock())*f.blockSize + n%f.descsPerBlock()*f.descSize
}

var (
	bgBlockBitmap    = field{at: 0x00, size: 4, hiAt: 0x20, hiSize: 4}
	bgInodeBitmap    = field{at: 0x04, size: 4, hiAt: 0x24, hiSize: 4}
	bgInodeTable     = field{at: 0x08, size: 4, hiAt: 0x28, hiSize: 4}
	bgFreeBlocks     = field{at: 0x0C, size: 2, hiAt: 0x2C, hiSize: 2}
	bgFreeInodes     = field{at: 0x0E, size: 2, hiAt: 0x2E, hiSize: 2}
	bgDirs           = field{at: 0x10, size: 2, hiAt: 0x30, hiSize: 2}
	bgFlags          = field{at: 0x12, size: 2}
	bgBlockBitmapSum = field{at: 0x18, size: 2, hiAt: 0x38, hiSize: 2}
	bgInodeBitmapSum = field{at: 0x1A, size: 2, hiAt: 0x3A, hiSize: 2}
	bgUnusedInodes   = field{at: 0x1C, size: 2, hiAt: 0x32, hiSize: 2}
	bgChecksum       = field{at: 0x1E, size: 2}
)

const (
	groupInodeUninit = 1
	groupBlockUninit = 2
	groupTableZeroed = 4
)

// record is an on-disk structure and its number.
type record struct {
	n   int64
	raw []byte
}

func (r record) get(x field) int64    { return x.get(r.raw) }
func (r record) set(x field, v int64) { x.set(r.raw, v) }
func (r record) add(x field, v int64) { r.set(x, r.get(x)+v) }

type group struct{ record }

// tables returns the blocks of the group's bitmaps and inodes, which flex_bg may put in another group.
func (f *FS) tables(g group) []run {
	return []run{{g.get(bgBlockBitmap), 1}, {g.get(bgInodeBitmap), 1}, {g.get(bgInodeTable), f.tableBlocks()}}
}

// groupsChecked reports whether descriptors have checksums, without which their flags mean nothing.
func (f *FS) groupsChecked() bool { return f.has(metadataCsum) || f.has(uninitBG) }

func (f *FS) groupChecksum(g group) uint32 {
	before, after := g.raw[:bgChecksum.at], g.raw[bgChecksum.at+2:]
	if f.has(metadataCsum) {
		return crc32c(f.seed, le32(g.n), before, []byte{0, 0}, after)
	}
	return uint32(crc16(f.uuid(), le32(g.n), before, after))
}

func (f *FS) group(n int64) (group, error) {
	g := group{record{n, make([]byte, f.descSize)}}
	if err := f.readAt(g.raw, f.descOffset(n)); err != nil {
		return g, err
	}
	if f.groupsChecked() && !bgChecksum.matches(g.raw, f.groupChecksum(g)) {
		return g, corrupt("group %d has a wrong checksum", n)
	}
	for _, r := range f.tables(g) {
		if !f.holds(r) {
			return g, corrupt("group %d has a table at block %d", n, r.start)
		}
	}
	if g.get(bgFreeBlocks) > f.span(n).count || max(g.get(bgFreeInodes), g.get(bgUnusedInodes)) > f.groupInodes {
		return g, corrupt("group %d has more free than it holds", n)
	}
	return g, nil
}

func (e *Editor) writeGroup(g group) error {
	if e.groupsChecked() {
		g.set(bgChecksum, int64(e.groupChecksum(g)))
	}
	return e.writeAt(g.raw, e.descOffset(g.n))
}
