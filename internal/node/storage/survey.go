//go:build linux

package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/sparse"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/node/storage/contents"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// signature is what blkid finds on a device.
type signature struct {
	fsType, label, uuid string
	// member tells apart the devices of one btrfs filesystem.
	member              string
	table, tableUUID    string
	partUUID, partLabel string
	partType            string
}

// volume is a whole device or a partition, with what is on it.
type volume struct {
	blockdev.Device
	signature
	// listing is set by inspect.
	listing listing
}

// disk is a whole device, as a survey found it.
type disk struct {
	volume
	parts []volume
	// size and sequence are kept so that a swap of disks after the survey is noticed.
	size     int64
	sequence string
	// zeroed is set for a disk with no signature, whose samples are all zeros.
	zeroed bool
	// The next three are set by inspect. stray is set where there is data outside the
	// partitions, and wanted says where the system names the disk.
	blank, stray bool
	wanted       string
	// unreadable is why the contents are not known.
	unreadable error
	// refusal is set by offer.
	refusal string
}

func (d disk) volumes() []volume { return append([]volume{d.volume}, d.parts...) }

// unsigned reports whether the disk was read and showed no filesystem and no partition.
func (d disk) unsigned() bool {
	return d.unreadable == nil && d.signature == signature{} && len(d.parts) == 0
}

// prober reads disks, and writes to none. It is safe for concurrent use.
type prober struct {
	host     *machine
	mu       sync.Mutex      // for listings, and not held while a disk is read
	listings map[string]seen // by volume name
}

// survey reads every device, and writes to none.
func (p *prober) survey(ctx context.Context, sys *blockdev.System) ([]disk, error) {
	devices, err := sys.Devices()
	if err != nil {
		return nil, err
	}
	disks := make([]disk, len(devices))
	for i, device := range devices {
		d := &disks[i]
		d.size, d.sequence = device.Size(), device.Sequence()
		d.volume, d.unreadable = p.probe(ctx, device)
		for _, part := range device.Partitions() {
			v, err := p.probe(ctx, part)
			if err != nil {
				d.unreadable = err
			}
			d.parts = append(d.parts, v)
		}
		if d.IsDisk() && d.unsigned() {
			d.zeroed, d.unreadable = p.allZeros(device, 0, d.size)
		}
	}
	return disks, ctx.Err()
}

// probe asks blkid about the device itself, since udev's links lag behind and hide duplicates.
func (p *prober) probe(ctx context.Context, d blockdev.Device) (volume, error) {
	const nothingFound, ambivalent = 2, 8
	v := volume{Device: d}
	// blkid also says "nothing found" of a device that it cannot read.
	if _, err := p.host.readAt(d, 0, 512); err != nil {
		return v, err
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	out, err := p.host.Run(ctx, "blkid", "-p", "-o", "udev", p.host.path(d.Path()))
	if exitStatus(err) == ambivalent {
		v.fsType = "several filesystems' signatures"
		return v, nil
	}
	if err != nil && exitStatus(err) != nothingFound {
		return v, fmt.Errorf("probe %s: %w", d.Path(), err)
	}
	fields := map[string]*string{
		"ID_FS_TYPE": &v.fsType, "ID_FS_LABEL_ENC": &v.label, "ID_FS_UUID_ENC": &v.uuid,
		"ID_FS_UUID_SUB_ENC": &v.member, "ID_PART_TABLE_TYPE": &v.table, "ID_PART_TABLE_UUID": &v.tableUUID,
		"ID_PART_ENTRY_UUID": &v.partUUID, "ID_PART_ENTRY_NAME": &v.partLabel, "ID_PART_ENTRY_TYPE": &v.partType,
	}
	for line := range strings.Lines(string(out)) {
		key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "=")
		if field := fields[key]; field != nil {
			// Unsafe bytes come as \xNN, which Go spells alike.
			if plain, err := strconv.Unquote(`"` + value + `"`); err == nil {
				value = plain
			}
			*field = value
		}
	}
	return v, nil
}

func (m *machine) readAt(d blockdev.Device, offset, length int64) ([]byte, error) {
	f, err := os.Open(m.path(d.Path()))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, length)
	if _, err := f.ReadAt(data, offset); err != nil {
		return nil, fmt.Errorf("read %s: %w", d.Path(), err)
	}
	return data, nil
}

// find returns the volumes that spec names: LABEL=, UUID=, PARTUUID=, PARTLABEL= or a path.
// A btrfs filesystem on several devices counts once.
func find(sys *blockdev.System, disks []disk, spec string) []volume {
	var found []volume
	for _, d := range disks {
		for _, v := range d.volumes() {
			sibling := slices.ContainsFunc(found, func(f volume) bool {
				return v.fsType == "btrfs" && f.uuid == v.uuid && f.member != v.member
			})
			if v.matches(sys, spec) && !sibling {
				found = append(found, v)
			}
		}
	}
	return found
}

// has reports whether spec names d or one of its partitions.
func (d disk) has(sys *blockdev.System, spec string) bool { return len(find(sys, []disk{d}, spec)) > 0 }

func (v volume) matches(sys *blockdev.System, spec string) bool {
	if strings.HasPrefix(spec, "/") {
		d, ok := sys.ByPath(spec)
		return ok && d.Name == v.Name
	}
	key, want, _ := strings.Cut(spec, "=")
	want = strings.Trim(want, `"`)
	// The members of an array may carry its label.
	if want == "" || len(v.Holders()) > 0 {
		return false
	}
	switch key {
	case "LABEL":
		return v.label == want
	case "UUID":
		return strings.EqualFold(v.uuid, want)
	case "PARTLABEL":
		return v.partLabel == want
	case "PARTUUID":
		return strings.EqualFold(v.partUUID, want)
	}
	return false
}

func volumeNames(volumes []volume) string {
	names := make([]string, len(volumes))
	for i, v := range volumes {
		names[i] = v.Name
	}
	return strings.Join(names, " and ")
}

// openExclusive opens a disk, unless anything has mounted or claimed it, in any namespace, or it has been swapped.
func (m *machine) openExclusive(d disk, access int) (*os.File, error) {
	f, err := os.OpenFile(m.path(d.Path()), access|os.O_EXCL, 0)
	if err == nil && (d.Sequence() != d.sequence || d.Size() != d.size) {
		return nil, errors.Join(errSwapped, f.Close())
	}
	return f, err
}

var errSwapped = errors.New("another disk has taken its name")

// reservedType marks the partition that Windows puts first on a GPT disk, and leaves without a filesystem.
const reservedType = "e3c9e316-0b5c-4db8-817d-f92df00215ae"

// listing is what looking into a volume has shown.
type listing struct {
	contents.Summary
	// empty is set only if it surely holds no file. Otherwise doubt may say why that is not known.
	empty bool
	doubt string
}

// inspect looks into the disks that are not in use, and finds which are blank. It writes to none.
// With reuse, a volume that seems unchanged is not listed again, which will do for anything but erasing it.
func (p *prober) inspect(ctx context.Context, sys *blockdev.System, disks []disk, reuse bool) {
	for i := range disks {
		d := &disks[i]
		if !d.IsDisk() || d.unreadable != nil || inUse(sys, *d) != "" {
			continue
		}
		d.wanted = p.wantedBySystem(sys, *d)
		d.blank = d.wanted == ""
		switch {
		case d.unsigned():
			d.blank = d.blank && d.zeroed
		case d.fsType != "":
			d.listing = p.listingOf(ctx, d.volume, reuse)
			d.blank = d.blank && d.listing.empty
		default:
			zeros, err := p.gapsAreZeros(*d)
			d.stray, d.unreadable, d.blank = !zeros, err, d.blank && zeros
		}
		for j := range d.parts {
			d.parts[j].listing = p.listingOf(ctx, d.parts[j], reuse)
			d.blank = d.blank && d.parts[j].listing.empty
		}
	}
}

// seen is a listing, and the state of the volume that it was made in.
type seen struct {
	state string
	listing
}

func (p *prober) listingOf(ctx context.Context, v volume, reuse bool) listing {
	state := p.host.stateOf(v) + v.Written()
	p.mu.Lock()
	old := p.listings[v.Name]
	p.mu.Unlock()
	if reuse && old.state == state {
		return old.listing
	}
	found := p.lookInto(ctx, v)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listings[v.Name] = seen{state, found}
	return found
}

func (p *prober) lookInto(ctx context.Context, v volume) listing {
	if paths.DataLabel.MatchString(v.label) {
		return listing{} // it is some node's, even before that has written to it
	}
	if v.fsType == "" && v.partType == reservedType {
		zeros, _ := p.allZeros(v.Device, 0, v.Size()) // false for what cannot be read
		return listing{empty: zeros}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	summary, err := contents.Read(ctx, p.host.Run, p.host.path(v.Path()), v.fsType)
	found := listing{Summary: summary, empty: err == nil && summary.Files == 0}
	if err != nil && !errors.Is(err, contents.ErrUnknownType) {
		found.doubt = err.Error()
	}
	return found
}

// gapsAreZeros samples what no partition covers, where a deleted one would still have its files.
func (p *prober) gapsAreZeros(d disk) (bool, error) {
	const tables = 1 << 20 // and a boot loader
	at := int64(tables)
	byStart := func(a, b volume) int { return cmp.Compare(a.Start(), b.Start()) }
	for _, part := range slices.SortedFunc(slices.Values(d.parts), byStart) {
		if zeros, err := p.allZeros(d.Device, at, part.Start()); !zeros {
			return false, err
		}
		at = max(at, part.Start()+part.Size())
	}
	return p.allZeros(d.Device, at, d.size-tables)
}

// allZeros reads both ends of a range and samples between them. Encrypted
// volumes and filesystems that have lost their first sectors have no signature.
func (p *prober) allZeros(d blockdev.Device, from, to int64) (bool, error) {
	const end, sample, samples = 4 << 20, 64 << 10, 32
	size := to - from
	if size <= 0 {
		return true, nil
	}
	type span struct{ offset, length int64 }
	spans := []span{{0, end}, {max(0, size-end), end}}
	// Filesystems fill from the front, and keep copies of their superblocks at round offsets.
	for offset := int64(end); offset < size; offset *= 2 {
		spans = append(spans, span{offset, sample})
	}
	for i := range int64(samples) {
		spans = append(spans, span{(size / samples * i) &^ (sample - 1), sample})
	}
	for _, s := range spans {
		data, err := p.host.readAt(d, from+s.offset, min(s.length, size-s.offset))
		if err != nil || !sparse.IsZero(data) {
			return false, err
		}
	}
	return true, nil
}

// String goes after a filesystem's type and label: " with 2 files, 1.5 MB: a.exe, Manuals/".
func (l listing) String() string {
	switch {
	case l.doubt != "":
		return " whose files are not known, as " + l.doubt
	case l.empty:
		return " with no files"
	case l.Files == 0:
		return ""
	}
	count, names := fmt.Sprint(l.Files, " files"), make([]string, len(l.Names))
	if l.Files == 1 {
		count = "1 file"
	}
	if l.Partial {
		count = "at least " + count
	}
	for i, name := range l.Names {
		names[i] = printable(name)
	}
	if l.More {
		names = append(names, "...")
	}
	return fmt.Sprintf(" with %s, %s: %s", count, decimalSize(l.Bytes), strings.Join(names, ", "))
}

// decimalSize counts as a disk's box does.
func decimalSize(bytes int64) string {
	if bytes < 1000 {
		return fmt.Sprint(bytes, " B")
	}
	value, units := float64(bytes)/1000, "kMGTPE"
	for ; value >= 1000; value /= 1000 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %cB", value, units[0])
}
