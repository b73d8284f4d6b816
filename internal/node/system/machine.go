//go:build linux

// Package system is the node's operating system: which machine it is, its kernel, its clock and its packages.
package system

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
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

	name     string
	hardware Hardware
	entry    config.Node
	disks    host.Storage
	// remembered is the cluster that the boot disk names.
	remembered string
}

// NewMachine knows nothing until Recognise or Identify.
func NewMachine(h host.Host, s *state.Node) *Machine { return &Machine{host: h, state: s} }

func (m *Machine) Name() string { return m.name }

func (m *Machine) Hardware() Hardware { return m.hardware }

func (m *Machine) Links() []network.Link { return m.hardware.links }

// Entry is this machine's under nodes, if it has one.
func (m *Machine) Entry() config.Node { return m.entry }

func (m *Machine) Disks() host.Storage { return m.disks }

// Recognise finds the entry. It is done at every pass, since the interface whose MAC matches may appear late.
func (m *Machine) Recognise() (err error) {
	m.hardware, err = ReadHardware(m.host)
	if err != nil {
		return err
	}
	own := m.state.Manifest
	if entry := m.hardware.Entry(own); entry.Match != "" && m.entry.Match == "" {
		m.entry, m.disks = entry, nil
	}
	if m.disks == nil {
		m.disks = m.host.Storage(StorageOf(own, m.entry), m.state.Image().FirstKey(), own.InPlace)
	}
	return nil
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
	if m.state.Enrolled() || own.InPlace != nil {
		return m.rename(m.state.NodeName())
	}
	if m.remembered != "" { // a member whose data disk is not mounted yet
		saved, err := m.host.ReadWhole("/etc/hostname")
		m.state.BootDisk.Note("read the host name", err) // the data disk has the name too
		if name := strings.TrimSpace(saved); name != "" || err != nil {
			return m.rename(cmp.Or(name, m.name))
		}
	}
	sum := sha256.Sum256([]byte(m.hardware.uniqueID(m.host)))
	return m.rename(cmp.Or(m.entry.Name, fmt.Sprintf("%.54s-%x", own.Cluster, sum[:4])))
}

func (m *Machine) rename(name string) error {
	old := m.name
	m.name = name
	if name == "" || m.state.Manifest.InPlace != nil {
		return nil // there the host name is its owner's
	}
	if name != old {
		hosts, err := m.host.ReadWhole("/etc/hosts")
		if err == nil {
			err = m.host.Write("/etc/hosts", []byte(withHostname(strings.TrimSpace(hosts), name)), 0o644)
		}
		err = errors.Join(err, m.host.Write("/etc/hostname", []byte(name+"\n"), 0o644))
		m.state.BootDisk.Note("save the host name", err)
	}
	return m.host.SetHostname(name)
}

// withHostname sets Debian's line for the machine's own name, which sudo looks up.
func withHostname(hosts, name string) string {
	var out strings.Builder
	for line := range strings.Lines(hosts + "\n") {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] != "127.0.1.1" {
			out.WriteString(line)
		} else if slices.Contains(fields[1:], name) {
			return hosts + "\n"
		}
	}
	return out.String() + "127.0.1.1\t" + name + "\n"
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
