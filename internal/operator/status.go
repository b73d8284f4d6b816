package operator

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Report is how the cluster looks from here. It is the output of status --json. All its text is printable.
type Report struct {
	// Machines are those that answer, joined or not.
	Machines []Entry           `json:"machines"`
	Silent   []protocol.Member `json:"silent,omitempty"`
	// NoRoster is true if there is a cluster but none of its servers listed the members, so that Silent may lack some.
	NoRoster bool `json:"noRoster,omitempty"`
	// Joined counts the proven members that are up, of the pinned cluster or else of the largest.
	Joined int `json:"joined"`
	// Addons are that cluster's.
	Addons []protocol.Addon `json:"addons,omitempty"`
}

// Entry is a machine's own status, and what Kubernetes says of its Node.
type Entry struct {
	protocol.Status
	Node *protocol.Member `json:"node,omitempty"`
}

// Report asks every machine, joined or not, how it is. With ErrNobody it still lists the members seen before.
func (o *Operator) Report(ctx context.Context) (Report, error) {
	r, _, err := o.survey(ctx)
	return r, err
}

// survey also returns the peer of each of the report's machines.
func (o *Operator) survey(ctx context.Context) (Report, []protocol.Peer, error) {
	found, err := o.search(ctx, everyMachine)
	statuses := each(found.peers, func(p protocol.Peer) protocol.Status { return o.statusOf(ctx, p) })
	if ctx.Err() != nil {
		return Report{}, nil, ctx.Err()
	}
	r := found.report(statuses, o.Lock.ClusterID)
	advise(r.Machines, found.peers, o.Lock.ClusterID, o.Project.Config.Servers)
	return r, found.peers, err
}

// report combines f with the status of each of its peers.
func (f findings) report(statuses []protocol.Status, pinned string) Report {
	r := Report{Machines: make([]Entry, len(f.peers)), Silent: f.silent()}
	joined, addons := map[string]int{}, map[string][]protocol.Addon{}
	largest := pinned
	for i, p := range f.peers {
		s, id := statuses[i], p.Holder.ClusterID
		r.Machines[i].Status = s
		if p.Holder.Kind != trust.KindNode || pinned != "" && id != pinned {
			continue
		}
		if s.State == protocol.StateJoined {
			joined[id]++
			if joined[id] > r.Joined {
				r.Joined, largest = joined[id], id
			}
		}
		// Every server repeats the cluster's record, and the one that writes it has it first.
		works := slices.ContainsFunc(s.Addons, func(a protocol.Addon) bool { return a.Server == p.Holder.Name })
		if p.Holder.Role == config.RoleServer && (addons[id] == nil || works) {
			addons[id], largest = s.Addons, cmp.Or(largest, id)
		}
		roster := f.rosters[id]
		j := slices.IndexFunc(roster.members, func(m protocol.Member) bool { return isMember(p, id, m) })
		if !roster.fresh {
			r.NoRoster = true
		} else if j >= 0 {
			r.Machines[i].Node = &roster.members[j]
		}
	}
	r.Addons = addons[largest]
	return r
}

// Names are those of the machines that have answered when ctx ends, and of the members that have not.
func (o *Operator) Names(ctx context.Context) (names []string) {
	found, _ := o.search(ctx, everyName) // the end of ctx is expected
	for _, p := range found.peers {
		names = append(names, p.Hello.Name)
	}
	for _, m := range found.silent() {
		names = append(names, m.Name)
	}
	return names
}

// statusTimeout keeps a machine that loses power after its greeting from holding up the others.
const statusTimeout = 10 * time.Second

func (o *Operator) statusOf(ctx context.Context, p protocol.Peer) protocol.Status {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	s, err := protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
	if err != nil {
		// A machine that has enrolled since it was greeted has a new certificate.
		if again, greetErr := protocol.Greet(ctx, o.Network, o.Credential, p.Addr); greetErr == nil {
			p = again
			s, err = protocol.GetStatus.Call(ctx, o.Credential, p, protocol.None{})
		}
	}
	if err != nil {
		s = protocol.Status{State: protocol.StateBlocked, Role: p.Hello.Role, Address: p.Addr.Addr().String(),
			Reason: new(protocol.NewProblem(reason.NoAnswer.Errorf("%v", err)))}
	}
	s.Name = p.Hello.Name
	protocol.Scrub(&s)
	return s
}

func blockedBy(s protocol.Status, codes ...reason.Code) bool {
	return s.Reason != nil && slices.Contains(codes, s.Reason.Code)
}

// mayHoldDatastore is false only for a machine that is known to have none.
func mayHoldDatastore(p protocol.Peer, s protocol.Status) bool {
	if p.Holder.Kind == trust.KindNode {
		return p.Holder.IsServer() && !blockedBy(s, reason.DatastoreLost)
	}
	// Until it has read its data disk, a server shows only its image's credential, which does not tell its role.
	noDiskYet := blockedBy(s, reason.DataOnSD, reason.DataOnRemovable, reason.DataDiskChoice)
	unread := p.Hello.ClusterID != "" && p.Hello.Role.MayServe() && !p.Hello.Ready && !noDiskYet
	return unread || blockedBy(s, reason.DataInTheWay)
}

const startAgain = " If no server's disk is left, `prole-image restore` brings a backup back; " +
	"without one, `prole-image found NODE` starts an empty cluster."

// advise adds to each machine's own status what only the view of them all, and the lock, can tell.
// The machines are those of peers, in order. servers is how many the config asks for.
func advise(machines []Entry, peers []protocol.Peer, pinned string, servers int) {
	intact, lost := false, 0
	for i, m := range machines {
		intact = intact || mayHoldDatastore(peers[i], m.Status)
		if blockedBy(m.Status, reason.DatastoreLost) {
			lost++
		}
	}
	for i, p := range peers {
		s := &machines[i].Status
		// The first release had steps that gave a cluster up, or named the wrong machine.
		for j, w := range s.Warnings {
			s.Warnings[j].Next = nextStep(w)
		}
		if s.Reason != nil {
			s.Reason.Next = nextStep(*s.Reason)
		}
		blank := p.Holder.Kind == trust.KindImage && p.Hello.Role.MayServe() && blockedBy(*s, reason.NoServer)
		if !intact && (blank || lost >= servers && blockedBy(*s, reason.DatastoreLost)) {
			s.Reason.Next += startAgain
		}
		if id := p.Holder.ClusterID; id != "" && pinned != "" && id != pinned && !p.Holder.Succeeds(pinned) {
			other := reason.NotPinned.Errorf("It is of %.12s, and the lock has %.12s.", id, pinned)
			s.Warnings = append(s.Warnings, protocol.NewProblem(other))
		}
	}
	adviseRecovery(machines, peers, servers)
}

// nextStep is this release's. Only for a code that it does not know is it the node's.
func nextStep(p protocol.Problem) string {
	if i := slices.IndexFunc(reason.Table, func(r reason.Reason) bool { return r.Code == p.Code }); i >= 0 {
		return reason.Table[i].Next
	}
	return p.Next
}
