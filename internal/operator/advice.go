package operator

import (
	"slices"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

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

const startAgain = " If no server's disk is left and there is no backup, " +
	"`prole-image found NODE` starts an empty cluster."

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
}

// nextStep is this release's. Only for a code that it does not know is it the node's.
func nextStep(p protocol.Problem) string {
	if i := slices.IndexFunc(reason.Table, func(r reason.Reason) bool { return r.Code == p.Code }); i >= 0 {
		return reason.Table[i].Next
	}
	return p.Next
}
