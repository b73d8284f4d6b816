package operator

import (
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// A goal is what a command needs of a search, and so says when that may end early.
type goal struct {
	// first picks the leads that have a head start. If it is nil, all are greeted at once.
	first func(*lead) bool
	// servers and roster ask for those during the head start too.
	servers, roster bool
	// also are further addresses to try.
	also []string
	// met is nil if only the whole round will do.
	met func(*searcher) bool
}

func (g goal) picks(l *lead) bool { return g.first == nil || g.first(l) }

const (
	// listenWired is how long mDNS is given to show a machine that nobody knows of.
	// On Wi-Fi a question to the group may wait for three beacons.
	listenWired, listenWiFi = 120 * time.Millisecond, 400 * time.Millisecond
	// briefWait is for an address that gives no sign of life, and at which none is expected.
	briefWait = 450 * time.Millisecond
	// stillReady is how long Kubernetes may take to notice a death.
	stillReady = time.Minute
)

var (
	// wholeRound is for a command that destroys something, or reasons from who does not answer.
	wholeRound = goal{}

	// aServer is one that speaks for the pinned cluster.
	aServer = goal{first: func(l *lead) bool { return l.Server }, servers: true, met: (*searcher).hasServer}

	// everyName is met when each machine has answered, or is on the roster.
	everyName = goal{met: func(s *searcher) bool { return s.surveyed(func(l *lead) bool { return l.heard }) }}

	// everyMachine is what status shows.
	everyMachine = goal{met: func(s *searcher) bool {
		// A member may be at an address that nobody knows yet.
		return s.surveyed(s.awaited) && (len(s.silent()) == 0 || s.past(s.began, s.brief()))
	}}

	// wholeCluster is everyMachine that gives up on no member early.
	wholeCluster = goal{met: func(s *searcher) bool {
		return s.surveyed(s.awaited) && s.hasMembers(s.op.Lock.ClusterID, anyMember)
	}}
)

// firstCalled is met by one machine of a name or an address.
func firstCalled(name string) goal {
	may := func(l *lead) bool { return l.Name == name || l.Addr.Addr().String() == name }
	return goal{first: may, met: func(s *searcher) bool {
		return len(s.called(name)) == 1 && !s.greets(func(l *lead) bool { return may(l) && s.awaited(l) })
	}}
}

// allCalled is met when status would show no other machine of a name or an address.
func allCalled(name string) goal {
	return goal{met: func(s *searcher) bool {
		return s.listened() && len(s.called(name)) == 1 && s.nothingLeft(func(l *lead) bool {
			return (l.Name == name || l.Name == "" || l.heard) && s.awaited(l)
		})
	}}
}

// members is met by a server, and by those on its roster that are needed.
func members(clusterID string, needed func(protocol.Member) bool) goal {
	first := func(l *lead) bool { return l.Server || needed(protocol.Member{Name: l.Name, Role: config.RoleAgent}) }
	return goal{first: first, servers: true, roster: true, met: func(s *searcher) bool {
		return s.hasMembers(clusterID, needed) && s.hasServer()
	}}
}

// hasMembers goes by certificates, since a machine that has not joined may say that it has a member's name.
func (s *searcher) hasMembers(clusterID string, needed func(protocol.Member) bool) bool {
	r, c := s.rosters[clusterID], cluster{id: clusterID, peers: s.peers}
	return r.fresh && !slices.ContainsFunc(r.members, func(m protocol.Member) bool {
		rival := func(l *lead) bool { return l.Name == m.Name && s.awaited(l) }
		return needed(m) && (c.machine(m.Name) == nil || s.greets(rival))
	})
}

// decidesThePin reports whether the lock may come to name a cluster that has answered.
// Only a whole round shows that it is the only one.
func (s *searcher) decidesThePin() bool {
	pinned := s.op.Lock.ClusterID
	return slices.ContainsFunc(s.peers, func(p protocol.Peer) bool {
		return p.Holder.ClusterID != "" && (pinned == "" || p.Holder.Succeeds(pinned))
	})
}

// hasServer lets the other servers have their say, since one may know of a restore that has replaced this one.
// One that mDNS has not confirmed may be off, and has only twice the time of the quickest.
func (s *searcher) hasServer() bool {
	server, err := s.op.serverAmong(s.op.withoutReplaced(s.peers))
	if err != nil || s.op.Tailnet != nil && !onTailnet(server) && !s.nothingLeft(func(l *lead) bool {
		return l.given && s.awaited(l) // it may be this server's better address
	}) {
		return false
	}
	return !s.greets(func(l *lead) bool {
		return l.Server && (l.heard || l.Restored > server.Hello.Restored.Number() || !s.past(l.began, 2*s.quickest))
	})
}

func (s *searcher) listened() bool {
	listen := listenWired
	if s.op.Project.Config.WiFi != nil {
		listen = listenWiFi
	}
	return !s.asked.IsZero() && s.past(s.asked, max(listen, s.quickest))
}

// surveyed reports whether the search has listened for strangers, and knows whom else to expect:
// those on the roster or, where there is no cluster, those of the last search.
func (s *searcher) surveyed(awaited func(*lead) bool) bool {
	pinned := s.op.Lock.ClusterID
	asBefore := pinned == "" && s.anyLead(func(l *lead) bool { return l.remembered }) &&
		!s.anyLead(func(l *lead) bool { return l.remembered && l.state != proved })
	return (s.rosters[pinned].fresh || asBefore) && s.listened() && s.nothingLeft(awaited)
}

func (s *searcher) nothingLeft(awaited func(*lead) bool) bool {
	return s.lookups == 0 && !s.asking && !s.greets(awaited)
}

// awaited reports whether to go on waiting for a greeting. Silence alone never ends the wait early, since a slow
// machine is silent at first too: Kubernetes or an earlier search must also have missed it.
func (s *searcher) awaited(l *lead) bool {
	switch {
	case l.heard || !s.past(l.began, s.brief()):
		return true
	case l.silentWithin(stillReady):
		return false
	case s.past(l.began, wholeWait):
		return l.connected
	}
	member, _ := s.memberAt(l)
	return l.connected || l.Slow || member.Ready || l.given && !l.silentWithin(time.Hour)
}

func (s *searcher) brief() time.Duration { return max(briefWait, 2*s.quickest) }
