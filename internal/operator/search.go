package operator

import (
	"context"
	"fmt"
	"net"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// headStart is how long a search keeps to the machines that its goal picks, before it tries all.
	headStart = 200 * time.Millisecond
	// round is how long mDNS is asked if the goal is not met.
	round = 2500 * time.Millisecond
	// wholeWait is for a roster, and for an address that gives no sign of life.
	wholeWait = 4 * time.Second
	// farAway is the time to connect from which a machine counts as slow.
	farAway = 100 * time.Millisecond
	// False answers can cost no more than maxTries connections to each of maxLeads addresses.
	maxLeads, maxTries = 1024, 3
)

// search looks for machines until its goal is met, or else until all have had the whole time to answer. It tries the
// remembered and the known addresses, mDNS, the tailnet, and the addresses that a server lists for its members.
func (o *Operator) search(ctx context.Context, g goal) (findings, error) {
	interfaces, err := o.Interfaces()
	if err != nil {
		return findings{}, err
	}
	const usable = net.FlagUp | net.FlagMulticast
	interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool {
		return i.Flags&(usable|net.FlagLoopback) != usable || netconf.IsClusterInterface(i.Name)
	})

	s := &searcher{op: o, goal: g, interfaces: interfaces, began: time.Now(), events: make(chan func(), maxLeads),
		leads: map[netip.AddrPort]*lead{}, findings: findings{rosters: rosters{}}}
	s.run(ctx)
	s.addUnlisted(o.Lock.ClusterID)
	o.remember(memory{s.hints(), s.rosters})

	switch {
	case ctx.Err() != nil:
		return s.findings, ctx.Err()
	case len(s.peers) == 0 && s.offTailnet != nil:
		return s.findings, hint.With(fmt.Errorf("%w, and %w", ErrNobody, s.offTailnet),
			"put this computer on the cluster's tailnet, or on the LAN of one of its machines")
	case len(s.peers) == 0 && s.unsent != nil:
		return s.findings, hint.With(fmt.Errorf("%w, and this computer refuses to %w", ErrNobody, s.unsent),
			"let UDP port 5353 out through its firewall, or pass --peer ADDRESS; "+
				"on macOS, allow the terminal under Privacy & Security, Local Network")
	case len(s.peers) == 0:
		return s.findings, ErrNobody
	}
	if id := clusterToPin(s.peers, o.Lock.ClusterID); id != "" && o.SeenAlone != nil {
		o.SeenAlone(id)
	}
	return s.findings, nil
}

// searcher is one search. Its state belongs to the goroutine of run, to which all others post what they have learnt.
type searcher struct {
	findings
	op         *Operator
	goal       goal
	interfaces []net.Interface
	events     chan func()
	leads      map[netip.AddrPort]*lead

	// widened is when the search turned to all machines, and asked when mDNS was asked for all.
	began, widened, asked time.Time
	// wake is the next moment at which the answer of past changes.
	wake time.Time
	// quickest is the time that the first greeting has taken, and so a measure of the network.
	quickest time.Duration
	// lookups counts the names that are being resolved, and the listing of the tailnet.
	lookups   int
	roundOver bool
	// unasked are servers that may be asked for a roster. That is done by one at a time, while asking is true.
	unasked []protocol.Peer
	asking  bool

	offTailnet, unsent error
}

// A lead is an address at which there may be a machine.
type lead struct {
	addressHint
	// The operator or the tailnet has given it, or an earlier search.
	given, remembered bool
	// The signs of life are an answer to mDNS, and an accepted connection.
	heard, connected bool

	state leadState
	tries int
	began time.Time
	took  time.Duration
}

type leadState int

const (
	untried leadState = iota
	greeting
	proved
	failed
)

func (l *lead) leadsTo(p protocol.Peer) bool { return p.Addr == l.Addr }

func (s *searcher) run(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s.start(ctx)
	for {
		s.wake = time.Now().Add(wholeWait)
		s.advance(ctx)
		if s.exhausted() || s.goal.met != nil && !s.decidesThePin() && s.goal.met(s) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Until(s.wake)):
		case event := <-s.events:
			event()
		}
		for range len(s.events) {
			(<-s.events)()
		}
	}
}

func (s *searcher) post(ctx context.Context, event func()) {
	select {
	case s.events <- event:
	case <-ctx.Done():
	}
}

// past reports whether d has passed since t. If not, the search wakes when it has.
func (s *searcher) past(t time.Time, d time.Duration) bool {
	then := t.Add(d)
	if !time.Now().Before(then) {
		return true
	}
	if then.Before(s.wake) {
		s.wake = then
	}
	return false
}

func (s *searcher) start(ctx context.Context) {
	last := s.op.recall()
	for _, h := range last.hints {
		l := s.leadAt(h.Addr)
		l.addressHint, l.remembered = h, true
	}
	for id, r := range last.rosters {
		if pinned := s.op.Lock.ClusterID; pinned == "" || pinned == id {
			s.addRoster(id, roster{members: r.members})
		}
	}
	for _, known := range slices.Concat(s.op.known, s.goal.also) {
		s.lookups++
		go func() {
			addrs := protocol.Resolve(ctx, known)
			s.post(ctx, func() { s.addGiven(addrs) })
		}()
	}
	if s.op.Tailnet != nil {
		s.lookups++
		go func() {
			peers, err := s.op.Tailnet(ctx)
			var addrs []netip.AddrPort
			for _, addr := range peers {
				addrs = append(addrs, netip.AddrPortFrom(addr, protocol.Port))
			}
			s.post(ctx, func() { s.offTailnet = err; s.addGiven(addrs) })
		}()
	}
	if s.goal.servers {
		go func() { _ = s.askMDNS(ctx, true) }() // the question to all reports a refusal
	} else if !s.anyLead(s.goal.picks) {
		s.askAll(ctx)
	}
}

// advance starts whatever is due.
func (s *searcher) advance(ctx context.Context) {
	if s.widened.IsZero() && (s.goal.first == nil || s.past(s.began, headStart)) {
		s.widened = time.Now()
		s.askAll(ctx)
	}
	wide := !s.widened.IsZero()
	// A machine answers mDNS over both versions of IP. IPv6 is for a name that has more answers there.
	onlyOver6 := map[string]int{}
	for _, l := range s.leads {
		if l.heard && l.Addr.Addr().Is6() {
			onlyOver6[l.Name]++
		} else if l.state == proved || l.heard && l.state != failed {
			onlyOver6[l.Name]--
		}
	}
	for _, l := range s.leads {
		switch {
		case l.state != untried:
		case l.heard && l.Addr.Addr().Is6() && !l.given && !l.remembered && (onlyOver6[l.Name] <= 0 || !s.listened()):
		case wide || s.goal.picks(l) || l.given && !l.remembered:
			s.greet(ctx, l)
		}
	}
	s.unasked = slices.DeleteFunc(s.unasked, func(p protocol.Peer) bool { return s.rosters[p.Holder.ClusterID].fresh })
	if !s.asking && len(s.unasked) > 0 && (wide || s.goal.roster) {
		s.askRoster(ctx, s.unasked[0])
		s.unasked = s.unasked[1:]
	}
}

// exhausted reports whether there is nothing left to wait for. One that lives has all the time of a greeting.
func (s *searcher) exhausted() bool {
	return s.roundOver && s.lookups == 0 && !s.asking && !s.greets(func(l *lead) bool {
		return l.heard || l.connected || !s.past(l.began, wholeWait)
	})
}

// greets reports whether a greeting is under way with a lead that f picks.
func (s *searcher) greets(f func(*lead) bool) bool {
	return s.anyLead(func(l *lead) bool { return l.state == greeting && f(l) })
}

func (s *searcher) anyLead(f func(*lead) bool) bool {
	for _, l := range s.leads {
		if f(l) {
			return true
		}
	}
	return false
}

// leadAt adds an address. Past the limit, the lead is not followed.
func (s *searcher) leadAt(addr netip.AddrPort) *lead {
	l := s.leads[addr]
	if l == nil {
		l = &lead{addressHint: addressHint{Addr: addr}}
		if len(s.leads) < maxLeads {
			s.leads[addr] = l
		}
	}
	return l
}

func (s *searcher) addGiven(addrs []netip.AddrPort) {
	s.lookups--
	for _, addr := range addrs {
		s.leads[addr] = s.leadAt(addr) // no flood of false answers may crowd it out
		s.leads[addr].given = true
	}
}

func (s *searcher) askAll(ctx context.Context) {
	if !s.asked.IsZero() {
		return
	}
	s.asked = time.Now()
	go func() {
		err := s.askMDNS(ctx, false)
		s.post(ctx, func() { s.roundOver, s.unsent = true, err })
	}()
}

func (s *searcher) askMDNS(ctx context.Context, serversOnly bool) error {
	ctx, cancel := context.WithTimeout(ctx, round)
	defer cancel()
	query := discovery.Query{KeyFingerprint: s.op.Credential.FirstKey(), ServersOnly: serversOnly, Multicast: true}
	return s.op.Network.Ask(ctx, query, s.interfaces, func(answer discovery.Lead) {
		s.post(ctx, func() {
			l := s.leadAt(netip.AddrPortFrom(answer.Addr.Addr(), protocol.Port))
			l.heard = true
			if l.state != proved {
				l.Name, l.Server = answer.Name, answer.Server
			}
			if l.state == failed && l.tries < maxTries {
				l.state = untried // it may just have started
			}
		})
	})
}

func (s *searcher) greet(ctx context.Context, l *lead) {
	began, addr := time.Now(), l.Addr
	l.state, l.began = greeting, began
	l.tries++
	var far bool
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{ConnectDone: func(_, _ string, err error) {
		if took := time.Since(began); err == nil {
			s.post(ctx, func() { l.connected, far = true, took >= farAway })
		}
	}})
	go func() {
		p, err := protocol.Greet(traced, s.op.Network, s.op.Credential, addr)
		s.post(ctx, func() {
			l.state, l.took = failed, time.Since(began)
			if err == nil {
				s.addPeer(l, p, far)
			}
		})
	}()
}

func (s *searcher) addPeer(l *lead, p protocol.Peer, far bool) {
	protocol.Scrub(&p.Hello)
	l.state, l.addressHint = proved, addressHint{Addr: p.Addr, Name: p.Hello.Name, Server: p.Holder.IsServer(),
		Restored: p.Hello.Restored.Number(), Slow: far || !p.Hello.Wired}
	if len(s.peers) == 0 {
		s.quickest = l.took
	}
	s.add(p, s.op.Tailnet != nil)
	if p.Serves(s.op.Lock.ClusterID) {
		s.unasked = append(s.unasked, p)
	}
}

func (s *searcher) askRoster(ctx context.Context, server protocol.Peer) {
	s.asking = true
	go func() {
		members, err := protocol.ListMembers.CallWithin(ctx, wholeWait, s.op.Credential, server, protocol.None{})
		s.post(ctx, func() {
			s.asking = false
			if err == nil { // or the report says that the roster is missing
				s.addRoster(server.Holder.ClusterID, roster{members, true})
			}
		})
	}()
}

// addRoster takes only plain unicast addresses, since a kubelet chooses its own.
func (s *searcher) addRoster(clusterID string, r roster) {
	s.rosters[clusterID] = r
	for _, m := range r.members {
		if addr, err := netip.ParseAddr(m.Address); err == nil && addr.IsGlobalUnicast() {
			if l := s.leadAt(netip.AddrPortFrom(addr, protocol.Port)); !l.heard && l.state != proved {
				l.Name, l.Server = m.Name, isServer(m)
			}
		}
	}
}

// memberAt returns the member that a roster has at l's address.
func (s *searcher) memberAt(l *lead) (protocol.Member, bool) {
	addr := l.Addr.Addr().String()
	for _, r := range s.rosters {
		if i := slices.IndexFunc(r.members, func(m protocol.Member) bool { return m.Address == addr }); i >= 0 {
			return r.members[i], true
		}
	}
	return protocol.Member{}, false
}
