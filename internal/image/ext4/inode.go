package ext4

import (
	"encoding/binary"
	"hash/crc32"
	"io/fs"
	"math"
	"slices"
	"time"
)

const (
	rootInode     = 2
	resizeInodeNo = 7

	baseInodeSize = 128
	extraInodeLen = 32 // of the fields past baseInodeSize that a new inode gets

	inodeIndexed = 0x1000
	inodeExtents = 0x80000

	typeMask    = 0xF000
	typeDir     = 0x4000
	typeRegular = 0x8000
	typeSymlink = 0xA000
)

var (
	inMode       = field{at: 0x00, size: 2}
	inUID        = field{at: 0x02, size: 2, hiAt: 0x78, hiSize: 2}
	inSize       = field{at: 0x04, size: 4, hiAt: 0x6C, hiSize: 4}
	inGID        = field{at: 0x18, size: 2, hiAt: 0x7A, hiSize: 2}
	inLinks      = field{at: 0x1A, size: 2}
	inSectors    = field{at: 0x1C, size: 4}
	inFlags      = field{at: 0x20, size: 4}
	inGeneration = field{at: 0x64, size: 4}
	inXattrBlock = field{at: 0x68, size: 4, hiAt: 0x76, hiSize: 2}
	inChecksum   = field{at: 0x7C, size: 2, hiAt: 0x82, hiSize: 2}
	inExtraLen   = field{at: 0x80, size: 2}

	// The upper half of a time holds two more bits of seconds, then nanoseconds.
	inAccessTime = field{at: 0x08, size: 4, hiAt: 0x8C, hiSize: 4}
	inChangeTime = field{at: 0x0C, size: 4, hiAt: 0x84, hiSize: 4}
	inModTime    = field{at: 0x10, size: 4, hiAt: 0x88, hiSize: 4}
	inBirthTime  = field{at: 0x90, size: 4, hiAt: 0x94, hiSize: 4}
)

// kinds is indexed by the top four bits of an inode's mode.
var kinds = [16]struct {
	mode      fs.FileMode
	entryType byte // in a directory entry; 0 where there is no such kind
}{
	0x1: {fs.ModeNamedPipe, 5},
	0x2: {fs.ModeDevice | fs.ModeCharDevice, 3},
	0x4: {fs.ModeDir, 2},
	0x6: {fs.ModeDevice, 4},
	0x8: {0, 1},
	0xA: {fs.ModeSymlink, 7},
	0xC: {fs.ModeSocket, 6},
}

var specialBits = map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000}

// inode's record covers only the fields that it has; in whole, extended attributes follow them.
type inode struct {
	record
	whole []byte
	at    int64 // its offset in the filesystem
}

func (in *inode) kind() int64 { return in.get(inMode) & typeMask }
func (in *inode) isDir() bool { return in.kind() == typeDir }

// root holds the top of the block map, or a short symlink's target.
func (in *inode) root() []byte { return in.raw[0x28:0x64] }

// hasBlocks reports whether root holds a block map.
func (in *inode) hasBlocks() bool {
	return in.isDir() || in.kind() == typeRegular || in.kind() == typeSymlink && in.get(inSize) >= int64(len(in.root()))
}

func (in *inode) mode() fs.FileMode {
	raw := in.get(inMode)
	mode := kinds[raw>>12].mode | fs.FileMode(raw).Perm()
	for flag, bit := range specialBits {
		if raw&bit != 0 {
			mode |= flag
		}
	}
	return mode
}

func (in *inode) setAccess(a Attr) {
	raw := in.kind() | int64(a.Mode.Perm())
	for flag, bit := range specialBits {
		if a.Mode&flag != 0 {
			raw |= bit
		}
	}
	in.set(inMode, raw)
	in.set(inUID, int64(a.UID))
	in.set(inGID, int64(a.GID))
}

func (in *inode) modTime() time.Time {
	v := uint64(in.get(inModTime))
	return time.Unix(int64(int32(v))+int64(v>>32&3)<<32, int64(v>>34)).UTC()
}

// stamp sets times to t, or to the nearest that the inode can hold.
func (in *inode) stamp(t time.Time, times ...field) {
	for _, x := range times {
		if x.at+x.size > len(in.raw) {
			continue
		}
		latest := int64(math.MaxInt32)
		if x.width(in.raw) > x.size {
			latest += 3 << 32
		}
		sec := min(max(t.Unix(), math.MinInt32), latest)
		x.set(in.raw, int64(uint32(sec))|(sec-int64(int32(sec)))|int64(t.Nanosecond())<<34)
	}
}

func (f *FS) groupOf(inode int64) int64 { return (inode - 1) / f.groupInodes }

// inodeSeed starts the checksums of an inode and of its extent and directory blocks.
func (f *FS) inodeSeed(in *inode) uint32 {
	return crc32c(f.seed, le32(in.n), le32(in.get(inGeneration)))
}

func (f *FS) inodeChecksum(in *inode) uint32 {
	b := slices.Clone(in.whole)
	inChecksum.set(b[:len(in.raw)], 0)
	return crc32c(f.inodeSeed(in), b)
}

// blankInode returns inode n with its place known and its content zero.
func (f *FS) blankInode(n int64) (*inode, error) {
	if n < 1 || n > f.inodes() {
		return nil, corrupt("inode %d is outside it", n)
	}
	g, err := f.group(f.groupOf(n))
	if err != nil {
		return nil, err
	}
	whole := make([]byte, f.inodeSize)
	at := g.get(bgInodeTable)*f.blockSize + (n-1)%f.groupInodes*f.inodeSize
	return &inode{record{n, whole[:baseInodeSize]}, whole, at}, nil
}

func (f *FS) inode(n int64) (*inode, error) {
	in, err := f.blankInode(n)
	if err != nil {
		return nil, err
	}
	if err := f.readAt(in.whole, in.at); err != nil {
		return nil, err
	}
	if f.inodeSize > baseInodeSize {
		length := baseInodeSize + inExtraLen.get(in.whole)
		if length > f.inodeSize {
			return nil, corrupt("inode %d is longer than its slot", n)
		}
		in.raw = in.whole[:length]
	}
	if f.has(metadataCsum) && !inChecksum.matches(in.raw, f.inodeChecksum(in)) {
		return nil, corrupt("inode %d has a wrong checksum", n)
	}
	size := in.get(inSize)
	if in.get(inLinks) == 0 || kinds[in.kind()>>12].entryType == 0 || size < 0 || size > f.blockSize<<32 {
		return nil, corrupt("inode %d is not a file", n)
	}
	return in, nil
}

// newInode allocates an inode with no content, which the caller writes.
func (e *Editor) newInode(parent *inode, kind int64, a Attr) (*inode, error) {
	n, err := e.allocInode(parent, kind == typeDir)
	if err != nil {
		return nil, err
	}
	in, err := e.blankInode(n)
	if err != nil {
		return nil, err
	}
	if e.inodeSize > baseInodeSize {
		in.raw = in.whole[:baseInodeSize+extraInodeLen]
		in.set(inExtraLen, extraInodeLen)
	}
	in.set(inMode, kind)
	in.set(inLinks, 1)
	in.setAccess(a)
	in.stamp(e.now, inAccessTime, inChangeTime, inModTime, inBirthTime)
	if !a.ModTime.IsZero() {
		in.stamp(a.ModTime, inModTime)
	}
	return in, nil
}

func (e *Editor) writeInode(in *inode) error {
	if e.has(metadataCsum) {
		in.set(inChecksum, int64(e.inodeChecksum(in)))
	}
	return e.writeAt(in.whole, in.at)
}

// release frees an inode that has no name left, and all that it holds.
func (e *Editor) release(in *inode) error {
	m, err := e.blockMap(in)
	if err != nil {
		return err
	}
	if err := e.freeRuns(append(m.data(), m.nodes...)); err != nil {
		return err
	}
	if err := e.releaseXattrs(in); err != nil {
		return err
	}
	return e.freeInode(in)
}

const xattrMagic = 0xEA020000

var (
	xattrRefs     = field{at: 0x04, size: 4}
	xattrChecksum = field{at: 0x10, size: 4}
)

// releaseXattrs drops in's share of an attribute block, which inodes with equal attributes have in common.
func (e *Editor) releaseXattrs(in *inode) error {
	n := in.get(e.sized(inXattrBlock))
	if n == 0 {
		return nil
	}
	b, err := e.readBlock(n)
	if err != nil {
		return err
	}
	sum := func() int64 {
		before, after := b[:xattrChecksum.at], b[xattrChecksum.at+4:]
		return int64(crc32c(e.seed, le.AppendUint64(nil, uint64(n)), before, le32(0), after))
	}
	if le.Uint32(b) != xattrMagic || e.has(metadataCsum) && xattrChecksum.get(b) != sum() {
		return corrupt("inode %d has a bad attribute block", in.n)
	}
	if xattrRefs.get(b) <= 1 {
		return e.freeRuns([]run{{n, 1}})
	}
	xattrRefs.set(b, xattrRefs.get(b)-1)
	if e.has(metadataCsum) {
		xattrChecksum.set(b, sum())
	}
	return e.writeBlock(n, b)
}

var le = binary.LittleEndian

// field is a little-endian number in an on-disk structure. Those that outgrew
// their first width have an upper half elsewhere, which short structures lack.
type field struct{ at, size, hiAt, hiSize int }

// width is the number of bytes that the field has in b.
func (x field) width(b []byte) int {
	if x.hiAt+x.hiSize > len(b) {
		return x.size
	}
	return x.size + x.hiSize
}

func (x field) position(i int) int {
	if i < x.size {
		return x.at + i
	}
	return x.hiAt + i - x.size
}

func (x field) get(b []byte) (v int64) {
	for i := range x.width(b) {
		v |= int64(b[x.position(i)]) << (8 * i)
	}
	return v
}

func (x field) set(b []byte, v int64) {
	for i := range x.width(b) {
		b[x.position(i)] = byte(v >> (8 * i))
	}
}

// matches reports whether the field holds as much of sum as it has room for.
func (x field) matches(b []byte, sum uint32) bool {
	return x.get(b) == int64(sum)&(1<<(8*x.width(b))-1)
}

func le32(v int64) []byte { return le.AppendUint32(nil, uint32(v)) }

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// crc32c is ext4's variant, which inverts neither the seed nor the result.
func crc32c(seed uint32, parts ...[]byte) uint32 {
	for _, p := range parts {
		seed = ^crc32.Update(^seed, castagnoli, p)
	}
	return seed
}

// crc16 guards group descriptors under uninit_bg.
func crc16(parts ...[]byte) uint16 {
	sum := uint16(0xFFFF)
	for _, p := range parts {
		for _, b := range p {
			sum ^= uint16(b)
			for range 8 {
				sum = sum>>1 ^ 0xA001*(sum&1)
			}
		}
	}
	return sum
}
