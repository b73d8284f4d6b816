// Package fat reads and edits a FAT12, FAT16 or FAT32 filesystem inside an image.
//
// go-diskfs encodes and decodes names, allocates clusters and writes content.
// Left to itself it also leaks clusters, allocates past the end of the volume,
// loses writes to empty files, re-encodes every entry of a directory that it
// touches and stamps the time of day. So this package owns the allocation table
// and the raw directory entries, and lends them to the library for one new
// entry at a time.
package fat

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/bits"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/diskfs/go-diskfs/backend"

	"github.com/prole-image/prole-image/internal/image/imagefs"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

var (
	// ErrNotFAT means that the region does not start with a FAT boot sector.
	ErrNotFAT = errors.New("not a FAT filesystem")
	// ErrNoSpace means that a write does not fit. The filesystem is unchanged.
	ErrNoSpace = errors.New("no space left on the FAT filesystem")
)

// FS is one filesystem. Names are as in io/fs, and match in any case. It is not
// safe for concurrent use.
type FS struct {
	dev   *window
	table *table
	geometry
	listings map[uint32]*directory // by first cluster
}

// geometry is what the boot sector says. Places are in bytes.
type geometry struct {
	width                int // of a table entry, in bits
	clusterSize          int64
	clusters             uint32
	tableAt, tableSize   int64
	tables               int64
	rootAt, dataAt, size int64
	infoAt               int64 // FAT32's free count; else 0
	rootCluster          uint32
	serial               uint32
	label                string
}

var le = binary.LittleEndian

func Open(dev imagefs.Device, offset, size int64) (*FS, error) {
	w := &window{dev: dev, offset: offset, size: size}
	boot := make([]byte, 512)
	if size < int64(len(boot)) {
		return nil, ErrNotFAT
	}
	if _, err := w.ReadAt(boot, 0); err != nil {
		return nil, fmt.Errorf("read the FAT boot sector: %w", err)
	}
	g, err := parseBootSector(boot)
	if err != nil {
		return nil, err
	}
	if g.size > size {
		return nil, fmt.Errorf("the FAT filesystem claims %d bytes, in a partition of %d", g.size, size)
	}
	t := &table{geometry: g, raw: make([]byte, g.tableBytes())}
	if _, err := w.ReadAt(t.raw, g.tableAt); err != nil {
		return nil, fmt.Errorf("read the allocation table: %w", err)
	}
	f := &FS{dev: w, table: t, geometry: g, listings: map[uint32]*directory{}}
	root, err := f.list(g.rootCluster)
	if err != nil {
		return nil, fmt.Errorf("read the FAT root directory: %w", err)
	}
	// As for blkid, the label in the root directory counts over the boot sector's.
	for _, r := range root.records {
		if r.isLabel() {
			f.label = strings.TrimRight(string(r.short()[:11]), " ")
		}
	}
	return f, nil
}

func parseBootSector(b []byte) (geometry, error) {
	sector, perCluster := int64(le.Uint16(b[11:])), int64(b[13])
	reserved, rootEntries := int64(le.Uint16(b[14:])), int64(le.Uint16(b[17:]))
	if le.Uint16(b[510:]) != 0xaa55 || sector < 512 || sector > 4096 || bits.OnesCount64(uint64(sector)) != 1 ||
		bits.OnesCount8(b[13]) != 1 || reserved == 0 || b[16] == 0 {
		return geometry{}, ErrNotFAT
	}
	g := geometry{width: 16, clusterSize: sector * perCluster, tableAt: reserved * sector, tables: int64(b[16])}
	g.size, g.tableSize = int64(le.Uint16(b[19:]))*sector, int64(le.Uint16(b[22:]))*sector
	if g.size == 0 {
		g.size = int64(le.Uint32(b[32:])) * sector
	}
	extended := b[36:]
	if g.tableSize == 0 {
		g.width, g.tableSize, g.rootCluster, extended = 32, int64(le.Uint32(b[36:]))*sector, le.Uint32(b[44:]), b[64:]
		if info := int64(le.Uint16(b[48:])); info > 0 && info < reserved {
			g.infoAt = info * sector
		}
		if b[40]&0x80 != 0 {
			return geometry{}, errors.New("the FAT allocation tables are not mirrored, which is not supported")
		}
	}
	g.rootAt = g.tableAt + g.tables*g.tableSize
	g.dataAt = g.rootAt + (rootEntries*slotSize+sector-1)/sector*sector
	clusters := (g.size - g.dataAt) / g.clusterSize
	if g.width == 16 && clusters < 4085 {
		g.width = 12
	}
	g.clusters = uint32(clusters)
	if clusters < 1 || clusters > int64(g.mask())-10 || g.tableBytes() > g.tableSize || g.dataAt >= 1<<32 ||
		(g.width == 32) != (rootEntries == 0) || g.width == 32 && g.rootCluster < 2 {
		return geometry{}, errors.New("the FAT boot sector is damaged: its sizes do not add up")
	}
	g.serial = le.Uint32(extended[3:])
	if label := strings.TrimRight(string(extended[7:18]), " \x00"); label != "NO NAME" {
		g.label = label
	}
	return g, nil
}

// tableBytes is the part of a table that describes real clusters.
func (g geometry) tableBytes() int64 { return (int64(g.clusters+2)*int64(g.width) + 7) / 8 }

func (g geometry) mask() uint32 { return 1<<min(g.width, 28) - 1 }

func (g geometry) clusterAt(n uint32) int64 { return g.dataAt + int64(n-2)*g.clusterSize }

func (f *FS) Label() string { return f.label }

// UUID returns the volume's serial number as fstab spells it.
func (f *FS) UUID() string { return fmt.Sprintf("%04X-%04X", f.serial>>16, f.serial&0xffff) }

// Free returns the bytes that no file occupies.
func (f *FS) Free() int64 { return f.table.free() * f.clusterSize }

// Used returns, in order, all of the filesystem but its free clusters, counted from its start.
func (f *FS) Used() []sparse.Range {
	used := sparse.Extend(nil, 0, f.dataAt)
	for n := uint32(2); n < f.table.MaxCluster(); n++ {
		if f.table.ClusterValue(n) != 0 {
			used = sparse.Extend(used, f.clusterAt(n), f.clusterSize)
		}
	}
	end := f.clusterAt(f.table.MaxCluster())
	return sparse.Extend(used, end, f.dev.size-end)
}

// call runs library code. It turns a panic into an error, and reports the
// device errors that the library drops or flattens to text.
func (f *FS) call(fn func() error) (err error) {
	f.dev.err = nil
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the FAT filesystem is damaged or unusual: %v", p)
		}
		if f.dev.err != nil {
			err = f.dev.err
		}
	}()
	return fn()
}

// window confines access to the partition. Of backend.Storage it has only what
// the library's FAT code calls.
type window struct {
	backend.Storage
	dev          imagefs.Device
	offset, size int64
	err          error // the last failure
}

func (w *window) Writable() (backend.WritableFile, error) { return w, nil }

func (w *window) ReadAt(p []byte, at int64) (int, error)  { return w.access(w.dev.ReadAt, p, at) }
func (w *window) WriteAt(p []byte, at int64) (int, error) { return w.access(w.dev.WriteAt, p, at) }

func (w *window) access(op func([]byte, int64) (int, error), p []byte, at int64) (int, error) {
	if at < 0 || at+int64(len(p)) > w.size {
		w.err = errors.New("the FAT filesystem points outside its partition")
		return 0, w.err
	}
	n, err := op(p, w.offset+at)
	if n == len(p) {
		return n, nil
	}
	w.err = err
	return n, err
}

func (f *FS) dir(name string) (*directory, error) {
	if name == "." {
		return f.list(f.rootCluster)
	}
	found, err := f.lookup(name)
	if err != nil {
		return nil, err
	}
	if !found.IsDir() {
		return nil, syscall.ENOTDIR
	}
	if found.record.cluster() == 0 {
		return nil, errors.New("the FAT filesystem is damaged: a directory has no content")
	}
	return f.list(found.record.cluster())
}

// lookup finds any file but the root, which has no record.
func (f *FS) lookup(name string) (file, error) {
	if !fs.ValidPath(name) || name == "." {
		return file{}, fs.ErrInvalid
	}
	d, err := f.dir(path.Dir(name))
	if err != nil {
		return file{}, err
	}
	found, ok := d.find(path.Base(name))
	if !ok {
		return file{}, fs.ErrNotExist
	}
	return found, nil
}

// Mode is what Linux shows by default, since FAT keeps no permissions.
func (f file) Mode() fs.FileMode {
	if f.IsDir() {
		return fs.ModeDir | 0o755
	}
	return 0o755
}

func (f *FS) Lstat(name string) (fs.FileInfo, error) {
	found, err := f.lookup(name)
	if err != nil {
		return nil, imagefs.Error("stat", name, err)
	}
	return found, nil
}

func (f *FS) ReadDir(name string) ([]fs.DirEntry, error) {
	d, err := f.dir(name)
	if err != nil {
		return nil, imagefs.Error("readdir", name, err)
	}
	var entries []fs.DirEntry
	for _, found := range d.files {
		entries = append(entries, fs.FileInfoToDirEntry(found))
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, nil
}

func (f *FS) Open(name string) (fs.File, error) {
	found, err := f.lookup(name)
	if err == nil && found.IsDir() {
		err = syscall.EISDIR
	}
	if err != nil {
		return nil, imagefs.Error("open", name, err)
	}
	// The library's own reader fails on an empty file, and can read past the end of one.
	ranges, size, err := f.extents(found.record.cluster())
	if err == nil && size < found.record.size() {
		err = errors.New("the FAT filesystem is damaged: the file is longer than its clusters")
	}
	if err != nil {
		return nil, imagefs.Error("open", name, err)
	}
	var parts []io.Reader
	for _, r := range ranges {
		parts = append(parts, io.NewSectionReader(f.dev, r.Offset, r.Length))
	}
	return imagefs.File(found, io.LimitReader(io.MultiReader(parts...), found.record.size())), nil
}
