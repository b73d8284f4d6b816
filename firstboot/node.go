//go:build linux

package firstboot

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// node is what the steps know.
type node struct {
	// These never change, so any goroutine may read them.
	host.Host
	manifest *manifest.Manifest
	store    state.Store
	k3s      k3s.Install

	// These are how the other goroutines and the steps reach each other. transfer is held by a backup or a restore.
	view          atomic.Pointer[view]
	orders        chan order
	transfer      sync.Mutex
	addons        atomic.Pointer[addonsView]
	packagesErr   atomic.Pointer[error]
	rebootOrdered atomic.Bool

	// All the rest is for the steps, and for the orders that run between them.
	image    *trust.Credential
	progress progress
	reporter *report.Reporter
	// done holds the chores that are needed once in a boot, and have been done.
	done map[string]bool

	// known is as the card has it. trial is nil unless a change is on trial, or its outcome is not yet recorded.
	known  manifest.Known
	trial  *trial.Journal
	ending ending

	// Set by identity.
	name string
	// own is this machine's entry under nodes, if it has one.
	own   config.Node
	disks host.Storage
	card  storage.BootRecord

	// Set by network and announce. link carries the cluster: it is lan, or the
	// tailnet over it. Both are zero while there is no network.
	lan, link network.Link
	started   time.Time

	// Set by storage and guard. member and cred are nil until the machine has enrolled.
	dataDisk string
	// unmoved says why a directory of data is still on the boot disk.
	unmoved error
	guarded bool
	halted  bool
	keyID   string
	member  *state.Member
	cred    *trust.Credential

	// cardErrs are the writes to the boot disk that have failed, by what they were for.
	cardErrs map[string]error

	// Set by clock.
	clock clockState

	// Set by tailscale.
	tailnet tailnetState

	// Set by discover, for enrol. A nil chosen means: found the cluster.
	election election.Election
	chosen   *protocol.Peer
	// formerServers are those of a cluster that the machine has left in this boot.
	formerServers []netip.Addr
	contact       contact

	// Set from configure on.
	second     netip.Addr
	digest     string
	k3sVersion string
	health     health
	// fetching gives the outcome of the download that catchUp has begun. It is nil while there is none.
	fetching chan error
}

func newNode(h host.Host) (*node, error) {
	n := &node{Host: h, store: state.At(h.Root), k3s: k3s.Install{Root: h.Root, Run: h.Run, HTTP: h.HTTP}, done: map[string]bool{}, started: h.Now(),
		orders: make(chan order)}
	data, err := os.ReadFile(n.path(paths.Manifest))
	if err != nil {
		return nil, hint.With(err, "this program runs as root, on a machine that was booted from an image of prole-image")
	}
	if n.manifest, err = manifest.Parse(data); err != nil {
		return nil, hint.With(err, "flash the card again")
	}
	if data, err = os.ReadFile(n.path(paths.Credential)); err == nil {
		n.image, err = trust.ParseCredential(data)
	}
	if err != nil {
		return nil, hint.With(fmt.Errorf("read the image credential: %w", err), "flash the card again")
	}
	if adopted := n.manifest.Adopted(); adopted != nil {
		n.k3s.DataDir = adopted.DataDir
	}
	_ = json.Unmarshal([]byte(n.read(paths.Known)), &n.known) // what a card does not know, the servers tell it
	n.reporter = &report.Reporter{Root: h.Root, BootDir: n.manifest.Boot.Dir, Log: h.Log, Notify: h.Notify}
	n.publish()
	return n, nil
}

func (n *node) close() {
	_ = n.Network.Announce(discovery.Advert{}, nil)
	n.reporter.Close()
	n.health.disconnect()
}

func (n *node) path(name string) string { return filepath.Join(n.Root, name) }

// read returns a small file's text without padding, or "" if there is none.
func (n *node) read(name string) string {
	data, _ := os.ReadFile(n.path(name))
	return strings.Trim(string(data), " \t\r\n\x00")
}

func (n *node) bootID() string { return n.read("/proc/sys/kernel/random/boot_id") }

// once runs a chore until it has succeeded one time.
func (n *node) once(chore string, f func() error) error {
	if n.done[chore] {
		return nil
	}
	err := f()
	n.done[chore] = err == nil
	return err
}

// try runs a chore one time, and lets the boot go on if it fails.
func (n *node) try(chore string, f func() error) {
	_ = n.once(chore, func() error {
		if err := f(); err != nil {
			n.Log.Warn("cannot "+chore, "error", err)
		}
		return nil
	})
}

// credential is the best that the machine can show.
func (n *node) credential() *trust.Credential { return cmp.Or(n.cred, n.image) }

// clusterID is the cluster that this machine is bound to, or "".
func (n *node) clusterID() string {
	return cmp.Or(n.credential().ClusterID, n.card.ClusterID, n.manifest.ClusterID)
}

func (n *node) isServer() bool { return n.credential().IsServer() }

var errOnlyAgent = errors.New("this machine can only be an agent; choose another, or flash its card with an auto image")

func (n *node) onlyAgent() bool { return !n.image.Role.MayServe() || n.own.Role == config.RoleAgent }

// usesEtcd reports whether this is one server of several.
func (n *node) usesEtcd() bool { return n.member != nil && n.member.Settings.Servers > 1 }

// role is a member's role, or else what the machine will ask for.
func (n *node) role() config.Role {
	switch {
	case n.cred != nil:
		return n.cred.Role
	case n.adopting():
		return n.manifest.Adopted().Role
	case !n.image.Role.MayServe():
		return config.RoleAgent
	case n.own.Role != "":
		return n.own.Role
	case n.image.Role != config.RoleAuto:
		return n.image.Role
	}
	// Where the config names all the servers, every other machine is an agent.
	named := 0
	for _, other := range n.manifest.Nodes {
		if other.Role == config.RoleServer || other.Role == config.RoleInit {
			named++
		}
	}
	if named >= n.manifest.Servers {
		return config.RoleAgent
	}
	return config.RoleAuto
}

// save records the membership, and then acts on it.
func (n *node) save(m state.Member) error {
	if err := n.store.Save(m); err != nil {
		return err
	}
	return n.load()
}

// membership is zero for a machine that has none.
func (n *node) membership() state.Member {
	if n.member == nil {
		return state.Member{}
	}
	return *n.member
}

// nodeName is the Node's. It needs no step to have run.
func (n *node) nodeName() string {
	switch {
	case n.cred != nil:
		return n.cred.Name
	case n.manifest.InPlace != nil:
		return n.manifest.InPlace.Name
	}
	return n.read("/etc/hostname")
}

// amend saves a change to the membership.
func (n *node) amend(change func(*state.Member)) error {
	m := *n.member
	change(&m)
	return n.save(m)
}

func (n *node) load() error {
	member, cred, err := n.store.Load(n.image)
	if err != nil {
		return err
	}
	n.member, n.cred = member, cred
	return nil
}
