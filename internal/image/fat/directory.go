package fat

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/bits"
	"slices"
	"strings"
	"time"

	"github.com/diskfs/go-diskfs/filesystem/fat12"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

const (
	slotSize    = 32
	maxDirBytes = 65536 * slotSize

	attrLabel    = 0x08
	attrDir      = 0x10
	attrLongName = 0x0f
	deleted      = 0xe5
)

// record is one directory entry as it is on disk: the slots of its long name,
// if any, then the slot with its 8.3 name and everything else.
type record []byte

func (r record) short() []byte { return r[len(r)-slotSize:] }
func (r record) isLabel() bool { return r.short()[11]&attrLabel != 0 }
func (r record) size() int64   { return int64(le.Uint32(r.short()[28:])) }

func (r record) isDot() bool {
	name := string(bytes.TrimRight(r.short()[:8], " "))
	return name == "." || name == ".."
}

// listed mirrors the library's choice of the entries that ReadDir returns.
func (r record) listed() bool {
	return !r.isLabel() && !r.isDot() && string(r.short()[:8]) != "        "
}

func (r record) cluster() uint32 {
	return uint32(le.Uint16(r.short()[20:]))<<16 | uint32(le.Uint16(r.short()[26:]))
}

func (r record) setContent(cluster uint32, size int64) {
	le.PutUint16(r.short()[20:], uint16(cluster>>16))
	le.PutUint16(r.short()[26:], uint16(cluster))
	le.PutUint32(r.short()[28:], uint32(size))
}

// stamp sets all three times, within the years that FAT can hold.
func (r record) stamp(t time.Time) {
	t = t.UTC()
	if year := min(max(t.Year(), 1980), 2107); year != t.Year() {
		t = time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC)
	}
	date := uint16((t.Year()-1980)<<9 | int(t.Month())<<5 | t.Day())
	clock := uint16(t.Hour()<<11 | t.Minute()<<5 | t.Second()/2)
	for at, value := range map[int]uint16{14: clock, 16: date, 18: date, 22: clock, 24: date} {
		le.PutUint16(r.short()[at:], value)
	}
}

// fixShortName replaces an 8.3 name that is blank, as the library makes for
// ".hidden", or that one of others has, as with "a.yaml" after "a.yaml2".
func (r record) fixShortName(others []record) {
	name := r.short()[:11]
	taken := func(o record) bool { return !o.isLabel() && bytes.Equal(o.short()[:11], name) }
	stem, _, _ := strings.Cut(strings.TrimRight(string(name[:8]), " "), "~")
	for n := 1; name[0] == ' ' || slices.ContainsFunc(others, taken); n++ {
		tail := fmt.Sprintf("~%d", n)
		copy(name, fmt.Sprintf("%-8s", stem[:min(len(stem), 8-len(tail))]+tail))
	}
	var sum byte
	for _, c := range name {
		sum = bits.RotateLeft8(sum, -1) + c
	}
	for at := 0; at < len(r)-slotSize; at += slotSize {
		r[at+13] = sum
	}
}

// directory is a directory's records, and the files among them.
type directory struct {
	cluster uint32 // 0 for the fixed root of FAT12 and FAT16
	records []record
	files   []file
}

type file struct {
	fs.FileInfo
	record record
}

func (d *directory) find(name string) (file, bool) {
	i := slices.IndexFunc(d.files, func(f file) bool { return strings.EqualFold(f.Name(), name) })
	if i < 0 {
		return file{}, false
	}
	return d.files[i], true
}

func (f *FS) dirExtents(cluster uint32) ([]sparse.Range, int64, error) {
	if cluster == 0 {
		return sparse.Extend(nil, f.rootAt, f.dataAt-f.rootAt), f.dataAt - f.rootAt, nil
	}
	ranges, size, err := f.extents(cluster)
	if size > maxDirBytes {
		return nil, 0, errors.New("the FAT filesystem is damaged: a directory has no end")
	}
	return ranges, size, err
}

func (f *FS) readRecords(cluster uint32) ([]record, error) {
	ranges, size, err := f.dirExtents(cluster)
	if err != nil {
		return nil, err
	}
	raw := make([]byte, size)
	if err := transfer(f.dev.ReadAt, ranges, raw); err != nil {
		return nil, err
	}
	var records []record
	var pending record
	for slot := range slices.Chunk(raw, slotSize) {
		if slot[0] == 0 {
			break
		}
		if slot[0] == deleted {
			pending = nil
			continue
		}
		pending = append(pending, slot...)
		if slot[11] != attrLongName {
			records, pending = append(records, pending), nil
		}
	}
	return records, nil
}

// writeRecords makes records the whole content of a directory, and gives it
// just the clusters that they need.
func (f *FS) writeRecords(cluster uint32, records []record) error {
	clear(f.listings)
	raw := slices.Concat(records...)
	if cluster != 0 {
		if err := f.resize(cluster, max(1, f.clustersFor(int64(len(raw))))); err != nil {
			return err
		}
	}
	ranges, size, err := f.dirExtents(cluster)
	if err != nil {
		return err
	}
	return transfer(f.dev.WriteAt, ranges, append(raw, make([]byte, size-int64(len(raw)))...))
}

func (f *FS) resize(first uint32, clusters int64) error {
	t := f.table
	chain, err := t.chain(first)
	if err != nil {
		return err
	}
	if int64(len(chain)) > clusters {
		t.SetCluster(chain[clusters-1], t.EOCMarker())
		return f.release(chain[clusters])
	}
	for n := uint32(2); int64(len(chain)) < clusters; n++ {
		if n == t.MaxCluster() {
			return ErrNoSpace
		}
		if t.ClusterValue(n) == 0 {
			t.SetCluster(chain[len(chain)-1], n)
			t.SetCluster(n, t.EOCMarker())
			chain = append(chain, n)
		}
	}
	return nil
}

func (f *FS) clustersFor(size int64) int64 { return (size + f.clusterSize - 1) / f.clusterSize }

// transfer reads or writes p across ranges.
func transfer(op func([]byte, int64) (int, error), ranges []sparse.Range, p []byte) error {
	for _, r := range ranges {
		n := min(r.Length, int64(len(p)))
		if _, err := op(p[:n], r.Offset); err != nil {
			return err
		}
		p = p[n:]
	}
	return nil
}

// rootedAt returns the library's view of a filesystem whose root is the given
// directory. It is never left to walk a path, where it could loop for ever or
// take a short name or the label for the file.
func (f *FS) rootedAt(cluster uint32) *fat12.FileSystem {
	fixedEntries := 0
	if cluster == 0 {
		fixedEntries = int(f.dataAt-f.rootAt) / slotSize
	}
	return fat12.NewFileSystem(f.dev, nil, rootedTable{f.table, cluster}, uint32(f.dataAt), int(f.clusterSize),
		f.size, 0, f.rootAt, fixedEntries, uint64(f.tableAt), uint64(f.tableAt))
}

type rootedTable struct {
	*table
	root uint32
}

func (t rootedTable) RootDirCluster() uint32 { return t.root }

func (f *FS) list(cluster uint32) (*directory, error) {
	if d, ok := f.listings[cluster]; ok {
		return d, nil
	}
	records, err := f.readRecords(cluster)
	if err != nil {
		return nil, err
	}
	d := &directory{cluster: cluster, records: records}
	err = f.call(func() error {
		entries, err := f.rootedAt(cluster).ReadDir(".")
		if err != nil {
			return err
		}
		for _, r := range records {
			if r.listed() {
				info, err := entries[len(d.files)].Info()
				if err != nil {
					return err
				}
				d.files = append(d.files, file{info, r})
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	f.listings[cluster] = d
	return d, nil
}
