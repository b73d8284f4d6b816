//go:build linux

package member

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Kind is what a machine that is no member is to do.
type Kind int

const (
	Wait Kind = iota
	Enrol
	Init
)

// Decision goes from one pass's discover step to its enrol step. The zero value waits.
type Decision struct {
	Kind   Kind
	Server protocol.Peer
}

// listenOn is how long a machine that any cluster would do for listens for a second one. It covers four queries.
const listenOn = 1500 * time.Millisecond

// Election is what this machine has heard of the others.
type Election struct {
	*Member
	heard   election.Election
	outages int
}

// Self is this machine, as an election sees it.
func (e *Election) Self() election.Machine {
	link, role, clusterID := e.Uplink.Link(), e.Machine.Role(), e.Machine.ClusterID()
	// The MAC tells apart two boards to which a vendor gave one serial number.
	id := e.Machine.Name() + "@" + link.MAC.String()
	if e.State.Mode() == state.Adopting {
		// It is in a cluster that has no ID yet, and vetoes a new one as any member does.
		return election.Machine{ID: id, Role: role, ClusterID: "unadopted"}
	}
	ctx := context.Background()
	// Nobody is to leave a slot to a machine that cannot have its name.
	named := e.Machine.CheckName(ctx) == nil && !reason.Is(e.Loop.Outcome().Err, reason.NameTaken)
	return election.Machine{
		ID: id, Role: role, ClusterID: clusterID,
		MayInit: e.State.Image().Role.MayInit() && role.MayServe() && clusterID == "",
		Ready:   e.State.Ready() && e.Uplink.CheckAddress(ctx) == nil && named,
		Wired:   !link.Wireless, Static: link.Static,
	}
}

// Discover chooses the server to enrol with, or decides to start the cluster. A member has nothing to decide.
func (e *Election) Discover(ctx context.Context) (Decision, error) {
	if e.State.Enrolled() {
		return Decision{}, nil
	}
	self, peers := e.Self(), e.Uplink.Peers()
	if self.ClusterID != "" && self.Role != config.RoleAuto {
		server, err := peers.FindServer(ctx)
		if err != nil {
			return Decision{}, err
		}
		return Decision{Enrol, server}, nil
	}
	if e.outages != e.Uplink.Outages() {
		e.outages = e.Uplink.Outages()
		e.heard.Deaf()
	}
	e.Loop.Publish() // others must see this candidate before it can count on their silence
	r := e.listen(ctx, self, peers)
	if err := ctx.Err(); err != nil {
		return Decision{}, err // a round that was cut short proves no silence
	}
	if self.ClusterID == "" {
		if err := e.checkOneCluster(r); err != nil {
			return Decision{}, err
		}
	}
	open := e.State.Manifest.Join == config.JoinOpen
	switch {
	case r.server != nil && open && e.heard.Yields(self, r.server.Hello.FreeSlots, e.Host.Monotonic()):
		return Decision{}, reason.ServerStarting.Errorf("Other machines take the free server slots first.")
	case r.server != nil:
		return Decision{Enrol, *r.server}, nil
	case !self.MayInit:
		return Decision{}, peers.WhyNoServer(r.heard)
	case r.doubt:
		e.heard.Doubt()
	}
	return e.decide(self, peers.WhyNoServer(r.heard))
}

// round is what one round of listening has brought.
type round struct {
	heard []protocol.Peer
	// server is one that this machine may enrol with, if any.
	server *protocol.Peer
	// doubt is true if a machine answered mDNS and then fell silent.
	doubt bool
}

func (e *Election) listen(ctx context.Context, self election.Machine, peers uplink.Peers) (r round) {
	var doubt atomic.Bool
	peers.Silent = func() { doubt.Store(true) }
	ctx, endRound := context.WithCancel(ctx)
	defer endRound()
	for p := range peers.Peers(ctx) {
		e.heard.Hear(p.Hello.Machine, e.Host.Monotonic())
		r.heard = append(r.heard, p)
		if !peers.CanServe(p) {
			continue
		}
		r.server = &p
		// With slots free, the round is finished, to learn who else wants one.
		if p.Hello.FreeSlots == 0 || self.Role != config.RoleAuto && !self.MayInit {
			if self.ClusterID != "" {
				break
			}
			time.AfterFunc(listenOn, endRound)
		}
	}
	r.doubt = doubt.Load()
	return r
}

// checkOneCluster keeps a new machine from choosing between clusters, or from joining one that has been given up.
func (e *Election) checkOneCluster(r round) error {
	ids := e.heard.Clusters(protocol.Clusters(r.heard), e.Host.Monotonic())
	switch {
	case len(ids) > 1:
		for i, id := range ids {
			ids[i] = id[:12]
		}
		return reason.TwoClusters.Errorf("This machine hears %s, and joins neither.", strings.Join(ids, " and "))
	case r.server != nil && !slices.Contains(ids, r.server.Holder.ClusterID):
		return &reason.Blocked{Code: reason.ServerStarting}
	}
	return nil
}

func (e *Election) decide(self election.Machine, whyNoServer error) (Decision, error) {
	var why error = &reason.Blocked{Code: reason.Electing}
	switch d := e.heard.Decide(self, e.State.Manifest.Servers, e.Host.Monotonic()); d.Verdict {
	case election.Init:
		return Decision{Kind: Init}, nil
	case election.Vetoed:
		why = whyNoServer
		if reason.Is(why, reason.NoServer) {
			why = reason.NoServer.Errorf("A member of cluster %.12s has been heard, so this node starts no other.",
				d.Because.ClusterID)
		}
	case election.Defer:
		why = reason.Electing.Errorf("%s goes first.", d.Because.ID)
	case election.TooFew:
		why = reason.TooFewServers.Errorf("%d of the %d that are needed are ready.", d.Have, d.Need)
	}
	return Decision{}, why
}

// ListenAgain is for a machine whose data disk was away. The others have not counted it meanwhile.
func (e *Election) ListenAgain() { e.heard.Deaf() }
