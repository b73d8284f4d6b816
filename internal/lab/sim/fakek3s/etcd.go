package fakek3s

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
)

const (
	// promoteEvery is also how often k3s sets the Nodes' condition EtcdIsVoter.
	promoteEvery   = 15 * time.Second
	learnerTimeout = 5 * time.Minute
)

var (
	errNoQuorum  = errors.New("etcdserver: request timed out")
	errUnhealthy = errors.New("etcdserver: unhealthy cluster")
)

// A member is one of etcd's, from its addition on and after its removal.
type member struct {
	cluster *Cluster
	id      int
	// name is empty until it has started.
	name             string
	address          netip.Addr
	learner, removed bool
	added            time.Time
	process          *process

	// These are as of when it was last in touch with a leader.
	known      []listedMember
	sealedWith string
}

// listedMember is a member in the answers of k3s and etcd.
type listedMember struct {
	Name      string   `json:"name,omitempty"`
	PeerURLs  []string `json:"peerURLs"`
	IsLearner bool     `json:"isLearner,omitempty"`
}

func peerURL(at netip.Addr) string { return "https://" + netip.AddrPortFrom(at, 2380).String() }

func (m *member) peerURL() string { return peerURL(m.address) }

// node is the name of its Node.
func (m *member) node() string { return m.name[:max(0, strings.LastIndex(m.name, "-"))] }

func (m *member) up() bool { return m.process.alive() && m.process.hung&Etcd == 0 }

// linked reports whether two members run and hear each other.
func (m *member) linked(other *member) bool {
	if !m.up() || !other.up() {
		return false
	}
	a, b := m.process.Machine, other.process.Machine
	return m == other || a.reach(other.address) == b && b.reach(m.address) == a
}

// votes counts the voters that it is linked to, with itself and without one.
func (m *member) votes(without *member) (n int) {
	for _, other := range m.cluster.members {
		if !other.learner && other != without && m.linked(other) {
			n++
		}
	}
	return n
}

func (m *member) canLead(without *member) bool {
	return !m.learner && m != without && m.votes(without) > len(m.cluster.voters())/2
}

func (m *member) hasQuorum() bool {
	return !m.removed && slices.ContainsFunc(m.cluster.members, func(leader *member) bool {
		return m.linked(leader) && leader.canLead(nil)
	})
}

func (m *member) catchUp() { m.known, m.sealedWith = m.cluster.listMembers(), m.cluster.password }

// bury is what k3s does when its etcd hears that it has been removed.
func (m *member) bury() {
	p := m.process
	_ = os.WriteFile(p.data(tombstone), nil, 0o600) // it exits all the same
	p.exit(errors.New("this node has been removed from the cluster - please restart k3s to rejoin the cluster"))
}

func (c *Cluster) voters() []*member {
	return slices.DeleteFunc(slices.Clone(c.members), func(m *member) bool { return m.learner })
}

// etcdLeader returns a member that has a majority even without one, or nil.
func (c *Cluster) etcdLeader(without *member) *member {
	for _, m := range c.members {
		if m.canLead(without) {
			return m
		}
	}
	return nil
}

func (c *Cluster) listMembers() (list []listedMember) {
	for _, m := range c.members {
		list = append(list, listedMember{m.name, []string{m.peerURL()}, m.learner})
	}
	return list
}

func (c *Cluster) addMember(at netip.Addr, learner bool) *member {
	m := &member{cluster: c, id: len(c.everMembers), address: at, learner: learner, added: time.Now()}
	c.members, c.everMembers = append(c.members, m), append(c.everMembers, m)
	c.world.changed()
	return m
}

// addLearner is for a server that joins an etcd with a quorum.
func (c *Cluster) addLearner(p *process, name string) (*member, error) {
	for _, m := range c.members {
		switch {
		case m.name == "" && m.address == p.address:
			return m, nil // an earlier start has added it
		case m.name == name:
			return nil, fatalError{errors.New("member has already been bootstrapped")}
		case m.node() == p.node:
			_ = os.Remove(p.data(etcdName)) // the next start tries again
			return nil, fatalError{errors.New("duplicate node name found, please use a unique name for this node")}
		}
	}
	voters := len(c.voters())
	switch {
	case c.etcdLeader(nil).votes(nil) < voters:
		return nil, errUnhealthy
	case slices.ContainsFunc(c.members, func(m *member) bool { return m.address == p.address }):
		return nil, fatalError{errors.New("etcdserver: Peer URLs already exists")}
	case len(c.members) > voters:
		return nil, errors.New("etcdserver: too many learner members in cluster")
	}
	p.logf("is added to etcd as a learner")
	return c.addMember(p.address, true), nil
}

// removeMember refuses, as etcd does, to take out a working voter that those left would need for their quorum.
func (c *Cluster) removeMember(by, m *member) error {
	if left := len(c.voters()) - 1; !m.learner && by.linked(m) && by.votes(m) <= left/2 {
		return errUnhealthy
	}
	by.process.logf("removes %s at %s from etcd", m.name, m.address)
	m.removed = true
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
	c.advanceEtcd()
	return nil
}

// advanceEtcd passes on to each member what it can hear.
func (c *Cluster) advanceEtcd() {
	for _, m := range c.everMembers {
		switch {
		case m.removed && slices.ContainsFunc(c.members, m.linked):
			m.bury()
		case m.hasQuorum():
			m.catchUp()
		}
	}
}

// promoteLearner promotes one that has caught up, and drops one that has stalled.
func (c *Cluster) promoteLearner() {
	leader := c.etcdLeader(nil)
	i := slices.IndexFunc(c.members, func(m *member) bool { return m.learner })
	if leader == nil || i < 0 {
		return
	}
	switch m := c.members[i]; {
	case leader.linked(m):
		m.learner = false
		m.process.logf("is promoted to a voter")
	case time.Since(m.added) > learnerTimeout:
		_ = c.removeMember(leader, m) // a learner's is never refused
	}
}
