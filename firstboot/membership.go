//go:build linux

package firstboot

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// How often a member talks to the others.
const (
	// surveyEvery is how often a sound server looks for a second cluster.
	surveyEvery = 2 * time.Minute
	// searchEvery is how often a member that fails asks whether it still is one.
	searchEvery  = 15 * time.Second
	checkInEvery = 5 * time.Minute
)

// contact is what a member has last heard from the others.
type contact struct {
	surveyed, checkedIn, refusedRemoved time.Time
	// vouched is when a server last agreed that this one may join etcd.
	vouched time.Time
	split   error
	// dismissed says why the membership is over. Only a proven server's word sets it.
	dismissed string

	// current is the cluster's revision, and behind why this node could not take it when it last tried.
	current     protocol.RevisionRef
	behind      error
	triedToTake time.Time
	// tokenHeard is when this server first heard of a newer token. tokenOrdered is true while the operator tells it to take one.
	tokenHeard   time.Time
	tokenOrdered bool
}

func (n *node) due(last time.Time, every time.Duration) bool {
	return last.IsZero() || n.Now().Sub(last) >= every
}

// keepInTouch ends a membership that the operator has ended. It waits for nobody before k3s has been started.
func (n *node) keepInTouch(ctx context.Context) error {
	c := &n.contact
	failing := n.progress.err != nil && n.Now().Sub(n.progress.since) > diagnoseAfter
	sound := n.progress.state == protocol.StateJoined
	if failing && n.due(c.surveyed, searchEvery) || sound && n.isServer() && n.due(c.surveyed, surveyEvery) {
		n.survey(ctx, failing)
		c.surveyed = n.Now()
	}
	if c.dismissed == "" && n.member.Leaving.IsZero() {
		return nil
	}
	return n.leave(ctx, c.dismissed)
}

// survey notes a server of another cluster. With those of its own it compares clocks, and checks in if asked to.
func (n *node) survey(ctx context.Context, checkIn bool) {
	var split error
	for p := range n.servers(ctx) {
		switch other := p.Holder.ClusterID; {
		case !p.Holder.IsServer(), n.cred.Succeeds(other):
		case other != n.cred.ClusterID:
			split = reason.TwoClusters.Errorf("This is %.12s; the other is %.12s.", n.cred.ClusterID, other)
		default:
			_ = n.hearTime(p, p.Hello.Time) // the next survey tries again
			if (checkIn || n.isServer() && p.Hello.Trust != n.trustDigest()) && n.canServe(p) {
				_, err := n.checkInWith(ctx, p)
				checkIn = checkIn && err != nil
			}
		}
	}
	if n.isServer() {
		n.contact.split = split
	}
}

func (n *node) wishes() protocol.CheckInRequest {
	roles := map[string]string{}
	if !n.isServer() {
		roles[k3s.RolePrefix+"worker"] = "true"
	}
	for key, value := range n.own.Labels {
		if strings.HasPrefix(key, k3s.RolePrefix) {
			roles[key] = value
		}
	}
	return protocol.CheckInRequest{Roles: roles, Own: protocol.LabelsAndTaints{Labels: n.own.Labels, Taints: n.own.Taints}, Applied: n.member.Applied.Digest, Match: n.own.Match}
}

// checkIn is for a node whose k3s is sound.
func (n *node) checkIn(ctx context.Context) error {
	if !n.isServer() {
		_, _, err := n.standing(ctx)
		return err
	}
	if n.health.desk == nil {
		return &reason.Blocked{Code: reason.ServerStarting}
	}
	s, err := n.health.desk.CheckIn(ctx, n.cred.Holder, n.wishes())
	if err == nil {
		n.contact.current = s.Revision
	}
	return n.heed(s, err)
}

// standing asks another machine, a proven server, how this one stands.
func (n *node) standing(ctx context.Context) (server protocol.Peer, s protocol.CheckInResponse, err error) {
	if server, err = n.findServer(ctx); err == nil {
		s, err = n.checkInWith(ctx, server)
	}
	return server, s, err
}

func (n *node) checkInWith(ctx context.Context, server protocol.Peer) (protocol.CheckInResponse, error) {
	s, err := protocol.CheckIn.Call(ctx, n.cred, server, n.wishes())
	if err := n.heed(s, err); err != nil {
		return s, err
	}
	n.contact.current = s.Revision
	return s, errors.Join(n.hearTime(server, s.Time), n.learn(s.Trust), n.takeToken(ctx, s))
}

// heed takes from the answer to a check-in where the servers are, or that this node has been removed.
func (n *node) heed(s protocol.CheckInResponse, err error) error {
	switch {
	case reason.Is(err, reason.Removed):
		n.contact.dismissed = "it has been removed"
	case reason.Is(err, reason.NameTaken):
		n.contact.dismissed = "its name has gone to another machine"
	}
	if err != nil || len(s.Servers) == 0 || slices.Equal(s.Servers, n.member.Servers) {
		return err
	}
	return n.amend(func(m *state.Member) { m.Servers = s.Servers })
}

// vouch lets a server join etcd only on another's word that it still has its seat,
// since k3s would let in any machine that ever had the token.
func (n *node) vouch(ctx context.Context) error {
	m, c, expelled := n.member, &n.contact, n.k3s.Etcd().Left()
	joining := m.URL != "" && !n.k3s.HasDatastore()
	if !n.usesEtcd() || !expelled && (!joining || !n.due(c.vouched, surveyEvery)) {
		return nil
	}
	_, s, err := n.standing(ctx)
	if err != nil {
		return err
	}
	if expelled || s.URL != m.URL && !n.serverAt(ctx, m.URL) {
		if err := n.amend(func(m *state.Member) { m.URL, m.K3sVersion, m.Registered = s.URL, s.K3sVersion, false }); err != nil {
			return err
		}
	}
	c.vouched = n.Now()
	if !expelled {
		return nil
	}
	n.Log.Warn("joining etcd again, as this server was taken out of it and still has its seat")
	if err := n.stopWorkloads(ctx); err != nil { // its new Node may get another range for pods
		return err
	}
	return n.k3s.Aside(n.Now()).Etcd()
}

// leave stops k3s and sets the membership aside. The intent is recorded first, so
// that k3s never starts on half a cluster's files. The card still names the cluster, so none is founded.
func (n *node) leave(ctx context.Context, why string) error {
	if n.member.Leaving.IsZero() {
		n.Log.Warn("leaving the cluster, as " + why)
		if err := n.amend(func(m *state.Member) { m.Leaving = n.Now() }); err != nil {
			return err
		}
	}
	n.health.disconnect()
	n.publish()
	if err := n.stopWorkloads(ctx); err != nil {
		return err
	}
	if n.card.ClusterID != n.cred.ClusterID {
		if err := n.disks.RememberCluster(n.cred.ClusterID); err != nil {
			return err
		}
	}
	n.card.ClusterID = n.cred.ClusterID
	if err := n.k3s.Aside(n.member.Leaving).Cluster(); err != nil {
		return err
	}
	aside := n.k3s.Aside(n.member.Leaving).Dir()
	if err := n.store.SetAside(aside); err != nil {
		return err
	}
	n.Log.Info("set the cluster's files aside", "in", aside)
	n.formerServers = n.member.Servers
	n.health, n.contact = health{}, contact{}
	return n.load()
}
