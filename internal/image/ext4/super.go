// Package ext4 reads and edits an ext4 filesystem inside a disk image, with no
// mount and no privilege.
//
// The editor is narrow on purpose: it adds, replaces and removes files and grows
// the filesystem, and it refuses any feature that it could not keep right. It
// holds nothing but the superblock in memory and bypasses the journal, so it is
// for a scratch copy that is thrown away if the device fails.
package ext4

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// ErrNotExt4 means that there is no ext2, ext3 or ext4 superblock.
var ErrNotExt4 = errors.New("no ext4 filesystem")

var errCorrupt = errors.New("the ext4 filesystem is damaged")

func corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %s", errCorrupt, fmt.Sprintf(format, args...))
}

const (
	superOffset = 1024
	superSize   = 1024
	superMagic  = 0xEF53

	stateClean  = 1
	stateErrors = 2

	flagUnsignedHash = 2
)

var (
	sbInodes       = field{at: 0x00, size: 4}
	sbBlocks       = field{at: 0x04, size: 4, hiAt: 0x150, hiSize: 4}
	sbRootBlocks   = field{at: 0x08, size: 4, hiAt: 0x154, hiSize: 4}
	sbFreeBlocks   = field{at: 0x0C, size: 4, hiAt: 0x158, hiSize: 4}
	sbFreeInodes   = field{at: 0x10, size: 4}
	sbFirstBlock   = field{at: 0x14, size: 4}
	sbLogBlockSize = field{at: 0x18, size: 4}
	sbGroupBlocks  = field{at: 0x20, size: 4}
	sbGroupInodes  = field{at: 0x28, size: 4}
	sbWriteTime    = field{at: 0x30, size: 4, hiAt: 0x274, hiSize: 1}
	sbMagic        = field{at: 0x38, size: 2}
	sbState        = field{at: 0x3A, size: 2}
	sbRevision     = field{at: 0x4C, size: 4}
	sbFirstInode   = field{at: 0x54, size: 4}
	sbInodeSize    = field{at: 0x58, size: 2}
	sbGroupNumber  = field{at: 0x5A, size: 2}
	sbReservedGDT  = field{at: 0xCE, size: 2}
	sbLastOrphan   = field{at: 0xE8, size: 4}
	sbDescSize     = field{at: 0xFE, size: 2}
	sbFirstMetaBG  = field{at: 0x104, size: 4}
	sbFlags        = field{at: 0x160, size: 4}
	sbOverhead     = field{at: 0x248, size: 4}
	sbBackupGroups = [2]field{{at: 0x24C, size: 4}, {at: 0x250, size: 4}}
	sbChecksumSeed = field{at: 0x270, size: 4}
	sbChecksum     = field{at: 0x3FC, size: 4}
)

// FS is a filesystem opened for reading. Names are as in io/fs, and symlinks,
// absolute ones too, resolve inside it. It is safe for concurrent reads.
type FS struct {
	dev    io.ReaderAt
	offset int64
	super  []byte
	seed   uint32 // starts every metadata checksum
	geometry
	freeBlocks, freeInodes int64
}

// Open reads the filesystem in the size bytes of dev that start at offset.
func Open(dev io.ReaderAt, offset, size int64) (*FS, error) {
	if size < superOffset+superSize {
		return nil, ErrNotExt4
	}
	f := &FS{dev: dev, offset: offset, super: make([]byte, superSize)}
	if err := f.readAt(f.super, superOffset); errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, ErrNotExt4
	} else if err != nil {
		return nil, err
	}
	if sbMagic.get(f.super) != superMagic {
		return nil, ErrNotExt4
	}
	if f.has(metadataCsum) && sbChecksum.get(f.super) != superChecksum(f.super) {
		return nil, corrupt("the superblock has a wrong checksum")
	}
	if err := f.refuseFeatures("read", readable); err != nil {
		return nil, err
	}
	if err := f.readGeometry(size); err != nil {
		return nil, err
	}
	f.seed = crc32c(math.MaxUint32, f.uuid())
	if f.has(csumSeed) {
		f.seed = uint32(sbChecksumSeed.get(f.super))
	}
	// The superblock's own totals are only a hint, which the kernel lets go stale.
	for n := range f.groups() {
		g, err := f.group(n)
		if err != nil {
			return nil, err
		}
		f.freeBlocks += g.get(bgFreeBlocks)
		f.freeInodes += g.get(bgFreeInodes)
	}
	return f, nil
}

func (f *FS) readGeometry(size int64) error {
	sb := f.super
	if log := sbLogBlockSize.get(sb); log > 5 {
		return fmt.Errorf("cannot read ext4 with blocks of 2^%d KiB", log)
	}
	g := geometry{
		blockSize:   1024 << sbLogBlockSize.get(sb),
		blocks:      f.sized(sbBlocks).get(sb),
		firstBlock:  sbFirstBlock.get(sb),
		groupBlocks: sbGroupBlocks.get(sb),
		groupInodes: sbGroupInodes.get(sb),
		reservedGDT: sbReservedGDT.get(sb),
		inodeSize:   128,
		firstInode:  11,
		descSize:    32,
	}
	if sbRevision.get(sb) > 0 {
		g.inodeSize, g.firstInode = sbInodeSize.get(sb), sbFirstInode.get(sb)
	}
	if f.has(bit64) {
		g.descSize = sbDescSize.get(sb)
	}
	powerOfTwo := func(n, least, most int64) bool { return n >= least && n <= most && bits.OnesCount64(uint64(n)) == 1 }
	fitsBitmap := func(n, least int64) bool { return n >= least && n <= 8*g.blockSize && n%8 == 0 }
	switch {
	case !powerOfTwo(g.inodeSize, 128, g.blockSize), !powerOfTwo(g.descSize, 32, 1024), f.has(bit64) && g.descSize < 64:
		return corrupt("inodes of %d bytes, group descriptors of %d", g.inodeSize, g.descSize)
	case !fitsBitmap(g.groupBlocks, 256), !fitsBitmap(g.groupInodes, 8):
		return corrupt("groups of %d blocks and %d inodes", g.groupBlocks, g.groupInodes)
	case g.firstBlock != superOffset/g.blockSize, g.blocks <= g.firstBlock:
		return corrupt("blocks run from %d to %d", g.firstBlock, g.blocks)
	case g.blocks > size/g.blockSize:
		return corrupt("its %d blocks of %d bytes overrun the partition's %d bytes", g.blocks, g.blockSize, size)
	case sbInodes.get(sb) != g.inodes(), g.firstInode < 11, g.firstInode > g.inodes():
		return corrupt("%d inodes in %d groups", sbInodes.get(sb), g.groups())
	case g.reservedGDT > g.blockSize/4, f.has(metaBG) && sbFirstMetaBG.get(sb) > g.descBlocks():
		return corrupt("the group descriptor table has an impossible size")
	}
	f.geometry = g
	return nil
}

// sized drops the upper half of a block count or number unless the filesystem has 64-bit ones.
func (f *FS) sized(x field) field {
	if !f.has(bit64) {
		x.hiSize = 0
	}
	return x
}

func superChecksum(sb []byte) int64 {
	return int64(crc32c(math.MaxUint32, sb[:sbChecksum.at]))
}

func (f *FS) uuid() []byte { return f.super[0x68:0x78] }

// Label returns the volume name, which may be empty.
func (f *FS) Label() string {
	label, _, _ := bytes.Cut(f.super[0x78:0x88], []byte{0})
	return string(label)
}

// UUID returns the filesystem's UUID as blkid prints it.
func (f *FS) UUID() string {
	u := f.uuid()
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// Clean reports whether the filesystem was unmounted in good order, so that its bitmaps can be believed.
func (f *FS) Clean() bool {
	return !f.has(needsRecovery) && sbState.get(f.super)&(stateClean|stateErrors) == stateClean
}

// Size returns the filesystem's size in bytes, which may be less than its partition's.
func (f *FS) Size() int64 { return f.blocks * f.blockSize }

// Free returns the room left, including the share that is reserved for root.
func (f *FS) Free() (bytes, inodes int64) { return f.freeBlocks * f.blockSize, f.freeInodes }

func (f *FS) readAt(p []byte, at int64) error {
	n, err := f.dev.ReadAt(p, f.offset+at)
	if n == len(p) {
		return nil
	}
	if err == nil || errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("read byte %d of the filesystem: %w", at, err)
}

func (f *FS) readBlock(n int64) ([]byte, error) {
	if !f.holds(run{n, 1}) {
		return nil, corrupt("block %d is outside it", n)
	}
	b := make([]byte, f.blockSize)
	return b, f.readAt(b, n*f.blockSize)
}

var sbJournalInode = field{at: 0xE0, size: 4}

// Fault says why e2fsck must run before the filesystem is edited, or returns "".
func (f *FS) Fault() string {
	switch state := sbState.get(f.super); {
	case f.has(needsRecovery):
		return "has a journal that needs recovery"
	case state&stateErrors != 0:
		return "is marked as having errors"
	case state&stateClean == 0, f.has(orphanPresent), sbLastOrphan.get(f.super) != 0:
		return "was not cleanly unmounted"
	}
	return ""
}

// SpentJournal returns the journal behind its superblock, if it has nothing left to replay.
func (f *FS) SpentJournal() (spent []sparse.Range, err error) {
	n := sbJournalInode.get(f.super)
	if n == 0 || !f.Clean() {
		return nil, nil
	}
	in, err := f.inode(n)
	if err != nil {
		return nil, err
	}
	m, err := f.blockMap(in)
	if err != nil {
		return nil, err
	}
	for _, x := range m.extents {
		if x.logical == 0 {
			x.start, x.count = x.start+1, x.count-1
		}
		spent = sparse.Extend(spent, x.start*f.blockSize, x.count*f.blockSize)
	}
	return spent, nil
}
