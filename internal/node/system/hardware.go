//go:build linux

package system

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// serialFiles are where firmware gives a machine a number, best first.
var serialFiles = []string{
	"/proc/device-tree/serial-number",
	"/sys/class/dmi/id/product_uuid",
	"/sys/class/dmi/id/product_serial",
	"/sys/class/dmi/id/board_serial",
}

// placeholders are what vendors leave in those fields on every unit they make.
var placeholders = []string{
	"03000200-0400-0500-0006-000700080009", "00020003-0004-0005-0006-000700080009",
	"default string", "not specified", "not applicable", "none", "n/a", "unknown", "to be filled by o.e.m.",
	"system serial number", "base board serial number", "0123456789", "123456789", "1234567890",
}

type Hardware struct {
	// ids are its serial numbers, and then its MAC addresses.
	ids   []string
	links []network.Link
}

func ReadHardware(h host.Host) (hw Hardware, err error) {
	for _, file := range serialFiles {
		id := strings.ToLower(h.Read(file))
		// Unwritten flash reads as 0xff, which ToLower has made the replacement character.
		if strings.Trim(id, "0-") != "" && strings.Trim(id, "f-\ufffd") != "" && !slices.Contains(placeholders, id) {
			hw.ids = append(hw.ids, id)
		}
	}
	hw.links, err = network.HardwareLinks(h.Root)
	for _, link := range hw.links {
		if link.MAC != nil {
			hw.ids = append(hw.ids, link.MAC.String())
		}
	}
	return hw, err
}

// Entry is the machine's under nodes, or zero. One that was installed in place keeps its own name and address.
func (hw Hardware) Entry(m *manifest.Manifest) (entry config.Node) {
	matches := func(c config.Node) bool { return slices.ContainsFunc(hw.ids, c.Matches) }
	if i := slices.IndexFunc(m.Nodes, matches); i >= 0 {
		entry = m.Nodes[i]
	}
	if m.InPlace != nil {
		entry.Name, entry.Address, entry.Gateway, entry.DNS = "", "", "", nil
	}
	return entry
}

// uniqueID is what a new machine's name is made from. A board's serial number is its own, but some makers give
// every PC the same DMI numbers, so those count only with a permanent MAC address, or else with the machine ID.
func (hw Hardware) uniqueID(h host.Host) string {
	if len(hw.ids) > 0 && hw.ids[0] == strings.ToLower(h.Read(serialFiles[0])) {
		return hw.ids[0]
	}
	own := h.Read("/etc/machine-id")
	if i := slices.IndexFunc(hw.links, func(l network.Link) bool { return l.MAC != nil }); i >= 0 {
		own = hw.links[i].MAC.String()
	}
	if len(hw.ids) == 0 || hw.ids[0] == own {
		return own
	}
	return hw.ids[0] + " " + own
}

// StorageOf is the storage that a manifest gives the machine with that entry.
func StorageOf(m *manifest.Manifest, entry config.Node) config.Storage {
	s := *cmp.Or(entry.Storage, &m.Storage)
	keys := []config.K3sKeys{m.K3s.Server, m.K3s.Agent, entry.K3s.Server, entry.K3s.Agent}
	if adopted := m.Adopted(); adopted != nil {
		s.AllowSD, keys = s.AllowSD || adopted.AllowSD, append(keys, adopted.Keys)
	}
	// Whichever server sets the volumes' path, it holds on every node.
	for _, other := range m.Nodes {
		const volumes = "default-local-storage-path"
		keys = append(keys, config.K3sKeys{volumes: other.K3s.Server[volumes]})
	}
	s.Paths = slices.Concat(s.Paths, storage.K3sPaths(keys...))
	return s
}

// FindMounts refuses a plan under which the node would stop its pods to wait for a disk.
func FindMounts(ctx context.Context, h host.Host, planned provision.Result, entry config.Node) error {
	if slices.ContainsFunc(planned.Changes, func(c plan.Change) bool {
		return c.Why == provision.WhyFiles && (c.Path == "/etc/fstab" || strings.HasSuffix(c.Path, ".mount"))
	}) {
		return nil // the config brings its own
	}
	return h.Storage(StorageOf(planned.Manifest, entry), "", planned.Manifest.InPlace).FindRequired(ctx)
}
