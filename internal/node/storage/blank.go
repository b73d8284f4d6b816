//go:build linux

package storage

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/node/storage/contents"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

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
		if err != nil || bytes.Count(data, []byte{0}) != len(data) {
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
