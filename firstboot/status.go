//go:build linux

package firstboot

import (
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/firstboot/admit"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
)

// How long a state must last before it counts as blocked, so that a normal
// boot raises no alarm and writes nothing to the card.
const (
	blockedAfter = 10 * time.Second
	passingFor   = 5 * time.Minute
)

// progress is the outcome of the latest pass.
type progress struct {
	state discovery.State
	step  string
	// err is nil during the first pass, and once the node has joined.
	err   error
	since time.Time
}

// view is the node as other goroutines see it. It is never changed once published.
type view struct {
	status discovery.Status
	hello  discovery.Hello
	cred   *trust.Credential
	desk   *admit.Desk
	disks  Storage
}

// enter shows how far the first pass has come. Later passes keep showing the last outcome.
func (n *node) enter(step string) {
	if p := &n.progress; p.state == "" || p.err == nil && p.state == discovery.StateStarting {
		p.state, p.step = discovery.StateStarting, step
		n.publish()
		n.reporter.Show(n.view.Load().status)
	}
}

func (n *node) conclude(step string, err error) {
	p := &n.progress
	if err == nil {
		*p = progress{state: discovery.StateJoined}
	} else {
		code := reason.Of(err).Code
		if !reason.Is(p.err, code) {
			p.since = n.Now()
		}
		p.state, p.step, p.err = discovery.StateStarting, step, err
		if lasted := n.Now().Sub(p.since); lasted >= passingFor || lasted >= blockedAfter && !code.Passing() {
			p.state = discovery.StateBlocked
		}
	}
	n.publish()
	n.reporter.Show(n.view.Load().status)
}

func (n *node) publish() {
	s := discovery.Status{
		Name: n.name, Role: n.role(), State: n.progress.state, Step: n.progress.step, ClusterID: n.clusterID(),
		K3sVersion: n.k3sVersion, DataDisk: n.data.Device, AllowSD: n.storageConfig().AllowSD, Key: n.keyID,
	}
	if n.online() {
		s.Address, s.Interface = n.link.Addr.Addr().String(), n.link.Name
	}
	if n.progress.err != nil {
		s.Reason = new(discovery.NewProblem(n.progress.err))
	}
	if n.health.split != nil {
		s.Warnings = append(s.Warnings, discovery.NewProblem(n.health.split))
	}
	if err := n.packagesErr.Load(); err != nil {
		s.Warnings = append(s.Warnings, discovery.NewProblem(*err))
	}
	n.view.Store(&view{
		status: s, cred: n.credential(), desk: n.health.desk, disks: n.disks,
		hello: discovery.Hello{Name: n.name, Machine: n.machine(), Serving: n.health.desk != nil, FreeSeats: n.health.freeSeats},
	})
}
