//go:build linux

package firstboot

import (
	"context"
	"errors"
	"hash/crc32"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/drain"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	// renewWithin is the least time before a certificate's end at which k3s is restarted to renew it.
	// Each node adds up to as much again, so that they take turns. k3s renews from at least 90 days before.
	renewWithin = 30 * 24 * time.Hour
	renewEvery  = 24 * time.Hour
	// renewRetry is the pause after a restart has been refused.
	renewRetry = 5 * time.Minute
)

// health is what the node knows about its running k3s.
type health struct {
	client *kube.Client
	// object is this machine's Node, as of this pass.
	object *corev1.Node
	// desk is set while this server can enrol others. probed is when it last worked, by the monotonic clock.
	desk   *admit.Server
	probed time.Time
	seats  election.Slots
	// accessEnded is the trustDigest that the API has been brought in line with. A restored datastore has not.
	accessEnded string

	unwellSince time.Time
	// wasWell tells a k3s that has stopped answering from one that is starting.
	wasWell  bool
	restarts int

	// watched is true if the last pass came as far as k3s, so that the next would start a k3s that is stopped now.
	watched bool
	// unlocked is true once the lock on stops is known not to be left over from this server's last.
	unlocked bool
	// undone is true from the undoing of a change until k3s runs with its former config.
	undone bool

	certificatesSeen time.Time
	// These say why k3s could not be restarted when that was last due.
	renewalRefused, tokenRefused, restartRefused error
	restartAsked                                 time.Time

	downloadErr error
	downloadAt  time.Time
	restoreErr  error
	restoreAt   time.Time
}

// disconnect drops the client, since k3s writes new certificates at each start.
func (h *health) disconnect() {
	if h.client != nil {
		h.client.Close()
	}
	h.client, h.desk = nil, nil
}

// watch judges k3s by whether the API answers for this node, and mends it if not.
func (n *node) watch(ctx context.Context) error {
	h := &n.health
	err := n.probe(ctx)
	if err != nil {
		if !apierrors.IsNotFound(err) && !errors.Is(err, errNotVoting) && !errors.Is(err, errSilent) {
			h.disconnect()
		}
		if h.unwellSince.IsZero() {
			h.unwellSince = n.Now()
		}
		return n.mend(ctx, err)
	}
	h.unwellSince, h.restarts, h.wasWell = time.Time{}, 0, true
	if !n.member.Registered {
		n.contact.checkedIn = time.Time{}
		if err := n.amend(func(m *state.Member) { m.Registered = true }); err != nil {
			return err
		}
	}
	// The node is sound without its role labels, so a failure is just tried again.
	if n.due(n.contact.checkedIn, checkInEvery) && n.checkIn(ctx) == nil {
		n.contact.checkedIn = n.Now()
	}
	return n.renew(ctx)
}

// renew restarts a k3s that has run so long that its certificates near their end. Containers run on meanwhile.
func (n *node) renew(ctx context.Context) error {
	h, every := &n.health, renewEvery
	if h.renewalRefused != nil {
		every = renewRetry
	}
	if !n.due(h.certificatesSeen, every) {
		return nil
	}
	h.certificatesSeen, h.renewalRefused = n.Now(), nil
	turn := time.Duration(crc32.ChecksumIEEE([]byte(n.name))%30) * renewEvery
	if ends := n.k3s.FirstExpiry(); ends.IsZero() || ends.Sub(n.Now()) > renewWithin+turn {
		return nil
	}
	h.renewalRefused = n.lockStop(ctx, "new certificates")
	if h.renewalRefused != nil {
		return nil //nolint:nilerr // it is a warning
	}
	n.Log.Info("renewing k3s's certificates")
	if err := n.launch(ctx); err != nil {
		return err
	}
	return &reason.Blocked{Code: reason.K3sStarting}
}

// Faults that the API reports, and so are none of the connection's.
var (
	errNotVoting = errors.New("this server is not a voting member of etcd")
	errSilent    = errors.New("the kubelet has stopped reporting")
)

// probe asks as the kubelet on an agent, which has no other rights, and as the administrator on a server.
func (n *node) probe(ctx context.Context) (err error) {
	h := &n.health
	if h.client == nil {
		if h.client, err = kube.Open(n.kubeconfig(), n.HTTP); err != nil {
			return err
		}
	}
	if n.isServer() {
		if err := h.client.Ready(ctx); err != nil {
			return err
		}
		if err := n.settleRotation(ctx); err != nil {
			return err
		}
		if err := n.openDesk(ctx); err != nil {
			return err
		}
	}
	if h.object, err = h.client.Node(ctx, n.name); err != nil {
		return err
	}
	if n.usesEtcd() && !kube.Holds(h.object, admit.Voter) {
		return errNotVoting
	}
	// A Node that says it is not Ready, as without a pod network, is not helped by a restart.
	if kube.Condition(h.object, corev1.NodeReady) == corev1.ConditionUnknown {
		return errSilent
	}
	return nil
}

func (n *node) kubeconfig() string {
	if n.isServer() {
		return n.k3s.AdminKubeconfig()
	}
	return n.k3s.Kubelet().Kubeconfig()
}

func (n *node) openDesk(ctx context.Context) (err error) {
	h := &n.health
	desk := &admit.Server{Client: h.client, Settings: n.member.Settings, K3s: n.k3s, Address: n.link.Addr.Addr(), K3sVersion: n.k3sVersion,
		Etcd: n.k3s.Etcd(), Now: n.Now, Restored: n.member.Restored, Revisions: n.store.Revisions()}
	if h.desk != nil {
		desk.Identity = h.desk.Identity
	} else if desk.Identity, err = trust.ParseIdentity([]byte(n.member.Identity)); err != nil {
		return err
	}
	cred := n.cred
	desk.Up = func(ctx context.Context, name string, at netip.Addr) bool {
		p, err := protocol.Greet(ctx, n.Peers, cred, netip.AddrPortFrom(at, protocol.Port))
		return err == nil && p.Holder.IsServer() && p.Holder.ClusterID == cred.ClusterID && p.Holder.Name == name
	}
	seats, err := desk.Open(ctx, cred.Holder, n.member.Revoked)
	if err != nil {
		return err
	}
	h.desk, h.seats, h.probed = desk, seats, time.Now()
	n.publish()
	if err := n.endAccess(ctx); err != nil {
		return err
	}
	return n.heed(protocol.CheckInResponse{Servers: seats.Addresses()}, nil)
}

func (n *node) uncordon(ctx context.Context) error {
	return n.drainer(n.health.client).Uncordon(ctx, n.health.object)
}

func (n *node) drainer(client *kube.Client) drain.Node {
	return drain.Node{Client: client, Name: n.nodeName(), BootID: n.bootID(), Log: n.Log}
}
