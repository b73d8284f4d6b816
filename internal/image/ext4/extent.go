package ext4

import (
	"slices"
	"sort"
)

const (
	extentMagic    = 0xF30A
	extentSize     = 12 // of a node's header, and of each entry
	maxExtentLen   = 32768
	maxExtentDepth = 5
	rootExtents    = 4
	directBlocks   = 12
)

var (
	nodeMagic    = field{at: 0, size: 2}
	nodeEntries  = field{at: 2, size: 2}
	nodeCapacity = field{at: 4, size: 2}
	nodeDepth    = field{at: 6, size: 2}

	entryLogical = field{at: 0, size: 4}
	leafLength   = field{at: 4, size: 2}
	leafStart    = field{at: 8, size: 4, hiAt: 6, hiSize: 2}
	indexChild   = field{at: 4, size: 4, hiAt: 8, hiSize: 2}
)

// extent places a file's blocks, from logical on, in a run.
type extent struct {
	logical int64
	run
	unwritten bool // allocated, and read as zeros
}

// blockMap is where a file's blocks are, whether an extent tree or indirect blocks say so.
type blockMap struct {
	extents []extent // in order, without overlap
	nodes   []run    // the blocks that hold the map itself
	blocks  int64    // in both
}

func (m *blockMap) data() []run {
	runs := make([]run, len(m.extents))
	for i, x := range m.extents {
		runs[i] = x.run
	}
	return runs
}

// end is the logical block after the last that is mapped.
func (m *blockMap) end() int64 {
	if len(m.extents) == 0 {
		return 0
	}
	last := m.extents[len(m.extents)-1]
	return last.logical + last.count
}

// find returns the first extent that ends after a logical block.
func (m *blockMap) find(logical int64) (extent, bool) {
	i := sort.Search(len(m.extents), func(i int) bool { return m.extents[i].logical+m.extents[i].count > logical })
	if i == len(m.extents) {
		return extent{}, false
	}
	return m.extents[i], true
}

// add appends x, joined to the last extent where the format allows.
func (m *blockMap) add(x extent) {
	m.blocks += x.count
	for x.count > 0 {
		n := len(m.extents)
		if n == 0 || x.unwritten || m.extents[n-1].unwritten || m.end() != x.logical ||
			m.extents[n-1].end() != x.start || m.extents[n-1].count == maxExtentLen {
			m.extents = append(m.extents, extent{x.logical, run{x.start, 0}, x.unwritten})
		}
		last := &m.extents[len(m.extents)-1]
		step := min(x.count, maxExtentLen-last.count)
		last.count += step
		x.logical, x.start, x.count = x.logical+step, x.start+step, x.count-step
	}
}

// mapReader checks a map as it reads it. No file has more blocks than the
// filesystem, which bounds the work on a map that loops.
type mapReader struct {
	*FS
	in *inode
	m  blockMap
}

func (f *FS) blockMap(in *inode) (*blockMap, error) {
	r := &mapReader{FS: f, in: in}
	switch {
	case !in.hasBlocks():
		return &r.m, nil
	case in.get(inFlags)&inodeExtents != 0:
		return &r.m, r.extentNode(in.root(), min(nodeDepth.get(in.root()), maxExtentDepth))
	}
	var logical int64
	for i := range len(in.root()) / 4 {
		span := int64(1)
		for range i - directBlocks + 1 {
			span *= f.blockSize / 4
		}
		if err := r.indirect(int64(le.Uint32(in.root()[4*i:])), logical, span); err != nil {
			return nil, err
		}
		logical += span
	}
	return &r.m, nil
}

func (r *mapReader) bad() error { return corrupt("inode %d has a bad block map", r.in.n) }

func (r *mapReader) extent(x extent) error {
	if x.count == 0 || x.logical < r.m.end() || !r.holds(x.run) || r.m.blocks > r.blocks {
		return r.bad()
	}
	r.m.add(x)
	return nil
}

func (r *mapReader) node(n int64) ([]byte, error) {
	r.m.blocks++
	if r.m.blocks > r.blocks {
		return nil, r.bad()
	}
	r.m.nodes = append(r.m.nodes, run{n, 1})
	return r.readBlock(n)
}

// indirect reads the pointer n, which covers span blocks of the file.
func (r *mapReader) indirect(n, logical, span int64) error {
	if n == 0 {
		return nil
	}
	if span == 1 {
		return r.extent(extent{logical: logical, run: run{n, 1}})
	}
	b, err := r.node(n)
	span /= r.blockSize / 4
	for i := int64(0); err == nil && i < r.blockSize/4; i++ {
		err = r.indirect(int64(le.Uint32(b[4*i:])), logical+i*span, span)
	}
	return err
}

func (r *mapReader) extentNode(b []byte, depth int64) error {
	count, tail := nodeEntries.get(b), extentSize*(1+nodeCapacity.get(b))
	if nodeMagic.get(b) != extentMagic || nodeDepth.get(b) != depth || count > nodeCapacity.get(b) ||
		tail > int64(len(b)) {
		return r.bad()
	}
	if int64(len(b)) == r.blockSize && r.has(metadataCsum) &&
		le.Uint32(b[tail:]) != crc32c(r.inodeSeed(r.in), b[:tail]) {
		return r.bad()
	}
	for entry := range slices.Chunk(b[extentSize:extentSize*(1+count)], extentSize) {
		if depth == 0 {
			x := extent{logical: entryLogical.get(entry), run: run{leafStart.get(entry), leafLength.get(entry)}}
			if x.count > maxExtentLen {
				x.count, x.unwritten = x.count-maxExtentLen, true
			}
			if err := r.extent(x); err != nil {
				return err
			}
			continue
		}
		child, err := r.node(indexChild.get(entry))
		if err != nil {
			return err
		}
		if err := r.extentNode(child, depth-1); err != nil {
			return err
		}
	}
	return nil
}

func (f *FS) nodeExtents() int64 { return f.blockSize/extentSize - 1 }

// treeBlocks counts the blocks of a tree of n extents.
func (f *FS) treeBlocks(n int64) (blocks int64) {
	for n > rootExtents {
		n = ceilDiv(n, f.nodeExtents())
		blocks += n
	}
	return blocks
}

// remap gives in the blocks of kept and count new ones after them, under a new
// extent tree. It frees no old block, and on ErrNoSpace it changes nothing.
func (e *Editor) remap(in *inode, kept []extent, count int64) (*blockMap, error) {
	m := &blockMap{}
	for _, x := range kept {
		m.add(x)
	}
	runs, err := e.allocBlocks(in, count)
	if err != nil {
		return nil, err
	}
	for _, r := range runs {
		m.add(extent{logical: m.end(), run: r})
	}
	nodes := e.treeBlocks(int64(len(m.extents)))
	m.nodes, err = e.allocBlocks(in, nodes)
	if err != nil {
		return nil, undone(err, e.freeRuns(runs))
	}
	m.blocks += nodes
	owned := m.blocks
	if in.get(e.sized(inXattrBlock)) != 0 {
		owned++
	}
	in.set(inSectors, owned*e.blockSize/512)
	in.set(inFlags, in.get(inFlags)|inodeExtents)
	return m, e.writeTree(in, m)
}

// writeTree packs m's extents into its nodes, leaves first, and the top into in.
func (e *Editor) writeTree(in *inode, m *blockMap) error {
	level := make([]byte, extentSize*len(m.extents))
	for i, x := range m.extents {
		entry := level[extentSize*i:]
		if x.unwritten {
			x.count += maxExtentLen
		}
		entryLogical.set(entry, x.logical)
		leafLength.set(entry, x.count)
		leafStart.set(entry, x.start)
	}
	var free []int64
	for _, r := range m.nodes {
		for i := range r.count {
			free = append(free, r.start+i)
		}
	}
	var depth int64
	b := make([]byte, e.blockSize)
	for tail := extentSize * (1 + e.nodeExtents()); len(level) > rootExtents*extentSize; depth++ {
		var above []byte
		for entries := range slices.Chunk(level, int(e.nodeExtents()*extentSize)) {
			encodeNode(b, entries, depth)
			if e.has(metadataCsum) {
				le.PutUint32(b[tail:], crc32c(e.inodeSeed(in), b[:tail]))
			}
			if err := e.writeBlock(free[0], b); err != nil {
				return err
			}
			entry := make([]byte, extentSize)
			entryLogical.set(entry, entryLogical.get(entries))
			indexChild.set(entry, free[0])
			above, free = append(above, entry...), free[1:]
		}
		level = above
	}
	encodeNode(in.root(), level, depth)
	return nil
}

func encodeNode(b, entries []byte, depth int64) {
	clear(b)
	nodeMagic.set(b, extentMagic)
	nodeEntries.set(b, int64(len(entries)/extentSize))
	nodeCapacity.set(b, int64(len(b)/extentSize-1))
	nodeDepth.set(b, depth)
	copy(b[extentSize:], entries)
}
