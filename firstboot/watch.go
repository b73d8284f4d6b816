//go:build linux

package firstboot

import (
	"context"
	"errors"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/firstboot/admit"
	"github.com/prole-image/prole-image/firstboot/drain"
	"github.com/prole-image/prole-image/firstboot/k3s"
	"github.com/prole-image/prole-image/internal/kube"
	"github.com/prole-image/prole-image/internal/reason"
	"github.com/prole-image/prole-image/internal/trust"
)

// surveyEvery is how often a server looks for a second cluster.
const surveyEvery = 2 * time.Minute

// health is what the node knows about its running k3s.
type health struct {
	client *kube.Client
	// object is this machine's Node, as of this pass.
	object *corev1.Node
	// desk is set while this server can enrol others.
	desk      *admit.Desk
	freeSeats int
	checkedIn bool

	unwellSince time.Time
	// wasWell tells a k3s that has stopped answering from one that is starting.
	wasWell  bool
	restarts int

	surveyed time.Time
	split    error

	downloadErr error
	downloadAt  time.Time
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
		m := *n.member
		m.Registered, h.checkedIn = true, false
		if err := n.save(m); err != nil {
			return err
		}
	}
	if !h.checkedIn {
		// The node is sound without its role labels, so this is just tried again.
		h.checkedIn = n.checkIn(ctx) == nil
	}
	if n.isServer() && (h.surveyed.IsZero() || n.Now().Sub(h.surveyed) > surveyEvery) {
		h.surveyed, h.split = n.Now(), n.survey(ctx)
	}
	return nil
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
		if h.client, err = kube.Open(n.kubeconfig()); err != nil {
			return err
		}
	}
	if n.isServer() {
		if err := h.client.Ready(ctx); err != nil {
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
	return n.k3s.KubeletKubeconfig()
}

func (n *node) openDesk(ctx context.Context) (err error) {
	h := &n.health
	if h.desk != nil && h.freeSeats == 0 {
		return nil
	}
	desk := &admit.Desk{Client: h.client, Settings: n.member.Settings, K3s: n.k3s, Address: n.link.Addr.Addr(), K3sVersion: n.k3sVersion}
	if desk.Identity, err = trust.ParseIdentity([]byte(n.member.Identity)); err != nil {
		return err
	}
	if h.freeSeats, err = desk.Open(ctx, n.cred.Holder); err != nil {
		return err
	}
	h.desk = desk
	n.publish()
	return nil
}

// roleLabels are the labels that only a server may set.
func (n *node) roleLabels() discovery.Labels {
	roles := map[string]string{}
	if !n.isServer() {
		roles[k3s.RolePrefix+"worker"] = "true"
	}
	for key, value := range n.own.Labels {
		if strings.HasPrefix(key, k3s.RolePrefix) {
			roles[key] = value
		}
	}
	return discovery.Labels{Roles: roles}
}

func (n *node) checkIn(ctx context.Context) (err error) {
	if n.isServer() {
		_, err = n.health.desk.CheckIn(ctx, n.cred.Holder, n.roleLabels())
	} else {
		_, _, err = n.standing(ctx)
	}
	return err
}

// standing asks a proven server how this agent stands, and takes its time.
func (n *node) standing(ctx context.Context) (server discovery.Peer, s discovery.Standing, err error) {
	if server, err = n.findServer(ctx); err != nil {
		return server, s, err
	}
	if s, err = discovery.CheckIn.Call(ctx, n.cred, server, n.roleLabels()); err != nil {
		return server, s, err
	}
	return server, s, n.takeTime(s.Time)
}

// survey compares clocks with the other servers, and reports one that is of another cluster.
func (n *node) survey(ctx context.Context) (split error) {
	for p := range n.peers(ctx, true) {
		switch {
		case !p.Holder.IsServer():
		case p.Holder.ClusterID != n.cred.ClusterID:
			split = reason.TwoClusters.Errorf("This is %.12s; the other is %.12s.", n.cred.ClusterID, p.Holder.ClusterID)
		default:
			_ = n.takeTime(p.Hello.Time) // the next survey tries again
		}
	}
	return split
}

func (n *node) uncordon(ctx context.Context) error {
	return n.drainer(n.health.client).Uncordon(ctx, n.health.object)
}

func (n *node) drainer(client *kube.Client) drain.Node {
	return drain.Node{Client: client, Name: n.cred.Name, BootID: n.bootID(), Log: n.Log}
}
