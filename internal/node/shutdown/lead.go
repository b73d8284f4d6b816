//go:build linux

package shutdown

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// ErrNoServer refuses a machine that cannot lead.
var ErrNoServer = hint.With(errors.New("this machine is not a server, or cannot read its data disk"), "run it on one")

// Request is for the shutdown of a cluster.
type Request struct {
	protocol.ClusterShutdown
	// By names who asks.
	By string
	// API is nil unless this server's works.
	API *admit.Server
	// Say is told of each stage, and of each failure.
	Say func(line string)
}

// Lead is the function of that name in the node's program, which goes on if the caller hangs up.
func (m *Machine) Lead(ctx context.Context, r Request) error {
	m.leading.Add(1)
	defer m.leading.Add(-1)
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	go func() {
		select {
		case <-m.ended:
			cancel()
		case <-ctx.Done():
		}
	}()
	return Lead(ctx, m.k.Host, r)
}

// leader is one call of Lead. Several may run at once, as when a UPS tells every server: a machine goes as
// far as any of them allows, and each allows a stage only after the one before.
type leader struct {
	Request
	k *service.K3s
	// followers are all that have been found, and calls their goroutines.
	followers []*follower
	calls     sync.WaitGroup
}

// Lead takes every machine of this server's cluster through the stages. Only a held lock refuses it; it goes on after
// every other failure. It reads what it needs from the disks, so any goroutine or process may call it.
func Lead(ctx context.Context, h host.Host, r Request) error {
	k, err := service.Load(h)
	if err != nil {
		return err
	}
	if !k.State.IsServer() {
		return ErrNoServer
	}
	l := &leader{Request: r, k: k}
	defer l.calls.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	h.Log.Warn("leading a shutdown of the cluster", "for", r.By)

	within := protocol.StopPodsWithin(k.State.Manifest.Drain.Timeout)
	members, err := l.lock(ctx, 6*within)
	if err != nil {
		return err
	}
	missing := l.find(ctx, members)
	for _, name := range missing {
		l.say("warning: %s does not answer", name)
	}
	anyRole := func(*follower) bool { return true }
	server := func(f *follower) bool { return f.peer.Hello.Role == config.RoleServer }
	agent := func(f *follower) bool { return !server(f) }
	l.stage(ctx, "Cordoning", anyRole, protocol.StageCordoned, 2*apiTimeout)
	l.stage(ctx, "Taking a snapshot on", server, protocol.StageSaved, busyAfter+snapshotTimeout)
	// A server's workloads may have their volumes on agents, so no machine goes off before all have saved.
	l.stage(ctx, "Stopping the workloads of", agent, protocol.StageWorkloadsStopped, within)
	l.stage(ctx, "Stopping the workloads of", server, protocol.StageWorkloadsStopped, within+snapshotTimeout)
	if len(missing) > 0 {
		l.find(ctx, members) // it may have been rebooting
	}
	l.stage(ctx, "Powering off", agent, protocol.StageOff, 2*within)
	l.stage(ctx, "Powering off", server, protocol.StageOff, 2*within)

	left := slices.DeleteFunc(slices.Clone(l.followers), func(f *follower) bool {
		return f.look().Done >= protocol.StageOff
	})
	if len(left) > 0 {
		return fmt.Errorf("the others power off, but these have not said that they do: %s", names(left))
	}
	return nil
}

func (l *leader) say(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	l.k.Host.Log.Info(line)
	l.Say(line)
}

// lock takes the lock on stops if the API works, and returns the members that it lists.
func (l *leader) lock(ctx context.Context, lasts time.Duration) (members []protocol.Member, _ error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	var answer protocol.StopAnswer
	err := errors.New("this server's API is down")
	if l.API != nil {
		members, err = l.API.Members(ctx)
	}
	if err == nil {
		stop := protocol.Stop{Server: l.k.State.NodeName(), Why: "a shutdown", For: lasts, Force: l.Force}
		answer, err = admit.LockAll(ctx, l.API, l.By, stop)
	}
	switch {
	case err != nil:
		l.say("warning: going on without the lock on stops, and with the machines that answer: %v", err)
	case answer.Granted:
	case l.Force:
		l.say("warning: going on, though %s", answer.Refusal)
	default:
		return nil, fmt.Errorf("nothing was shut down: %s; %s, or add --force", answer.Refusal, answer.Next)
	}
	return members, nil
}

// find begins to call each machine of the cluster as soon as it answers. It names the members that have not.
func (l *leader) find(ctx context.Context, members []protocol.Member) (missing []string) {
	self, h := l.k.State.Credential(), l.k.Host
	add := func(p protocol.Peer) {
		protocol.Scrub(&p.Hello)
		same := func(f *follower) bool { return f.peer.Holder == p.Holder && f.peer.Hello.ID == p.Hello.ID }
		if p.Hello.ClusterID == self.ClusterID && !slices.ContainsFunc(l.followers, same) {
			f := &follower{peer: p, allowed: protocol.StageCordoned, seen: seen{heard: time.Now()}}
			l.followers = append(l.followers, f)
			l.calls.Go(func() { f.call(ctx, self) })
		}
	}
	if own, err := protocol.GreetSelf(ctx, h.Peers, self); err == nil {
		add(own) // by an address that needs no switch
	}
	_ = l.k.Machine.Recognise() // without its entry under nodes, the search goes by the config's own network
	search := l.k.Uplink.Peers().Search
	search.Known = append(search.Known, l.Known...)
	for _, m := range members {
		if addr, err := netip.ParseAddr(m.Address); err == nil {
			search.Known = append(search.Known, addr.String())
		}
	}
	for p := range search.Peers(ctx) {
		add(p)
	}
	slices.SortFunc(l.followers, func(a, b *follower) int { return cmp.Compare(a.name(), b.name()) })
	for _, m := range members {
		if !slices.ContainsFunc(l.followers, func(f *follower) bool { return f.name() == m.Name }) {
			missing = append(missing, m.Name)
		}
	}
	return missing
}

// stage lets some of the machines go on together, and waits for those that answer.
func (l *leader) stage(ctx context.Context, doing string, picks func(*follower) bool, stage protocol.ShutdownStage,
	timeout time.Duration,
) {
	waiting := slices.DeleteFunc(slices.Clone(l.followers), func(f *follower) bool { return !picks(f) })
	if len(waiting) == 0 {
		return
	}
	for _, f := range waiting {
		f.allow(stage)
	}
	l.say("%s %s", doing, names(waiting))
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	until(ctx, func() bool {
		waiting = slices.DeleteFunc(waiting, func(f *follower) bool {
			now := f.look()
			for _, news := range f.news() {
				l.say("warning: %s: %s", f.name(), news)
			}
			return now.Done >= stage || now.gone
		})
		return len(waiting) == 0
	})
	if len(waiting) > 0 {
		l.say("warning: after %v, going on without %s", timeout, names(waiting))
	}
}

func names(followers []*follower) string {
	var all []string
	for _, f := range followers {
		all = append(all, f.name())
	}
	return strings.Join(all, ", ")
}
