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
	"github.com/prole-image/prole-image/internal/shared/config"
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
