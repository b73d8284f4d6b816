//go:build linux

// Package system is the node's operating system: which machine it is, its kernel, its clock and its packages.
package system

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Machine is which of the config's machines this is.
type Machine struct {
	host  host.Host
	state *state.Node

	name string
	// flashed is the name that the boot disk was flashed with, or "".
	flashed  string
	hardware Hardware
	entry    config.Node
	storage  config.Storage
	disks    host.Storage
	// remembered is the cluster that the boot disk names.
	remembered string
}

// NewMachine knows nothing until Recognise or Identify.
func NewMachine(h host.Host, s *state.Node) *Machine {
	return &Machine{host: h, state: s, flashed: flashedName(h)}
}

func (m *Machine) Name() string { return m.name }

func (m *Machine) Links() []network.Link { return m.hardware.links }

// IDs are all that an entry under nodes can match it by.
func (m *Machine) IDs() []string { return m.hardware.ids }

// Entry is this machine's under nodes, if it has one.
func (m *Machine) Entry() config.Node { return m.entry }

// Storage is what the config and the entry ask of the Disks.
func (m *Machine) Storage() config.Storage { return m.storage }

func (m *Machine) Disks() host.Storage { return m.disks }

// Recognise finds the entry. It is done at every pass, since the interface whose MAC matches may appear late.
func (m *Machine) Recognise() (err error) {
	m.hardware, err = ReadHardware(m.host)
	if err != nil {
		return err
	}
	m.findEntry()
	return nil
}

// EntryIn is the entry that another manifest has for this machine.
func (m *Machine) EntryIn(other *manifest.Manifest) config.Node {
	return m.hardware.Entry(other, cmp.Or(m.name, m.state.NodeName()))
}

// findEntry reports whether the entry has changed. One that has matched is kept, even if its interface goes away.
func (m *Machine) findEntry() bool {
	own := m.state.Manifest
	entry := m.EntryIn(own)
	changed := m.entry.Match == "" && entry.Key() != m.entry.Key()
	if changed || m.disks == nil {
		m.entry, m.storage = entry, StorageOf(own, entry)
		m.disks = m.host.Storage(m.storage, m.state.Image().FirstKey(), own.InPlace)
	}
	return changed
}

// Identify names the machine. A member keeps the name on its data disk, whatever the hardware.
func (m *Machine) Identify(context.Context) error {
	if err := m.Recognise(); err != nil {
		return err
	}
	record, err := m.disks.BootRecord()
	if err != nil {
		return err
	}
	m.remembered = record.ClusterID
	// An entry that is matched by MAC may change the storage, so nothing is chosen before one is there.
	own := m.state.Manifest
	if len(m.Links()) == 0 && m.entry.Match == "" && (len(m.hardware.ids) == 0 || len(own.Nodes) > 0) {
		return reason.NoNetwork.Errorf("The machine has no network hardware yet.")
	}
	if err := m.rename(m.chooseName()); err != nil {
		return err
	}
	// The steps so far have run with another entry's address and mounts.
	if m.findEntry() && m.state.Enrolled() {
		return reason.DataDiskSettling.Errorf("It names this machine %s, which has other settings.", m.name)
	}
	return nil
}

// ClusterID is the cluster that this machine is bound to, or "".
func (m *Machine) ClusterID() string {
	return cmp.Or(m.state.Credential().ClusterID, m.remembered, m.state.Manifest.ClusterID)
}

// RememberCluster names a member's cluster on the boot disk, so that it starts no other if it loses its data disk.
func (m *Machine) RememberCluster() error {
	id := m.state.Credential().ClusterID
	if m.remembered == id {
		return nil
	}
	err := m.disks.RememberCluster(id)
	if err == nil {
		m.remembered = id
	}
	return err
}

// Role is a member's role, or else what the machine will ask for.
func (m *Machine) Role() config.Role {
	own, image := m.state.Manifest, m.state.Image().Role
	switch {
	case m.state.Enrolled():
		return m.state.Credential().Role
	case m.state.Mode() == state.Adopting:
		return own.Adopted().Role
	case !image.MayServe():
		return config.RoleAgent
	case m.entry.Role != "":
		return m.entry.Role
	case image != config.RoleAuto:
		return image
	}
	// Where the config names all the servers, every other machine is an agent.
	named := 0
	for _, other := range own.Nodes {
		if other.Role == config.RoleServer || other.Role == config.RoleInit {
			named++
		}
	}
	if named >= own.Servers {
		return config.RoleAgent
	}
	return config.RoleAuto
}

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

// Entry is the one under nodes for this hardware with that name, or zero.
// A machine that was installed in place keeps its own name and address.
func (hw Hardware) Entry(m *manifest.Manifest, name string) config.Node {
	entry := config.FindNode(m.Nodes, name, hw.ids...)
	if m.InPlace != nil {
		entry.Address, entry.Gateway, entry.DNS = "", "", nil
		if entry.Match != "" {
			entry.Name = ""
		}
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
		if entry.Key() == "" && other.Match == "" && other.Storage != nil && other.Storage.Data != config.DataAuto {
			s.NamedData = append(s.NamedData, other.Storage.Data)
		}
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
