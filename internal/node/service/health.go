//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/shared/reason"
)

// How long k3s may fail before something is done.
const (
	DiagnoseAfter = 10 * time.Second
	// HungAfter doubles with each restart that does not help.
	HungAfter = 2 * time.Minute
	// A first start unpacks k3s and imports images, which on a Pi takes minutes.
	startTimeout  = 15 * time.Minute
	quorumTimeout = 5 * time.Minute
	maxBackoff    = time.Hour
	// exitsRecent is how long an exit of k3s explains why it does not answer.
	exitsRecent = 2 * time.Minute
)

const (
	// renewWithin is the least time before a certificate's end at which k3s is restarted to renew it.
	// Each node adds up to as much again, so that they take turns. k3s renews from at least 90 days before.
	renewWithin = 30 * 24 * time.Hour
	renewEvery  = 24 * time.Hour
	// renewRetry is the pause after a restart has been refused.
	renewRetry = 5 * time.Minute
)

// Health goes by whether the API answers for this node, and restarts a k3s for which it does not.
type Health struct {
	*K3s
	failingSince time.Time
	// wasHealthy tells a k3s that has stopped answering from one that is starting.
	wasHealthy bool
	restarts   int

	certificatesSeen time.Time
	renewalRefused   error
}

// Probe returns why k3s is unhealthy.
func (h *Health) Probe(ctx context.Context) error {
	err := h.API.probe(ctx)
	if err == nil {
		h.failingSince, h.restarts, h.wasHealthy = time.Time{}, 0, true
		h.Datastore.forgetFailedRecovery()
		return nil
	}
	if !apierrors.IsNotFound(err) && !errors.Is(err, errNotVoting) && !errors.Is(err, errSilent) {
		h.API.Disconnect()
	}
	h.failingSince = cmp.Or(h.failingSince, h.Host.Monotonic())
	return err
}

// Watch is for a cluster that has no server of ours to ask what is wrong, so it repairs nothing.
func (h *Health) Watch(ctx context.Context) error {
	switch err := h.Probe(ctx); {
	case err == nil:
		return h.RenewCertificates(ctx)
	case h.wasHealthy:
		return h.explainExits(ctx, reason.K3sUnhealthy)
	}
	return h.explainExits(ctx, reason.K3sStarting)
}

// FailingFor is how long Probe has failed since k3s was last started.
func (h *Health) FailingFor() time.Duration { return h.Host.Since(h.failingSince) }

// Excuse keeps the failure so far from counting against k3s, as during an outage of the servers.
func (h *Health) Excuse() { h.failingSince = h.Host.Monotonic().Add(-DiagnoseAfter) }

// StartAfresh gives k3s the time of a first start.
func (h *Health) StartAfresh() { h.wasHealthy, h.restarts = false, 0 }

// NoQuorum is the reason for a server that hears no other. After a power cut of them all, those are starting too.
func (h *Health) NoQuorum() error {
	if !h.wasHealthy && h.FailingFor() < quorumTimeout {
		return &reason.Blocked{Code: reason.K3sStarting}
	}
	return &reason.Blocked{Code: reason.NoQuorum}
}

// Repair deals with a Probe that has failed with cause, and returns the reason to report. diagnose returns nil if
// a restart is safe and nothing better is known. It acts on what a proven server or etcd says, never on a log line.
func (h *Health) Repair(ctx context.Context, cause error, diagnose func() error) error {
	failing := h.FailingFor()
	switch unit, err := h.Host.Services.State(ctx, h.Unit.Name()); {
	case err != nil:
		return err
	case failing < DiagnoseAfter:
		return &reason.Blocked{Code: reason.K3sStarting}
	// systemd restarts a k3s that fails by itself, so "failed" too is the end of a stop.
	case unit.Stopped():
		return reason.K3sStopped.Errorf("The unit is %s.", h.Unit.Name())
	}
	if err := diagnose(); err != nil {
		return err
	}
	timeout, code := min(HungAfter<<min(h.restarts, 8), maxBackoff), reason.K3sUnhealthy
	if !h.wasHealthy && h.restarts == 0 {
		timeout, code = startTimeout, reason.K3sStarting
	}
	if failing < timeout {
		return h.explainExits(ctx, code)
	}
	if h.Lock.needed(ctx) {
		if err := h.Lock.Take(ctx, "a restart of k3s"); err != nil {
			return code.Errorf("It is not restarted: %v.", err)
		}
	}
	h.Host.Log.Warn("k3s does not answer", "for", failing.Round(time.Second), "error", cause)
	h.restarts++
	return cmp.Or[error](h.restart(ctx), &reason.Blocked{Code: code})
}

func (h *Health) restart(ctx context.Context) error {
	if rotation, open := h.Files.Tokens().Rotation(); open {
		return h.Token.tryOther(ctx, rotation)
	}
	if err := h.Binary.provide(ctx, true); err != nil {
		return err
	}
	return h.Unit.launch(ctx)
}

// explainExits returns code, unless k3s keeps exiting. Then its own error says more.
func (h *Health) explainExits(ctx context.Context, code reason.Code) error {
	switch exits := h.Files.RecentExits(ctx, h.Unit.Name(), min(h.FailingFor(), exitsRecent)); {
	case exits.Last == "":
		return &reason.Blocked{Code: code}
	// One exit is common, as when a server joins while another does.
	case exits.Count == 1:
		return code.Errorf("It has exited with: %s", exits.Last)
	default:
		return reason.K3sFailed.Errorf("Its error: %s", exits.Last)
	}
}

// RenewCertificates restarts a k3s that has run so long that they near their end. Containers run on meanwhile.
func (h *Health) RenewCertificates(ctx context.Context) error {
	every := renewEvery
	if h.renewalRefused != nil {
		every = renewRetry
	}
	if !h.Host.Due(h.certificatesSeen, every) {
		return nil
	}
	h.certificatesSeen, h.renewalRefused = h.Host.Monotonic(), nil
	early := time.Duration(crc32.ChecksumIEEE([]byte(h.Machine.Name()))%30) * renewEvery
	if ends := h.Files.FirstExpiry(); ends.IsZero() || ends.Sub(h.Host.Now()) > renewWithin+early {
		return nil
	}
	h.renewalRefused = h.Lock.Take(ctx, "new certificates")
	if h.renewalRefused != nil {
		return nil //nolint:nilerr // it is a warning
	}
	h.Host.Log.Info("renewing k3s's certificates")
	return cmp.Or[error](h.Unit.launch(ctx), &reason.Blocked{Code: reason.K3sStarting})
}
