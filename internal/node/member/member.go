//go:build linux

// Package member takes a machine into its cluster, keeps it in touch with the servers, and takes it out again.
package member

import (
	"cmp"
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

// Member holds the owners of this package's state. None of its fields ever changes.
type Member struct {
	*service.K3s
	Election  *Election
	Enrolment *Enrolment
	Contact   *Contact
	// left is called once the machine has left a cluster.
	left func()
}

// New has heard nobody yet.
func New(k *service.K3s, left func()) *Member {
	m := &Member{K3s: k, left: left}
	m.Election, m.Enrolment, m.Contact = &Election{Member: m}, &Enrolment{m}, &Contact{Member: m}
	k.Uplink.Hint = m.Election.hint
	return m
}

// Leave stops k3s and sets the membership aside. The intent is recorded first, so that k3s never starts
// on half a cluster's files. The boot disk still names the cluster, so the machine starts no other.
func (m *Member) Leave(ctx context.Context, why string) error {
	if !m.State.Enrolled() {
		return nil
	}
	if !m.State.Ready() {
		return state.ErrNoStorage
	}
	if m.State.Member().Leaving.IsZero() {
		m.Host.Log.Warn("leaving the cluster, as " + why)
		if err := m.State.Amend(func(record *state.Member) { record.Leaving = m.Host.Now() }); err != nil {
			return err
		}
	}
	if err := m.Unit.StopWorkloads(ctx); err != nil {
		return err
	}
	if err := m.Machine.RememberCluster(); err != nil {
		return err
	}
	aside := m.Files.Aside(m.State.Member().Leaving)
	if err := aside.Cluster(); err != nil {
		return err
	}
	if err := m.State.SetAside(aside.Dir()); err != nil {
		return err
	}
	m.Host.Log.Info("set the cluster's files aside", "in", aside.Dir())
	m.ForgetCluster()
	*m.Contact = Contact{Member: m}
	m.left()
	return nil
}

// Watch checks k3s, and repairs it.
func (m *Member) Watch(ctx context.Context) error {
	if failure := m.Health.Probe(ctx); failure != nil {
		return m.Health.Repair(ctx, failure, func() error {
			if m.State.IsServer() {
				return m.diagnoseServer(ctx, failure)
			}
			return m.diagnoseAgent(ctx)
		})
	}
	if !m.State.Member().Registered {
		m.Contact.checkedIn = time.Time{}
		if err := m.State.Amend(func(record *state.Member) { record.Registered = true }); err != nil {
			return err
		}
	}
	m.Contact.checkInIfDue(ctx)
	return m.Health.RenewCertificates(ctx)
}

// diagnoseServer returns nil if a restart is safe and nothing better is known.
func (m *Member) diagnoseServer(ctx context.Context, failure error) error {
	registered := m.State.Member().Registered
	if apierrors.IsNotFound(failure) && registered {
		// A kubelet registers only when it starts. The new Node may get another range for pods, so none may live on.
		err := m.Unit.StopWorkloads(ctx)
		if err == nil {
			err = m.State.Amend(func(record *state.Member) { record.Registered = false })
		}
		return cmp.Or[error](err, &reason.Blocked{Code: reason.NodeDeleted})
	}
	// Certificates that have run out are renewed only by a start.
	if !m.State.UsesEtcd() || !registered || !m.Files.Kubelet().HasCertificate(m.Host.Now()) {
		return nil
	}
	// The only voter is its own quorum, and an etcd that does not answer is no part of any.
	if voters, _ := m.Files.Etcd().Voters(ctx); len(voters) <= 1 {
		return nil
	}
	// Another server that serves shows that there is a quorum.
	if _, err := m.Contact.peers().FindServer(ctx); err == nil {
		return nil
	}
	err := m.Health.NoQuorum()
	if reason.Is(err, reason.NoQuorum) && m.Files.Etcd().CheckOwn(ctx) == nil {
		return reason.K3sUnhealthy.Errorf("It is not restarted: etcd has a quorum, but no API to give the lock.")
	}
	return err
}

// diagnoseAgent enrols again if that will help. It returns nil if the fault must be this k3s's own.
func (m *Member) diagnoseAgent(ctx context.Context) error {
	server, answer, err := m.Contact.checkInWithAnother(ctx)
	if err != nil {
		m.Health.Excuse()
		return err
	}
	fault := m.agentFault(ctx, answer)
	if fault == "" {
		return nil
	}
	m.Host.Log.Warn("enrolling again", "reason", string(fault))
	grant, err := m.Enrolment.ask(ctx, server)
	if err != nil {
		return err
	}
	if answer.Registered {
		err = m.Unit.Stop(ctx, units.K3sAgent)
	} else {
		err = m.Unit.StopWorkloads(ctx) // the new Node may get another range for its pods
	}
	if err != nil {
		return err
	}
	if err := m.Files.Aside(m.Host.Now()).Agent(); err != nil {
		return err
	}
	if err := m.Enrolment.accept(grant); err != nil {
		return err
	}
	m.Health.StartAfresh()
	return &reason.Blocked{Code: fault}
}

// agentFault is one that a new enrolment repairs, or "".
func (m *Member) agentFault(ctx context.Context, answer protocol.CheckInResponse) reason.Code {
	record := m.State.Member()
	needsToken := !answer.Registered || !m.Files.Kubelet().HasCertificate(answer.Time)
	// With several servers, k3s gets time to turn to another by itself.
	mayMove := m.State.Manifest.Servers == 1 || m.Health.FailingFor() > service.HungAfter/2
	switch {
	case answer.CAHash != record.CAHash:
		return reason.CAChanged
	case record.Registered && !answer.Registered:
		return reason.NodeDeleted
	case needsToken && answer.Time.After(record.TokenExpires), m.Files.Tokens().Read().Token == "":
		return reason.TokenExpired
	case answer.URL != record.URL && mayMove && !m.Contact.serverAt(ctx, record.URL):
		return reason.ServerMoved
	}
	return ""
}
