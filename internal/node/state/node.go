//go:build linux

package state

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// ErrNoStorage refuses a request that needs the data disk.
var ErrNoStorage = errors.New("the machine's storage is not ready; `prole-image status` says why")

// Node is what the boot disk and the data disk say about this machine. Its exported fields never change.
type Node struct {
	Manifest *manifest.Manifest
	Store    Store
	BootDisk *BootDisk

	host  host.Host
	image *trust.Credential
	known manifest.Known

	// ready is true while the data disk passes the guard. What was read from it is kept when it goes.
	ready bool
	keyID string
	// member and cred are nil until the machine has enrolled.
	member *Member
	cred   *trust.Credential
	// formerServers are those of a cluster that the machine has left in this boot.
	formerServers []netip.Addr
}

func Read(h host.Host) (*Node, error) {
	n := &Node{Store: At(h.Root), BootDisk: &BootDisk{host: h, failed: map[string]error{}}, host: h}
	data, err := os.ReadFile(h.Path(paths.Manifest))
	if err != nil {
		return nil, hint.With(err,
			"this program runs as root, on a machine that was booted from an image of prole-image")
	}
	n.Manifest, err = manifest.Parse(data)
	if err != nil {
		return nil, hint.With(err, "flash the boot disk again")
	}
	data, err = os.ReadFile(h.Path(paths.Credential))
	if err == nil {
		n.image, err = trust.ParseCredential(data)
	}
	if err != nil {
		return nil, hint.With(fmt.Errorf("read the image credential: %w", err), "flash the boot disk again")
	}
	_ = json.Unmarshal([]byte(h.Read(paths.Known)), &n.known) // the servers tell it what it does not know
	return n, nil
}

// Load reads the membership, and writes nothing.
func (n *Node) Load() error {
	member, cred, err := n.Store.Load(n.image)
	if err == nil {
		n.member, n.cred = member, cred
	}
	return err
}

// Open reads a data disk that has passed the guard, and gives it a node key if it has none.
func (n *Node) Open() error {
	if err := n.Load(); err != nil {
		return err
	}
	key, err := n.Store.Key()
	if err == nil {
		n.keyID, n.ready = key.Fingerprint(), true
	}
	return err
}

// Close is for a data disk that can no longer be used.
func (n *Node) Close() { n.ready = false }

// Ready is true between Open and Close.
func (n *Node) Ready() bool { return n.ready }

// KeyID is the node key's fingerprint, after Open.
func (n *Node) KeyID() string { return n.keyID }

func (n *Node) Enrolled() bool { return n.member != nil }

// Member is a copy of the membership. Without one, it has only what is known of a cluster that k3s is in already.
func (n *Node) Member() Member {
	if n.member != nil {
		return *n.member
	}
	m := Member{Servers: n.formerServers}
	switch n.Mode() {
	case External:
		m.URL = n.Manifest.External.URL
	case Adopting:
		m.URL, m.Settings.K3s = n.Manifest.Adopted().URL, n.Manifest.Adopted().Shared
	}
	return m
}

// Save records the membership, and then acts on it.
func (n *Node) Save(m Member) error {
	if err := n.Store.Save(m); err != nil {
		return err
	}
	return n.Load()
}

func (n *Node) Amend(change func(*Member)) error {
	m := *n.member
	change(&m)
	return n.Save(m)
}

// RememberServers saves where the servers are, if that is news.
func (n *Node) RememberServers(at []netip.Addr) error {
	if len(at) == 0 || slices.Equal(at, n.member.Servers) {
		return nil
	}
	return n.Amend(func(m *Member) { m.Servers = at })
}

// RememberSlots is RememberServers for a server, which also saves their names and keys.
func (n *Node) RememberSlots(slots election.Slots) error {
	var known election.Slots
	for _, slot := range slots.Filled() {
		known = append(known, election.Slot{Name: slot.Name, Key: slot.Key})
	}
	if slices.Equal(known, n.member.Slots) {
		return n.RememberServers(slots.Addresses())
	}
	return n.Amend(func(m *Member) { m.Slots, m.Servers = known, slots.Addresses() })
}

// SetAside ends the membership, and keeps its record in dir.
func (n *Node) SetAside(dir string) error {
	if err := n.Store.SetAside(dir); err != nil {
		return err
	}
	n.formerServers = n.member.Servers
	return n.Load()
}

func (n *Node) Image() *trust.Credential { return n.image }

// Credential is the best that the machine can show.
func (n *Node) Credential() *trust.Credential { return cmp.Or(n.cred, n.image) }

// IsServer is true only of a member.
func (n *Node) IsServer() bool { return n.Credential().IsServer() }

func (n *Node) UsesEtcd() bool { return n.member != nil && n.member.Settings.Servers > 1 }

// NodeName is the Node's. It needs no step to have run.
func (n *Node) NodeName() string {
	switch {
	case n.cred != nil:
		return n.cred.Name
	case n.Manifest.InPlace != nil:
		return n.Manifest.InPlace.Name
	}
	return n.host.Read("/etc/hostname")
}

type Mode int

const (
	// Ours is for a machine that is, or is to be, a member.
	Ours Mode = iota
	// External is for an agent of a cluster that has no node of ours for a server.
	External
	// Adopting lasts from an install over a running k3s until the machine is a member.
	Adopting
)

// AdoptionMark exists while the mode is Adopting.
const AdoptionMark = paths.NodeDir + "/adopting"

// Mode depends on the data disk.
func (n *Node) Mode() Mode {
	switch {
	case n.member != nil:
		return Ours
	case n.Manifest.Adopted() != nil && n.host.Exists(AdoptionMark):
		return Adopting
	case n.Manifest.External != nil:
		return External
	}
	return Ours
}

func (n *Node) EndAdoption() error {
	if !n.host.Exists(AdoptionMark) {
		return nil
	}
	return livefs.Write(n.host.Root, plan.Remove(AdoptionMark, ""))
}
