//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"net/netip"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// How long k3s may fail before something is done.
const (
	diagnoseAfter = 10 * time.Second
	// hungAfter doubles with each restart that does not help.
	hungAfter = 2 * time.Minute
	// A first start unpacks k3s and imports images, which on a Pi takes minutes.
	startingPatience = 15 * time.Minute
	quorumPatience   = 5 * time.Minute
	maxBackoff       = time.Hour
	// exitsRecent is how long an exit of k3s explains why it does not answer.
	exitsRecent = 2 * time.Minute
)

// mend decides what to do about a k3s that fails with cause, and returns the state to report.
// It acts on what a proven server or etcd says and on files, never on a log line.
func (n *node) mend(ctx context.Context, cause error) error {
	h := &n.health
	unwell := n.Now().Sub(h.unwellSince)
	unit, err := n.Services.State(ctx, k3s.Unit(n.cred.Role))
	switch {
	case err != nil:
		return err
	// systemd restarts a k3s that fails by itself, so "failed" too is the end of a stop.
	case unit.Stopped() && unwell >= diagnoseAfter:
		return reason.K3sStopped.Errorf("The unit is %s.", k3s.Unit(n.cred.Role))
	case unwell < diagnoseAfter:
		return &reason.Blocked{Code: reason.K3sStarting}
	}

	if n.isServer() {
		err = n.diagnoseServer(ctx, cause)
	} else {
		err = n.diagnoseAgent(ctx, unwell)
	}
	if err != nil {
		return err
	}

	patience, code := min(hungAfter<<min(h.restarts, 8), maxBackoff), reason.K3sUnhealthy
	if !h.wasWell && h.restarts == 0 {
		patience, code = startingPatience, reason.K3sStarting
	}
	if unwell >= patience {
		if n.othersCountOnIt(ctx) {
			if err := n.lockStop(ctx, "a restart of k3s"); err != nil {
				return code.Errorf("It is not restarted: %v.", err)
			}
		}
		n.Log.Warn("k3s does not answer", "for", unwell.Round(time.Second), "error", cause)
		h.restarts++
		if tried, err := n.tryOtherToken(ctx); tried {
			return cmp.Or[error](err, &reason.Blocked{Code: code})
		}
		if err := n.provideBinary(ctx, true); err != nil {
			return err
		}
		if err := n.launch(ctx); err != nil {
			return err
		}
	}
	return n.explainExits(ctx, code)
}

// othersCountOnIt reports whether a failing server may still vote for a cluster that works: with only its kubelet
// silent, or only its API server hung.
func (n *node) othersCountOnIt(ctx context.Context) bool {
	if n.health.desk != nil {
		return true
	}
	if !n.usesEtcd() || n.k3s.Etcd().CheckOwn(ctx) != nil {
		return false
	}
	_, err := n.findServer(ctx)
	return err == nil
}

// explainExits returns code, unless k3s keeps exiting. Then its own error says more.
func (n *node) explainExits(ctx context.Context, code reason.Code) error {
	within := min(n.Now().Sub(n.health.unwellSince), exitsRecent)
	switch exits := n.k3s.RecentExits(ctx, k3s.Unit(n.role()), within); {
	case exits.Last == "":
		return &reason.Blocked{Code: code}
	// One exit is common, as when a server joins while another does.
	case exits.Count == 1:
		return code.Errorf("It has exited with: %s", exits.Last)
	default:
		return reason.K3sFailed.Errorf("Its error: %s", exits.Last)
	}
}

// diagnoseServer returns nil if a restart is safe and nothing better is known.
func (n *node) diagnoseServer(ctx context.Context, cause error) error {
	if apierrors.IsNotFound(cause) && n.member.Registered {
		// A kubelet registers only when it starts. The new Node may get another range for its pods, so none may live on.
		n.health.disconnect()
		if err := n.stopWorkloads(ctx); err != nil {
			return err
		}
		if err := n.amend(func(m *state.Member) { m.Registered = false }); err != nil {
			return err
		}
		return &reason.Blocked{Code: reason.NodeDeleted}
	}
	// Certificates that have run out are renewed only by a start.
	if !n.usesEtcd() || !n.member.Registered || !n.k3s.Kubelet().HasCertificate(n.Now()) {
		return nil
	}
	// The only voter is its own quorum, and an etcd that does not answer is no part of any.
	if voters, _ := n.k3s.Etcd().Voters(ctx); len(voters) <= 1 {
		return nil
	}
	// Another server that serves shows that there is a quorum.
	if _, err := n.findServer(ctx); err == nil {
		return nil
	}
	// After a power cut of them all, the others are starting too.
	if !n.health.wasWell && n.Now().Sub(n.health.unwellSince) < quorumPatience {
		return &reason.Blocked{Code: reason.K3sStarting}
	}
	return &reason.Blocked{Code: reason.NoQuorum}
}

// diagnoseAgent enrols again if that will help. It returns nil if the cluster
// is sound and the fault must be this k3s's own.
func (n *node) diagnoseAgent(ctx context.Context, unwell time.Duration) error {
	server, s, err := n.standing(ctx)
	if err != nil {
		n.health.unwellSince = n.Now().Add(-diagnoseAfter) // a server's outage does not count against k3s here
		return err
	}
	needsToken := !s.Registered || !n.k3s.Kubelet().HasCertificate(s.Time)
	var fault reason.Code
	switch {
	case s.CAHash != n.member.CAHash:
		fault = reason.CAChanged
	case n.member.Registered && !s.Registered:
		fault = reason.NodeDeleted
	case needsToken && s.Time.After(n.member.TokenExpires), n.k3s.Tokens().Read().Token == "":
		fault = reason.TokenExpired
	// With several servers, k3s gets time to turn to another by itself.
	case s.URL != n.member.URL && (n.manifest.Servers == 1 || unwell > hungAfter/2) && !n.serverAt(ctx, n.member.URL):
		fault = reason.ServerMoved
	default:
		return nil
	}

	n.Log.Warn("enrolling again", "reason", string(fault))
	grant, err := n.ask(ctx, server)
	if err != nil {
		return err
	}
	if s.Registered {
		err = n.stop(ctx, k3s.Unit(n.cred.Role))
	} else {
		err = n.stopWorkloads(ctx) // the new Node may get another range for its pods
	}
	if err != nil {
		return err
	}
	if err := n.k3s.Aside(n.Now()).Agent(); err != nil {
		return err
	}
	if err := n.accept(grant); err != nil {
		return err
	}
	n.health.wasWell, n.health.restarts = false, 0
	return &reason.Blocked{Code: fault}
}

// serverAt reports whether a server of this cluster is still at the address in url.
func (n *node) serverAt(ctx context.Context, url string) bool {
	addr, err := netip.ParseAddrPort(strings.TrimPrefix(url, "https://"))
	if err != nil {
		return false
	}
	p, err := protocol.Greet(ctx, n.Peers, n.cred, netip.AddrPortFrom(addr.Addr(), protocol.Port))
	return err == nil && p.Holder.IsServer() && p.Holder.ClusterID == n.cred.ClusterID
}
