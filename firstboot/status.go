//go:build linux

package firstboot

import (
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// How long a state must last before it counts as blocked, so that a normal
// boot raises no alarm and writes nothing to the card.
const (
	blockedAfter = 10 * time.Second
	passingFor   = 5 * time.Minute
)

// probeLasts is how long a server is said to serve after its API has last answered.
const probeLasts = time.Minute

// progress is the outcome of the latest pass.
type progress struct {
	state protocol.State
	step  string
	// err is nil during the first pass, and once the node has joined.
	err   error
	since time.Time
}

// view is the node as other goroutines see it. It is never changed once published.
type view struct {
	status protocol.Status
	hello  protocol.Hello
	cred   *trust.Credential
	desk   *admit.Server
	disks  host.Storage
	trust  protocol.Trust
	// probed is when desk last worked.
	probed time.Time
}

// serving is derived at each request, so that it ends even if the steps are held up.
func (v *view) serving() bool { return v.desk != nil && time.Since(v.probed) < probeLasts }

// enter shows how far the first pass has come. Later passes keep showing the last outcome.
func (n *node) enter(step string) {
	if p := &n.progress; p.state == "" || p.err == nil && p.state == protocol.StateStarting {
		p.state, p.step = protocol.StateStarting, step
		n.publish()
		n.reporter.Show(n.view.Load().status)
	}
}

func (n *node) conclude(step string, err error) {
	p := &n.progress
	if err == nil {
		if p.state != protocol.StateJoined {
			*p = progress{state: protocol.StateJoined, since: n.Now()}
		}
	} else {
		code := reason.Of(err).Code
		if !reason.Is(p.err, code) {
			p.since = n.Now()
		}
		p.state, p.step, p.err = protocol.StateStarting, step, err
		if lasted := n.Now().Sub(p.since); lasted >= passingFor || lasted >= blockedAfter && !code.Passing() {
			p.state = protocol.StateBlocked
		}
	}
	n.publish()
	n.reporter.Show(n.view.Load().status)
}

func (n *node) publish() {
	s := protocol.Status{
		Name: n.name, Role: n.role(), State: n.progress.state, Step: n.progress.step, ClusterID: n.clusterID(),
		K3sVersion: n.k3sVersion, DataDisk: n.dataDisk, AllowSD: storageOf(n.manifest, n.own).AllowSD, Key: n.keyID, BootID: n.bootID(),
		Arch: n.manifest.Arch, Revision: n.known.Revision, Trial: n.trialStatus(), Undone: n.membership().Undone,
	}
	if n.online() {
		s.Address, s.Interface = n.link.Addr.Addr().String(), n.link.Name
	}
	if n.progress.err != nil {
		s.Reason = new(protocol.NewProblem(n.progress.err))
	}
	for _, err := range n.warnings() {
		s.Warnings = append(s.Warnings, protocol.NewProblem(err))
	}
	if seen := n.addons.Load(); seen != nil {
		if s.Addons = seen.Addons; seen.warning != nil {
			s.Warnings = append(s.Warnings, protocol.NewProblem(seen.warning))
		}
	}
	hello := protocol.Hello{Name: n.name, Machine: n.machine(), Restored: n.membership().Restored}
	hello.Clock = n.clock.source
	if n.isServer() {
		hello.Trust = n.trustDigest()
	}
	if desk := n.health.desk; desk != nil {
		hello.FreeSlots = max(0, desk.Settings.Servers-len(n.health.seats))
	}
	n.view.Store(&view{
		status: s, hello: hello, cred: n.credential(), disks: n.disks, trust: n.trusted(),
		desk: n.health.desk, probed: n.health.probed,
	})
}

// warnings are the faults that do not stop the node.
func (n *node) warnings() (all []error) {
	if n.contact.split != nil {
		all = append(all, n.contact.split)
	}
	all = append(all, n.tailnet.warnings...)
	all = append(all, n.hostWarnings()...)
	if undone := n.membership().Undone; undone != nil {
		all = append(all, reason.ChangeUndone.Errorf("It was revision %d: %s.", undone.Number, undone.Why))
	} else if n.contact.behind != nil {
		all = append(all, reason.ConfigBehind.Errorf("Cause: %.300v.", n.contact.behind))
	}
	if err := n.health.tokenRefused; err != nil && !n.contact.tokenHeard.IsZero() {
		all = append(all, reason.TokenBehind.Errorf("Cause: %.300v.", err))
	}
	if err := n.health.renewalRefused; err != nil {
		all = append(all, reason.RenewalWaiting.Errorf("Cause: %.300v.", err))
	}
	if err := n.health.restartRefused; err != nil {
		all = append(all, reason.RestartWaiting.Errorf("Cause: %.300v.", err))
	}
	if n.unmoved != nil {
		all = append(all, n.unmoved)
	}
	if n.link.Held {
		all = append(all, reason.AddressHeld.Errorf("It is %s, and the MAC address %s.", n.link.Addr.Addr(), n.link.MAC))
	}
	if desk, have := n.health.desk, len(n.health.seats.Filled()); desk != nil && have < desk.Settings.Servers {
		all = append(all, reason.SlotsEmpty.Errorf("It has %d of %d.", have, desk.Settings.Servers))
	}
	if err := n.packagesErr.Load(); err != nil {
		all = append(all, *err)
	}
	return all
}
