package ext4

import (
	"bytes"
	"iter"
	"slices"
	"strings"
	"syscall"
)

const (
	maxName     = 255
	entryHeader = 8
	leafTailLen = 12
)

// leafTail starts the false entry that holds a directory block's checksum.
var leafTail = []byte{0, 0, 0, 0, leafTailLen, 0, 0, 0xDE}

type entry struct {
	name  string
	inode int64
	kind  byte
}

func (x entry) size() int   { return (entryHeader + len(x.name) + 3) &^ 3 }
func (x entry) isDot() bool { return x.name == "." || x.name == ".." }

func (f *FS) entryFor(name string, in *inode) entry {
	x := entry{name: name, inode: in.n}
	if f.has(fileType) {
		x.kind = kinds[in.kind()>>12].entryType
	}
	return x
}

type dirBlock struct {
	at      int64
	raw     []byte
	entries []entry
}

type directory struct {
	*FS
	in *inode
	m  *blockMap
}

func (f *FS) directory(in *inode) (*directory, error) {
	if !in.isDir() {
		return nil, syscall.ENOTDIR
	}
	m, err := f.blockMap(in)
	return &directory{f, in, m}, err
}

func (d *directory) indexed() bool { return d.has(dirIndex) && d.in.get(inFlags)&inodeIndexed != 0 }

func (d *directory) bad() error { return corrupt("directory inode %d has a bad block", d.in.n) }

// leafRoom is the space for entries in a directory block.
func (f *FS) leafRoom() int {
	if f.has(metadataCsum) {
		return int(f.blockSize) - leafTailLen
	}
	return int(f.blockSize)
}

// block reads a block. One that belongs to the hash index has no entries but "." and "..".
func (d *directory) block(logical int64) (*dirBlock, error) {
	x, ok := d.m.find(logical)
	if !ok || x.logical > logical {
		return nil, d.bad()
	}
	at := x.start + logical - x.logical
	raw, err := d.readBlock(at)
	if err != nil {
		return nil, err
	}
	rest := raw
	isIndex := d.indexed() && (logical == 0 || le.Uint32(raw) == 0 && int(le.Uint16(raw[4:])) == len(raw))
	if d.has(metadataCsum) && !isIndex {
		rest = raw[:d.leafRoom()]
		tail := raw[len(rest):]
		if !bytes.HasPrefix(tail, leafTail) || le.Uint32(tail[len(leafTail):]) != crc32c(d.inodeSeed(d.in), rest) {
			return nil, d.bad()
		}
	}
	b := &dirBlock{at: at, raw: raw}
	for len(rest) > 0 {
		if len(rest) < entryHeader {
			return nil, d.bad()
		}
		length, nameEnd := int(le.Uint16(rest[4:])), entryHeader+int(rest[6])
		if length < nameEnd || length%4 != 0 || length > len(rest) {
			return nil, d.bad()
		}
		if n := int64(le.Uint32(rest)); n != 0 {
			name := string(rest[entryHeader:nameEnd])
			if name == "" || strings.ContainsAny(name, "/\x00") || n < d.firstInode && n != rootInode {
				return nil, d.bad()
			}
			b.entries = append(b.entries, entry{name, n, rest[7]})
		}
		rest = rest[length:]
	}
	return b, nil
}

// all yields each block, or an error, after which the caller stops.
func (d *directory) all() iter.Seq2[*dirBlock, error] {
	return func(yield func(*dirBlock, error) bool) {
		size := d.in.get(inSize) / d.blockSize
		for _, x := range d.m.extents {
			for logical := x.logical; logical < min(size, x.logical+x.count); logical++ {
				if !yield(d.block(logical)) {
					return
				}
			}
		}
	}
}

// list returns every entry but "." and "..".
func (d *directory) list() ([]entry, error) {
	var entries []entry
	for b, err := range d.all() {
		if err != nil {
			return nil, err
		}
		entries = append(entries, slices.DeleteFunc(b.entries, entry.isDot)...)
	}
	return entries, nil
}

// find returns the block and position of name, or a nil block.
func (d *directory) find(name string) (*dirBlock, int, error) {
	for b, err := range d.all() {
		if err != nil {
			return nil, 0, err
		}
		if i := slices.IndexFunc(b.entries, func(x entry) bool { return x.name == name }); i >= 0 {
			return b, i, nil
		}
	}
	return nil, 0, nil
}

// lookup returns the inode that name has in dir, or nil.
func (f *FS) lookup(dir *inode, name string) (*inode, error) {
	d, err := f.directory(dir)
	if err != nil {
		return nil, err
	}
	b, i, err := d.find(name)
	if b == nil {
		return nil, err
	}
	return f.inode(b.entries[i].inode)
}

// fits reports whether one block holds the entries.
func (f *FS) fits(entries []entry) bool {
	size := 0
	for _, x := range entries {
		size += x.size()
	}
	return size <= f.leafRoom()
}

// packEntries fills the zeroed b with entries, the last of which takes up the rest.
func packEntries(b []byte, entries []entry) {
	le.PutUint16(b[4:], uint16(len(b)))
	for i, x := range entries {
		length := x.size()
		if i == len(entries)-1 {
			length = len(b)
		}
		le.PutUint32(b, uint32(x.inode))
		le.PutUint16(b[4:], uint16(length))
		b[6], b[7] = byte(len(x.name)), x.kind
		copy(b[entryHeader:], x.name)
		b = b[length:]
	}
}

// encodeLeaf makes a block afresh, so that no removed name lingers in it.
func (f *FS) encodeLeaf(dir *inode, entries []entry) []byte {
	b := make([]byte, f.blockSize)
	room := f.leafRoom()
	packEntries(b[:room], entries)
	if f.has(metadataCsum) {
		copy(b[room:], leafTail)
		le.PutUint32(b[len(b)-4:], crc32c(f.inodeSeed(dir), b[:room]))
	}
	return b
}

// setEntry makes name in dir refer to in, or to nothing if in is nil. The caller writes dir.
func (e *Editor) setEntry(dir *inode, name string, in *inode) error {
	d, err := e.directory(dir)
	if err != nil {
		return err
	}
	b, i, err := d.find(name)
	switch {
	case err != nil, b == nil && in == nil:
		return err
	case b == nil && d.indexed():
		return e.addIndexed(d, e.entryFor(name, in))
	case b == nil:
		return e.addLinear(d, e.entryFor(name, in))
	case in == nil:
		b.entries = slices.Delete(b.entries, i, i+1)
	default:
		b.entries[i] = e.entryFor(name, in)
	}
	return e.writeLeaf(d, b.at, b.entries)
}

func (e *Editor) writeLeaf(d *directory, at int64, entries []entry) error {
	if !e.fits(entries) {
		return d.bad() // an index block, posing as a leaf
	}
	return e.writeBlock(at, e.encodeLeaf(d.in, entries))
}

func (e *Editor) addLinear(d *directory, x entry) error {
	for b, err := range d.all() {
		if err != nil {
			return err
		}
		if entries := append(b.entries, x); e.fits(entries) {
			return e.writeLeaf(d, b.at, entries)
		}
	}
	if d.m.end()*e.blockSize != d.in.get(inSize) {
		return corrupt("directory inode %d has a wrong size", d.in.n)
	}
	m, err := e.remap(d.in, d.m.extents, 1)
	if err != nil {
		return err
	}
	d.in.set(inSize, m.end()*e.blockSize)
	if err := e.writeLeaf(d, m.extents[len(m.extents)-1].end()-1, []entry{x}); err != nil {
		return err
	}
	return e.freeRuns(d.m.nodes)
}
