//go:build linux

package member

import (
	"cmp"
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

// Watch returns this machine's Node if k3s is healthy, and repairs k3s if not.
func (m *Member) Watch(ctx context.Context) (*corev1.Node, error) {
	node, failure := m.Health.Probe(ctx)
	if failure != nil {
		return nil, m.Health.Repair(ctx, failure, func() error {
			if m.State.IsServer() {
				return m.diagnoseServer(ctx, failure)
			}
			return m.diagnoseAgent(ctx)
		})
	}
	if !m.State.Member().Registered {
		m.Contact.checkedIn = time.Time{}
		if err := m.State.Amend(func(record *state.Member) { record.Registered = true }); err != nil {
			return nil, err
		}
	}
	m.Contact.checkInIfDue(ctx)
	return node, m.Health.RenewCertificates(ctx)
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
	return m.Health.NoQuorum()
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
