// Package operator is the operator's side of the protocol: it finds the
// machines of a project on the LAN, and calls them directly.
package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/lock"
	"github.com/prole-image/prole-image/internal/netconf"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
)

// Operator acts with the cluster key's own operator credential.
type Operator struct {
	Credential *trust.Credential
	Lock       *lock.Lock
	known      []string
}

// Open reads a project. peers are tried beside the config's, where multicast does not reach.
func Open(configPath string, peers []string) (*Operator, error) {
	p, err := project.Open(configPath)
	if err != nil {
		return nil, err
	}
	cred, err := p.Key.OperatorCredential()
	return &Operator{cred, p.Lock, slices.Concat(p.Config.Peers, peers)}, err
}

// ErrNobody means that no machine of this cluster key answered.
var ErrNobody = hint.With(errors.New("no machine of this cluster key answers"),
	"check that the machines are on and on this network; where multicast is filtered, pass --peer ADDRESS")

// machines returns each machine once, by name.
func (o *Operator) machines(ctx context.Context) ([]discovery.Peer, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	const usable = net.FlagUp | net.FlagMulticast
	interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool {
		return i.Flags&(usable|net.FlagLoopback) != usable || netconf.IsClusterInterface(i.Name)
	})
	found := map[string]discovery.Peer{}
	for p := range (discovery.Search{Credential: o.Credential, Interfaces: interfaces, Known: o.known}).Peers(ctx) {
		// Keyed by the certificate too, so that no machine can hide another by repeating its words.
		id := p.Holder.KeyID + " " + p.Hello.ID
		if old, ok := found[id]; !ok || !old.Addr.Addr().Is4() {
			found[id] = p
		}
	}
	if len(found) == 0 {
		return nil, cmp.Or(ctx.Err(), ErrNobody)
	}
	return slices.SortedFunc(maps.Values(found), func(a, b discovery.Peer) int {
		return cmp.Or(cmp.Compare(a.Hello.Name, b.Hello.Name), a.Addr.Compare(b.Addr))
	}), nil
}

// Status asks every machine, joined or not, how it is.
func (o *Operator) Status(ctx context.Context) ([]discovery.Status, error) {
	peers, err := o.machines(ctx)
	all := make([]discovery.Status, len(peers))
	var wg sync.WaitGroup
	for i, p := range peers {
		wg.Go(func() { all[i] = o.statusOf(ctx, p) })
	}
	wg.Wait()
	return all, err
}

func (o *Operator) statusOf(ctx context.Context, p discovery.Peer) discovery.Status {
	s, err := discovery.GetStatus.Call(ctx, o.Credential, p, discovery.None{})
	if err != nil {
		// A machine that has enrolled since it was greeted has a new certificate.
		if again, greetErr := discovery.Greet(ctx, o.Credential, p.Addr); greetErr == nil {
			p = again
			s, err = discovery.GetStatus.Call(ctx, o.Credential, p, discovery.None{})
		}
	}
	if err != nil {
		s = discovery.Status{State: discovery.StateBlocked, Role: p.Hello.Role, Address: p.Addr.Addr().String(),
			Reason: new(discovery.NewProblem(reason.NoAnswer.Errorf("%v", err)))}
	}
	s.Name = p.Hello.Name
	return s
}

// Machine finds the one machine with this name or address.
func (o *Operator) Machine(ctx context.Context, name string) (discovery.Peer, error) {
	peers, err := o.machines(ctx)
	if err != nil {
		return discovery.Peer{}, err
	}
	var matches []discovery.Peer
	var all []string
	for _, p := range peers {
		all = append(all, fmt.Sprintf("%s (%s)", p.Hello.Name, p.Addr.Addr()))
		if p.Hello.Name == name || p.Addr.Addr().String() == name {
			matches = append(matches, p)
		}
	}
	if len(matches) != 1 {
		return discovery.Peer{}, hint.With(fmt.Errorf("%d machines answer to %s", len(matches), name),
			"give the name or the address of one of: %s", strings.Join(all, ", "))
	}
	return matches[0], nil
}

// Server finds a server that is up, of the cluster that the lock pins. With no pin and two clusters it does not choose.
func (o *Operator) Server(ctx context.Context) (discovery.Peer, error) {
	peers, err := o.machines(ctx)
	if err != nil {
		return discovery.Peer{}, err
	}
	peers = slices.DeleteFunc(peers, func(p discovery.Peer) bool { return !p.Serves(o.Lock.ClusterID) })
	switch {
	case len(peers) == 0 && o.Lock.ClusterID != "":
		return discovery.Peer{}, hint.With(fmt.Errorf("no server of cluster %.12s is up", o.Lock.ClusterID),
			"see why with `prole-image status`; if that cluster is gone, delete cluster-id from %s", lock.FileName)
	case len(peers) == 0:
		return discovery.Peer{}, hint.With(errors.New("no server is up"), "see why with `prole-image status`")
	case slices.ContainsFunc(peers, func(p discovery.Peer) bool { return p.Holder.ClusterID != peers[0].Holder.ClusterID }):
		return discovery.Peer{}, hint.With(errors.New("two clusters answer to this key"),
			"power one of them off, or set cluster-id in %s to yours, which `prole-image status --json` shows", lock.FileName)
	}
	return peers[0], nil
}
