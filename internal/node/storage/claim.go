//go:build linux

package storage

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Disks lists the machine's disks, without writing to any.
func (m *Manager) Disks(ctx context.Context) ([]protocol.Disk, error) {
	return m.list(ctx, m.chooser.claimRefusal)
}

// A refuser says why d cannot be erased for some purpose, or returns "".
type refuser func(ctx context.Context, sys *blockdev.System, saved BootRecord, disks []disk, d disk) string

func (m *Manager) list(ctx context.Context, refusal refuser) ([]protocol.Disk, error) {
	sys, disks, err := m.offer(ctx, refusal)
	var list []protocol.Disk
	for _, d := range disks {
		path := d.Path()
		if id := sys.Link("by-id", d.Device); id != "" {
			path = "/dev/disk/by-id/" + id
		}
		list = append(list, protocol.Disk{
			Name: d.Name, Path: path, Model: d.Model(), Serial: d.Serial(), Size: d.size,
			Contents: describeContents(m.host, d), Refusal: d.refusal, Fingerprint: d.fingerprint(),
			Caution: caution(m.host, sys, d),
		})
	}
	return list, err
}

// offer returns the whole disks, each looked into afresh and with its refusal.
func (m *Manager) offer(ctx context.Context, refusal refuser) (sys *blockdev.System, whole []disk, _ error) {
	sys, saved, err := m.host.look()
	if err != nil {
		return nil, nil, err
	}
	disks, err := m.prober.survey(ctx, sys)
	if err != nil {
		return nil, nil, err
	}
	m.prober.inspect(ctx, sys, disks, false)
	for _, d := range disks {
		if d.IsDisk() {
			d.refusal = refusal(ctx, sys, saved, disks, d)
			whole = append(whole, d)
		}
	}
	return sys, whole, nil
}

// Claim erases a disk, given by name or path, and makes it this node's data
// disk, provided that it still has the fingerprint that Disks gave. The next
// Mount mounts it. If Claim is cut short while old signatures remain on the
// disk, the disk has to be claimed again; after that point Mount finishes the job.
func (m *Manager) Claim(ctx context.Context, name, fingerprint string) error {
	if err := m.lock(ctx, claimWait); err != nil {
		return err
	}
	defer m.busy.Release(1)
	d, err := m.shown(ctx, "claim", name, fingerprint, m.chooser.claimRefusal)
	if err != nil {
		return err
	}
	sys, err := blockdev.Read(m.host.Root)
	if err == nil {
		_, err = m.chooser.formatter.format(ctx, d, isOn(sys.FollowDevice(d.Device), blockdev.Removable))
	}
	return err
}

// caution says what the operator should know before naming d, or returns "".
func caution(m *machine, sys *blockdev.System, d disk) string {
	switch {
	case slices.ContainsFunc(d.volumes(), func(v volume) bool { return v.label == m.label() }):
		return "it holds a node of this cluster, with its volumes"
	case slices.ContainsFunc(d.volumes(), isMoved):
		return "a node's data has been moved off it, so it may be failing"
	case d.wanted != "":
		return d.wanted
	case isStick(sys, d):
		return "it is a stick or a card in a reader: k3s is slow on one and wears it out, which loses the node"
	}
	return ""
}

// shown finds the disk that the operator has agreed to erase.
func (m *Manager) shown(ctx context.Context, verb, name, fingerprint string, refusal refuser) (disk, error) {
	sys, disks, err := m.offer(ctx, refusal)
	if err != nil {
		return disk{}, err
	}
	i := slices.IndexFunc(disks, func(d disk) bool {
		return d.Name == name || strings.HasPrefix(name, "/") && d.matches(sys, name)
	})
	refuse := func(why string) error { return fmt.Errorf("%s %s: %s", verb, name, why) }
	switch {
	case i < 0:
		return disk{}, hint.With(refuse("this node has no such disk"), "Name a whole disk from the node's list.")
	case disks[i].refusal != "":
		return disk{}, refuse(disks[i].refusal)
	case disks[i].fingerprint() != fingerprint:
		return disk{}, hint.With(refuse("it is no longer what was shown, so nothing was erased"),
			"Run it again to see what it holds now.")
	}
	return disks[i], nil
}

func (c *chooser) claimRefusal(_ context.Context, sys *blockdev.System, saved BootRecord, disks []disk, d disk) string {
	if why := c.guard.refusalOf(sys, d); why != "" {
		return why
	}
	if saved.OnRoot {
		return "this node's data is on its root filesystem; to bring it along, add --move"
	}
	if mount, ok := sys.MountedAt(paths.DataMount); ok && !dead(sys, paths.DataMount) {
		return "this node's data is mounted from " + deviceName(sys, mount) + "; to bring it along, add --move"
	}
	own := "UUID=" + saved.DataUUID
	if found := find(sys, disks, own); len(found) > 0 && !d.has(sys, own) {
		return fmt.Sprintf("this node's data disk %s is attached; unplug it first, or add --move", volumeNames(found))
	}
	if !c.wouldBeNamed(sys, disks, d) {
		return fmt.Sprintf("storage.data names %s, so a freshly flashed node would not find this disk", c.host.cfg.Data)
	}
	return ""
}

// wouldBeNamed reports whether storage.data would lead to d, and only to d, once it is formatted.
func (c *chooser) wouldBeNamed(sys *blockdev.System, disks []disk, d disk) bool {
	spec := c.host.cfg.Data
	if label, ok := strings.CutPrefix(spec, "LABEL="); ok {
		const longestLabel = 16
		return len(label) <= longestLabel && len(find(sys, disks, spec)) == len(find(sys, []disk{d}, spec))
	}
	return spec == config.DataAuto || strings.HasPrefix(spec, "/") && d.matches(sys, spec)
}

func (d disk) fingerprint() string {
	h := sha256.New()
	fmt.Fprintf(h, "%q %q %d %q %t", d.Model(), d.Serial(), d.size, d.sequence, d.zeroed)
	for _, v := range d.volumes() {
		fmt.Fprintf(h, " %q %q %q", v.Name, v.signature, v.listing)
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:16])
}

func describeContents(m *machine, d disk) string {
	if d.unreadable != nil {
		return "unreadable"
	}
	if d.blank || d.zeroed && d.wanted == "" {
		return "blank"
	}
	var found []string
	for _, v := range d.volumes() {
		switch {
		case v.label == m.label():
			found = append(found, protocol.OwnDataDisk)
		case paths.DataLabel.MatchString(v.label):
			found = append(found, "a data disk of another cluster")
		case v.label == copyLabel:
			found = append(found, "an unfinished copy of a node's data")
		case isMoved(v):
			found = append(found, "a node's former data disk"+v.listing.String())
		case v.label != "":
			found = append(found, v.fsType+" labelled "+printable(v.label)+v.listing.String())
		case v.fsType != "":
			found = append(found, v.fsType+v.listing.String())
		case v.Name != d.Name && !v.listing.empty:
			found = append(found, "a partition of unknown contents")
		}
	}
	switch {
	case d.stray && len(d.parts) == 0:
		found = append(found, "a "+d.table+" partition table, and data outside any partition")
	case d.stray:
		found = append(found, "data outside any partition")
	case len(found) > 0, d.zeroed:
	case d.table != "":
		found = append(found, "a "+d.table+" partition table")
	default:
		found = append(found, "data of an unknown kind")
	}
	if d.wanted != "" {
		found = append(found, d.wanted)
	}
	return strings.Join(found, ", ")
}

// printable is for a label or a file's name, which is anyone's text and is bound for a terminal.
func printable(text string) string {
	quoted := strconv.Quote(fmt.Sprintf("%.60s", text))
	return quoted[1 : len(quoted)-1]
}

// describe lists disks for a sentence: "sda (Acme SSD, 240.1 GB, blank)".
func describe(m *machine, disks []disk) string {
	list := make([]string, len(disks))
	for i, d := range disks {
		facts := fmt.Sprintf("%s, %.1f GB, %s", d.Model(), float64(d.size)/1e9, describeContents(m, d))
		list[i] = fmt.Sprintf("%s (%s)", d.Name, strings.TrimPrefix(facts, ", "))
	}
	return strings.Join(list, "; ")
}
