//go:build linux

// Package member takes a machine into its cluster, keeps it in touch with the servers, and takes it out again.
package member

import (
	"context"

	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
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
