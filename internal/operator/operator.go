// Package operator is the operator's side of the protocol: it finds the
// machines of a project on the LAN and the tailnet, and calls them directly.
package operator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Operator acts with the cluster key's own operator credential, or with one that its holder has added.
type Operator struct {
	// Network, Interfaces and Tailnet are all the ways out of this process. New sets the real ones.
	Network protocol.Network
	// Interfaces lists those on which to ask by mDNS.
	Interfaces func() ([]net.Interface, error)
	// Tailnet lists the machines there that could be nodes. It is nil unless the config has a tailnet.
	Tailnet func(context.Context) ([]netip.Addr, error)
	// HintFile, if set, keeps the machines' addresses from one command to the next.
	HintFile   string
	Credential *trust.Credential
	Project    *project.Project
	Lock       *lock.Lock
	// SeenAlone, if set, is called for a cluster that the lock should name: no other answers, and
	// the lock names none, or one that the holder of the key has given up for this.
	SeenAlone func(clusterID string)
	known     []string
	// last is from the last search. A watch so keeps its members when the servers go.
	last atomic.Pointer[memory]
}

// Open reads a project, without its secrets. peers are tried beside the config's, where multicast does not reach.
func Open(configPath string, peers []string) (*Operator, error) {
	p, cred, err := project.OpenToOperate(configPath)
	if err != nil {
		return nil, err
	}
	if p.Lock.Operators[cred.Name] == lock.Revoked {
		return nil, hint.With(fmt.Errorf("the operator %s has been revoked", cred.Name),
			"ask the holder of the cluster key")
	}
	return New(p, cred, peers), nil
}

// New is Open for a project that has been read.
func New(p *project.Project, cred *trust.Credential, peers []string) *Operator {
	o := &Operator{Network: protocol.Sockets{}, Interfaces: net.Interfaces, Credential: cred,
		HintFile: hintFile(cred), Project: p, Lock: p.Lock, known: slices.Concat(p.Config.Peers, peers)}
	if p.Config.Tailscale != nil {
		o.Tailnet = tailnetPeers
	}
	return o
}

// as returns the same operator with another credential.
func (o *Operator) as(cred *trust.Credential) *Operator {
	return &Operator{Network: o.Network, Interfaces: o.Interfaces, Tailnet: o.Tailnet, Credential: cred,
		HintFile: o.HintFile, Project: o.Project, Lock: o.Lock, known: o.known}
}

// each calls f for every item at once, and returns the results in order.
func each[T, R any](items []T, f func(T) R) []R {
	results := make([]R, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { results[i] = f(item) })
	}
	wg.Wait()
	return results
}

// ErrNobody means that no machine of this cluster key answered.
var ErrNobody = hint.With(errors.New("no machine of this cluster key answers"),
	"check that the machines are on and on this network; where a firewall or the network filters multicast, "+
		"pass --peer ADDRESS. Machines do not answer to a revoked operator or a replaced key")

// machines returns each machine once, by name.
func (o *Operator) machines(ctx context.Context, g goal) ([]protocol.Peer, error) {
	found, err := o.search(ctx, g)
	return o.withoutReplaced(found.peers), err
}

// withoutReplaced marks the servers that a restore has replaced as not serving.
// Such a one runs on until it hears of that, but no longer speaks for the cluster.
func (o *Operator) withoutReplaced(peers []protocol.Peer) []protocol.Peer {
	peers = slices.Clone(peers)
	for i, p := range peers {
		if slices.ContainsFunc(peers, func(other protocol.Peer) bool { return o.restoredWithout(p, other) }) {
			peers[i].Hello.Serving = false
		}
	}
	return peers
}

// restoredWithout reports whether other proves that an operator has restored p's cluster since.
func (o *Operator) restoredWithout(p, other protocol.Peer) bool {
	id := p.Holder.ClusterID
	if other.Holder.ClusterID != id || other.Hello.Restored.Number() <= p.Hello.Restored.Number() {
		return false
	}
	signer, err := other.Hello.Restored.Signer(o.Credential, id)
	return err == nil && !slices.Contains(o.Lock.RevokedOperators(), signer.Name)
}

// Reach finds a machine by its name or address, for a command that changes nothing.
// It takes the first that proves itself, unless another is known to have that name.
func (o *Operator) Reach(ctx context.Context, name string) (protocol.Peer, error) {
	p, _, err := o.find(ctx, name, firstCalled(name))
	return p, err
}

// Machine is Reach for a command that changes the machine. It listens for a second of that name as long as status does.
func (o *Operator) Machine(ctx context.Context, name string) (protocol.Peer, error) {
	p, _, err := o.find(ctx, name, allCalled(name))
	return p, err
}

// MachineToErase is Machine that takes no short cut.
func (o *Operator) MachineToErase(ctx context.Context, name string) (protocol.Peer, error) {
	p, _, err := o.find(ctx, name, wholeRound)
	return p, err
}

// find returns the one machine of a name or an address, and all that the search has found.
func (o *Operator) find(ctx context.Context, name string, g goal) (protocol.Peer, []protocol.Peer, error) {
	if _, err := netip.ParseAddr(name); err == nil {
		g.also = []string{name}
	}
	found, err := o.search(ctx, g)
	if err != nil {
		return protocol.Peer{}, nil, err
	}
	p, err := found.only(name)
	return p, o.withoutReplaced(found.peers), err
}

func (f findings) only(name string) (protocol.Peer, error) {
	matches := f.called(name)
	var all []string
	for _, p := range f.peers {
		all = append(all, fmt.Sprintf("%s (%s)", p.Hello.Name, p.Addr.Addr()))
	}
	listed := func(m protocol.Member) bool { return m.Name == name || m.Address == name }
	next := "give the name or the address of one of: " + strings.Join(all, ", ")
	switch {
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) > 1:
		return protocol.Peer{}, hint.With(fmt.Errorf("%d machines answer to %s", len(matches), name), "%s", next)
	case slices.ContainsFunc(f.silent(), listed):
		return protocol.Peer{}, hint.With(fmt.Errorf("%s is a member of the cluster, but does not answer", name),
			"check its power and its cable")
	}
	return protocol.Peer{}, hint.With(fmt.Errorf("no machine answers to %s", name), "%s", next)
}

// Server finds one that is up, of the cluster that the lock pins. With no pin and two clusters it does not choose.
func (o *Operator) Server(ctx context.Context) (protocol.Peer, error) {
	peers, err := o.machines(ctx, aServer)
	if err != nil {
		return protocol.Peer{}, err
	}
	return o.serverAmong(peers)
}

func (o *Operator) serverAmong(all []protocol.Peer) (protocol.Peer, error) {
	peers := slices.DeleteFunc(slices.Clone(all), func(p protocol.Peer) bool { return !p.Serves(o.Lock.ClusterID) })
	switch other := slices.IndexFunc(all, func(p protocol.Peer) bool { return p.Serves("") }); {
	case len(peers) == 0 && other >= 0:
		h := all[other].Holder
		err := fmt.Errorf("no server of cluster %.12s is up; %s serves another, %.12s", o.Lock.ClusterID, h.Name,
			h.ClusterID)
		return protocol.Peer{}, hint.With(err,
			"power your servers on; or, to work with the other, run `prole-image pin` with that name")
	case len(peers) == 0 && o.Lock.ClusterID != "":
		return protocol.Peer{}, hint.With(fmt.Errorf("no server of cluster %.12s is up", o.Lock.ClusterID),
			"power its servers on, and see why with `prole-image status`")
	case len(peers) == 0:
		return protocol.Peer{}, hint.With(errors.New("no server is up"), "see why with `prole-image status`")
	case len(protocol.Clusters(peers)) > 1, o.Lock.ClusterID == "" && len(protocol.Clusters(all)) > 1:
		return protocol.Peer{}, hint.With(errors.New("two clusters answer to this key"),
			"choose yours with `prole-image pin NODE`; `prole-image status` lists the machines")
	}
	// A server of a cluster that has been given up runs on until it hears of that.
	id := protocol.Clusters(peers)[0]
	return peers[slices.IndexFunc(peers, func(p protocol.Peer) bool { return p.Holder.ClusterID == id })], nil
}
