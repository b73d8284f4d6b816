//go:build linux

package member

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// listenOn is how long a machine that any cluster would do for listens for a second one. It covers four queries.
const listenOn = 1500 * time.Millisecond

// round is one round of listening. It has copies of all that it needs, so a job can run it.
type round struct {
	self    election.Machine
	peers   uplink.Peers
	servers int
	length  time.Duration
	// whole keeps the round from ending early because the machine seems outranked.
	whole bool
	// tooSoon is true if it stops asking before the window ends. A dead address may draw it out beyond that,
	// but what it has heard is then old: a rival may have started a cluster since.
	tooSoon bool

	// The rest is what it has brought.
	heard []protocol.Peer
	// server is one that this machine may enrol with, if any.
	server *protocol.Peer
	// ahead are the IDs of those that outrank this machine. deferred is true if one may start a cluster no later.
	ahead    []string
	deferred bool
	// doubt is true if a machine answered mDNS and then fell silent.
	doubt bool
	// cut is true if it has ended early, so that it proves no silence.
	cut bool
}

func (r *round) run(ctx context.Context) error {
	search, endRound := context.WithCancel(ctx)
	defer endRound()
	asking, stopAsking := context.WithTimeout(search, r.length)
	defer stopAsking()
	var doubt, cut, enough atomic.Bool
	cutShort := func() {
		cut.Store(true)
		stopAsking()
	}
	r.peers.Few, r.peers.Asking, r.peers.Silent = r.servers, asking.Done(), func() { doubt.Store(true) }
	r.peers.Enough = enough.Load
	if r.self.MayInit && !r.whole {
		r.peers.Behind = cutShort // each further question would bring an answer from the whole crowd
	}
	for p := range r.peers.Peers(search) {
		r.hear(p)
		if r.outranked() && r.server == nil && !r.whole {
			enough.Store(true)
			cutShort()
		}
		if r.peers.CanServe(p) && r.noSlotAtStake() {
			if r.self.ClusterID != "" {
				break
			}
			time.AfterFunc(listenOn, endRound)
		}
	}
	r.doubt, r.cut = doubt.Load(), cut.Load()
	return ctx.Err()
}

func (r *round) hear(p protocol.Peer) {
	r.heard = append(r.heard, p)
	if r.peers.CanServe(p) {
		r.server = &p
	}
	if m := p.Hello.Machine; m.Outranks(r.self) && !slices.Contains(r.ahead, m.ID) {
		r.ahead, r.deferred = append(r.ahead, m.ID), r.deferred || m.MayInit && (m.Ready || !r.self.Ready)
	}
}

// noSlotAtStake reports whether there is a server to enrol with, and no need to learn who else wants a slot.
func (r *round) noSlotAtStake() bool {
	return r.server != nil && (r.server.Hello.FreeSlots == 0 || r.self.Role != config.RoleAuto && !r.self.MayInit)
}

// outranked reports whether others would take the first place and every slot.
func (r *round) outranked() bool {
	return len(r.ahead) >= max(r.servers, 1) && (r.deferred || !r.self.MayInit || r.server != nil)
}

// unfit reports whether a whole round must follow: only hints have cut this one, or the machine is to enrol and may
// have missed a second cluster.
func (r *round) unfit() bool { return r.cut && (!r.outranked() || r.server != nil) }

// leader is the machine whose next move an outranked one waits for.
func (r *round) leader() protocol.Peer {
	if r.server != nil {
		return *r.server
	}
	leading := slices.DeleteFunc(slices.Clone(r.heard), func(p protocol.Peer) bool {
		return !p.Holder.IsServer() && !p.Hello.Outranks(r.self)
	})
	return slices.MinFunc(leading, func(a, b protocol.Peer) int {
		return election.Compare(a.Hello.Machine, b.Hello.Machine)
	})
}
