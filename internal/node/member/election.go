//go:build linux

package member

import (
	"context"
	"slices"
	"strings"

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

// Election is what this machine has heard of the others.
type Election struct {
	*Member
	heard   election.Election
	outages uplink.Outages
	early   early
	// following is nil unless the machine is outranked.
	following *following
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
		MayInit:  e.State.Image().Role.MayInit() && role.MayServe() && clusterID == "",
		Ready:    e.State.Ready() && e.Uplink.CheckAddress(ctx) == nil && named,
		Settling: clusterID == "" && !e.State.Ready() && e.starting(),
		Wired:    !link.Wireless, Static: link.Static,
	}
}

func (e *Election) hint() string { return protocol.Hint(e.Self(), e.State.Credential().Kind) }

// Discover chooses the server to enrol with, or decides to start the cluster. A member has nothing to decide.
func (e *Election) Discover(ctx context.Context) (Decision, error) {
	if e.State.Enrolled() {
		e.deaf()
		return Decision{}, nil
	}
	self := e.Self()
	if self.ClusterID != "" && self.Role != config.RoleAuto {
		server, err := e.Uplink.Peers().FindServer(ctx)
		if err != nil {
			return Decision{}, err
		}
		return Decision{Enrol, server}, nil
	}
	if e.noteOutage(); e.stillFollowing(ctx, self) {
		return Decision{}, e.following.why
	}
	// Others must see this candidate before it can count on their silence.
	e.Loop.Publish()
	_ = e.Uplink.Announce(ctx) // it never fails
	r, err := e.finishRound(ctx, self)
	if err != nil {
		return Decision{}, err
	}
	if self.ClusterID == "" {
		if err := e.checkOneCluster(r); err != nil {
			return Decision{}, err
		}
	}
	d, why := e.conclude(self, r)
	if why != nil && r.outranked() {
		e.follow(self, r, why)
	}
	return d, why
}

func (e *Election) conclude(self election.Machine, r *round) (Decision, error) {
	open := e.State.Manifest.Join == config.JoinOpen
	switch {
	case r.server != nil && open && e.heard.Yields(self, r.server.Hello.FreeSlots, e.Host.Monotonic()):
		return Decision{}, reason.ServerStarting.Errorf("Other machines take the free server slots first.")
	case r.server != nil:
		return Decision{Enrol, *r.server}, nil
	case !self.MayInit:
		return Decision{}, r.peers.WhyNoServer(r.heard)
	case r.doubt || r.tooSoon:
		e.heard.Doubt()
	}
	return e.decide(self, r.peers.WhyNoServer(r.heard))
}

// checkOneCluster keeps a new machine from choosing between clusters, or from joining one that has been given up.
func (e *Election) checkOneCluster(r *round) error {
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
	case election.Listen:
		e.Loop.Wake()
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
