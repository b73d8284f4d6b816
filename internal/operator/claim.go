package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// WaitsForClaim reports whether a machine has no data disk, and will not choose one by itself.
// A member whose own disk is missing does not: that disk is the node, and may come back.
func WaitsForClaim(s protocol.Status) bool {
	return blockedBy(s, reason.DataDiskChoice, reason.DataDiskForeign)
}

// OnlyClaimsMissing returns the machines that wait for a claim, if with them and those
// that only wait for a cluster, want machines would have joined.
func (r Report) OnlyClaimsMissing(want int) (waiting []protocol.Status) {
	coming := r.Joined
	for _, m := range r.Machines {
		switch {
		case WaitsForClaim(m.Status):
			waiting = append(waiting, m.Status)
		case blockedBy(m.Status, reason.NoServer, reason.TooFewServers, reason.Electing):
			coming++
		}
	}
	if coming+len(waiting) < want {
		return nil
	}
	return waiting
}

// Candidate is a machine that waits for a claim, with its one disk to claim, or else with why it has no such disk.
type Candidate struct {
	Machine protocol.Peer
	Disk    protocol.Disk
	Err     error
}

// Candidates asks every machine that waits for a claim for its disks.
func (o *Operator) Candidates(ctx context.Context) ([]*Candidate, error) {
	peers, err := o.machines(ctx, wholeRound)
	if err != nil {
		return nil, err
	}
	all := each(peers, func(p protocol.Peer) *Candidate {
		if !WaitsForClaim(o.statusOf(ctx, p)) {
			return nil
		}
		disks, err := protocol.ListDisks.Call(ctx, o.Credential, p, protocol.None{})
		disk, unfit := onlyCandidate(disks)
		return &Candidate{p, disk, cmp.Or(err, unfit)}
	})
	return slices.DeleteFunc(all, func(c *Candidate) bool { return c == nil }), ctx.Err()
}

// claimTimeout covers the formatting of a large, slow disk.
const claimTimeout = 15 * time.Minute

// Claim erases a machine's disk, and makes it the data disk. It gives the machine's status a moment to show that.
func (o *Operator) Claim(ctx context.Context, machine protocol.Peer, disk protocol.Disk) error {
	_, err := protocol.ClaimDisk.CallWithin(ctx, claimTimeout, o.Credential, machine,
		protocol.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint})
	if err != nil {
		return fmt.Errorf("claim %s: %w", disk.Name, err)
	}
	_ = until(ctx, 20*time.Second, func(ctx context.Context) error {
		if s := o.statusOf(ctx, machine); WaitsForClaim(s) {
			return notJoined(s)
		}
		return nil
	})
	return nil
}

// ClaimAll claims the disks of all candidates at once, and returns the outcome of each. One without a disk is left out.
func (o *Operator) ClaimAll(ctx context.Context, candidates []*Candidate) []error {
	return each(candidates, func(c *Candidate) error {
		if c.Err != nil {
			return c.Err
		}
		return o.Claim(ctx, c.Machine, c.Disk)
	})
}

// onlyCandidate never picks among several, nor on a machine that has a node of this cluster on a disk.
func onlyCandidate(disks []protocol.Disk) (protocol.Disk, error) {
	var candidates []protocol.Disk
	var names []string
	for _, d := range disks {
		if strings.Contains(d.Contents, protocol.OwnDataDisk) {
			return protocol.Disk{}, fmt.Errorf("%s is %s", d.Name, protocol.OwnDataDisk)
		}
		if d.Refusal == "" && d.Caution == "" {
			candidates, names = append(candidates, d), append(names, d.Name)
		}
	}
	switch len(candidates) {
	case 0:
		return protocol.Disk{}, errors.New("it has no disk to take without its being named")
	case 1:
		return candidates[0], nil
	}
	return protocol.Disk{}, fmt.Errorf("it has several disks: %s", strings.Join(names, ", "))
}
