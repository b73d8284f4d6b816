//go:build linux

package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// How often a member talks to the others.
const (
	// surveyEvery is how often a healthy server looks for a second cluster.
	surveyEvery = 2 * time.Minute
	// searchEvery is how often a member that fails asks whether it still is one.
	searchEvery  = 15 * time.Second
	checkInEvery = 5 * time.Minute
)

// Contact is what a member has last heard from the others.
type Contact struct {
	*Member
	surveyed, checkedIn time.Time
	// confirmed is when a server last agreed that this one may join etcd.
	confirmed time.Time
	split     error
	// dismissed says why the membership is over. Only what a proven server says sets it.
	dismissed  string
	revision   protocol.RevisionRef
	k3sVersion string
}

func (c *Contact) Revision() protocol.RevisionRef { return c.revision }

// Wanted are the cluster's versions, as of the last check-in.
func (c *Contact) Wanted() protocol.Versions {
	return protocol.Versions{K3s: c.k3sVersion, Revision: c.revision.Number}
}

func (c *Contact) Warning() error { return c.split }

// peers takes note of any server whose cluster replaces this member's.
func (c *Contact) peers() uplink.Peers {
	peers := c.Uplink.Peers()
	peers.Heard = func(p protocol.Peer) {
		if p.Holder.IsServer() && p.Holder.Succeeds(peers.Credential.ClusterID) {
			c.dismissed = fmt.Sprintf("the operator has started %.12s in its place", p.Holder.ClusterID)
		}
		if c.restoredWithout(p) {
			c.dismissed = "the operator has restored or recovered the cluster on " + p.Holder.Name
			c.Uplink.HearRestore(p.Hello.Restored.Number())
		}
	}
	return peers
}

// restoredWithout reports whether p proves that an operator has restored this server's cluster without it.
func (c *Contact) restoredWithout(p protocol.Peer) bool {
	self := c.State.Credential()
	if !self.IsServer() || !p.Holder.IsServer() || p.Holder.ClusterID != self.ClusterID ||
		p.Hello.Restored.Number() <= c.State.Member().Restored.Number() {
		return false
	}
	signer, err := p.Hello.Restored.Signer(self, self.ClusterID)
	return err == nil && !slices.Contains(c.State.Trust().RevokedOperators, signer.Name)
}

// KeepInTouch ends a membership that the operator has ended. It waits for nobody before k3s has been started.
func (c *Contact) KeepInTouch(ctx context.Context) error {
	if !c.State.Enrolled() {
		return nil
	}
	// A link that has only now come up is no reason to ask.
	linkWasDown := reason.Is(c.Loop.Outcome().Err, reason.NoNetwork) && !c.Unit.Launched()
	failing := c.Loop.FailingFor() > service.DiagnoseAfter && !linkWasDown
	serving := c.Loop.Joined() && c.State.IsServer()
	if failing && c.Host.Due(c.surveyed, searchEvery) || serving && c.Host.Due(c.surveyed, surveyEvery) {
		c.survey(ctx, failing)
		c.surveyed = c.Host.Monotonic()
	}
	if c.dismissed == "" && c.State.Member().Leaving.IsZero() {
		return nil
	}
	return c.Leave(ctx, c.dismissed)
}

// survey notes a server of another cluster. With those of its own it compares clocks, and checks in if asked to.
func (c *Contact) survey(ctx context.Context, checkIn bool) {
	var split error
	peers, self := c.peers(), c.State.Credential()
	for p := range peers.Servers(ctx) {
		switch other := p.Holder.ClusterID; {
		case !p.Holder.IsServer(), self.Succeeds(other):
		case other != self.ClusterID:
			split = reason.TwoClusters.Errorf("This is %.12s; the other is %.12s.", self.ClusterID, other)
		default:
			_ = c.Clock.Hear(p, p.Hello.Time) // the next survey tries again
			if (checkIn || self.IsServer() && p.Hello.Trust != c.State.TrustDigest()) && peers.CanServe(p) {
				_, err := c.checkInWith(ctx, p, false)
				checkIn = checkIn && err != nil
			} else if checkIn && self.IsServer() && !p.Hello.Serving {
				_ = c.Token.AskFor(ctx, p) // the next survey tries again
			}
		}
	}
	if self.IsServer() {
		c.split = split
	}
}

func (c *Contact) request() protocol.CheckInRequest {
	entry, roles := c.Machine.Entry(), map[string]string{}
	if !c.State.IsServer() {
		roles[k3s.RolePrefix+"worker"] = "true"
	}
	for key, value := range entry.Labels {
		if strings.HasPrefix(key, k3s.RolePrefix) {
			roles[key] = value
		}
	}
	return protocol.CheckInRequest{
		Roles: roles, Own: protocol.LabelsAndTaints{Labels: entry.Labels, Taints: entry.Taints},
		Applied: c.State.Member().Applied.Digest, Match: entry.Match, IDs: c.Machine.IDs(),
	}
}

// CheckIn tells the cluster this node's labels, taints and revision: now if its k3s is healthy, or else once it is.
func (c *Contact) CheckIn(ctx context.Context) {
	c.checkedIn = time.Time{}
	if c.Loop.Joined() {
		c.checkInIfDue(ctx)
	}
}

// checkInIfDue reports no failure, as the node is healthy without it, and the next pass tries again.
func (c *Contact) checkInIfDue(ctx context.Context) {
	var err error
	switch own := c.API.Admit(); {
	case !c.Host.Due(c.checkedIn, checkInEvery), c.State.IsServer() && own == nil:
		return
	case own != nil:
		err = c.handleCheckIn(own.CheckIn(ctx, c.State.Credential().Holder, c.request()))
	default:
		_, _, err = c.checkInWithAnother(ctx)
	}
	if err == nil {
		c.checkedIn = c.Host.Monotonic()
	}
}

func (c *Contact) checkInWithAnother(ctx context.Context) (protocol.Peer, protocol.CheckInResponse, error) {
	server, err := c.peers().FindServer(ctx)
	if err != nil {
		return server, protocol.CheckInResponse{}, err
	}
	answer, err := c.checkInWith(ctx, server, false)
	return server, answer, err
}

func (c *Contact) checkInWith(ctx context.Context, server protocol.Peer, byOperator bool,
) (protocol.CheckInResponse, error) {
	answer, err := protocol.CheckIn.Call(ctx, c.State.Credential(), server, c.request())
	if err := c.handleCheckIn(answer, err); err != nil {
		return answer, err
	}
	return answer, errors.Join(
		c.Clock.Hear(server, answer.Time), c.learn(ctx, answer.Trust), c.Token.Take(ctx, answer, byOperator))
}

// handleCheckIn takes from the answer the revision and where the servers are, or that this node has been removed.
func (c *Contact) handleCheckIn(answer protocol.CheckInResponse, err error) error {
	switch {
	case err == nil:
		c.revision, c.k3sVersion = answer.Revision, answer.K3sVersion
		return c.State.RememberServers(answer.Servers)
	case reason.Is(err, reason.Removed):
		c.dismissed = "it has been removed"
	case reason.Is(err, reason.NameTaken):
		c.dismissed = "its name has gone to another machine"
	}
	return err
}

// Refresh checks in with every server, since not all may have the news yet.
func (c *Contact) Refresh(ctx context.Context, byOperator bool) (failed error) {
	if !c.State.Enrolled() || !c.State.Ready() {
		return state.ErrNoStorage
	}
	peers, heard, members := c.peers(), map[string]bool{c.State.Credential().Name: true}, c.members(ctx)
	unheard := func(m protocol.Member) bool { return m.Role == config.RoleServer && !heard[m.Name] }
	for p := range peers.Servers(ctx) {
		if peers.CanServe(p) && !heard[p.Holder.Name] {
			_, err := c.checkInWith(ctx, p, byOperator)
			failed, heard[p.Holder.Name] = cmp.Or(failed, err), true
		}
		if members != nil && !slices.ContainsFunc(members, unheard) {
			break
		}
	}
	return failed
}

// members is nil unless this node's own API lists them at once.
func (c *Contact) members(ctx context.Context) (members []protocol.Member) {
	if own := c.API.Admit(); own != nil {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		members, _ = own.Members(ctx)
	}
	return members
}

// ConfirmMembership lets a server join etcd only once another has confirmed that it
// still has its slot, since k3s would let in any machine that ever had the token.
func (c *Contact) ConfirmMembership(ctx context.Context) error {
	if !c.State.UsesEtcd() {
		return nil
	}
	url, removed := c.State.Member().URL, c.Files.Etcd().Left()
	joining := url != "" && !c.Files.HasDatastore()
	if !removed && (!joining || !c.Host.Due(c.confirmed, surveyEvery)) {
		return nil
	}
	_, answer, err := c.checkInWithAnother(ctx)
	if err != nil {
		return err
	}
	if c.dismissed != "" {
		return &reason.Blocked{Code: reason.ServerStarting} // the next pass leaves, and enrols anew
	}
	if removed || answer.URL != url && !c.serverAt(ctx, url) {
		follow := func(m *state.Member) { m.URL, m.K3sVersion, m.Registered = answer.URL, answer.K3sVersion, false }
		if err := c.State.Amend(follow); err != nil {
			return err
		}
	}
	c.confirmed = c.Host.Monotonic()
	if !removed {
		return nil
	}
	c.Host.Log.Warn("joining etcd again, as this server was taken out of it and still has its slot")
	if err := c.Unit.StopWorkloads(ctx); err != nil { // its new Node may get another range for pods
		return err
	}
	return c.Files.Aside(c.Host.Now()).Etcd()
}

// serverAt reports whether a server of this cluster is still at the address in url.
func (c *Contact) serverAt(ctx context.Context, url string) bool {
	addr, err := netip.ParseAddrPort(strings.TrimPrefix(url, "https://"))
	return err == nil && uplink.ServerAt(ctx, c.Host.Peers, c.State.Credential(), addr.Addr()) != ""
}

// learn takes from a server's answer the revocations and the cluster key, where those are newer.
func (c *Contact) learn(ctx context.Context, t protocol.Trust) error {
	if err := c.State.Revoke(t.RevokedOperators...); err != nil || t.Handover == nil {
		return err
	}
	self := c.State.Credential()
	next, _, err := t.Handover.Node(self)
	if err != nil {
		return fmt.Errorf("take the new cluster key: %w", err)
	}
	// A server that has joined since keeps the handover too, for the members that were off.
	joinedSince := next.KeyFingerprint() == self.KeyFingerprint() && c.State.Trust().Handover == nil
	if !next.Follows(self) && !joinedSince {
		return nil
	}
	return c.takeKey(ctx, t.Handover)
}

func (c *Contact) takeKey(ctx context.Context, h *trust.Handover) error {
	if err := c.State.TakeHandover(h); err != nil {
		return fmt.Errorf("take the new cluster key: %w", err)
	}
	return c.API.KeyChanged(ctx)
}

// ReplaceKey has a server take a new cluster key, which the other members then learn from it.
func (c *Contact) ReplaceKey(ctx context.Context, h *trust.Handover) error {
	if !c.State.IsServer() || !c.State.Ready() {
		return state.ErrNoStorage
	}
	switch next, _, err := h.Node(c.State.Credential()); {
	case err != nil:
		return err
	case !next.Follows(c.State.Credential()):
		return errors.New("the new key does not name the one that this cluster has")
	}
	return c.takeKey(ctx, h)
}
