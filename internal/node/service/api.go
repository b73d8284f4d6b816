//go:build linux

package service

import (
	"context"
	"errors"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// refuseRemovedEvery is for a removal by an older server, and a policy that was deleted. Ours writes the policy itself.
const refuseRemovedEvery = 5 * time.Minute

// Faults that the API reports, and so are none of the connection's.
var (
	errNotVoting = errors.New("this server is not a voting member of etcd")
	errSilent    = errors.New("the kubelet has stopped reporting")
)

type API struct {
	*K3s
	client *kube.Client
	// own is this machine's Node, if the last probe has got it.
	own *corev1.Node
	// server is set while this one can enrol others, with identity as its key. probed is when it last worked.
	server   *admit.Server
	identity string
	probed   time.Time
	slots    election.Slots
	// asked is true once this pass has come as far as k3s. watched says the same of the last pass,
	// so that the next would start a k3s that is stopped now.
	asked, watched bool
	// rejoined is true from leaving a cluster until the Node in the next has no cordon.
	rejoined bool
	// accessEnded is the TrustDigest that the API has been brought in line with. A restored datastore has not.
	accessEnded    string
	refusedRemoved time.Time
}

// Admit is nil unless this is a server whose API answered the last probe.
func (a *API) Admit() *admit.Server { return a.server }

// Own returns the client, and the Node as of the last probe, which nobody may change. That is nil unless it has passed.
func (a *API) Own() (*kube.Client, *corev1.Node) { return a.client, a.own }

// Probed is when Admit last worked, by the process's own clock.
func (a *API) Probed() time.Time { return a.probed }

// FreeSlots is how many more servers the cluster wants, as far as this one can tell.
func (a *API) FreeSlots() int {
	if a.server == nil {
		return 0
	}
	return max(0, a.server.Settings.Servers-len(a.slots))
}

func (a *API) warning() error {
	if have := len(a.slots.Filled()); a.server != nil && have < a.server.Settings.Servers {
		return reason.SlotsEmpty.Errorf("It has %d of %d.", have, a.server.Settings.Servers)
	}
	return nil
}

// Disconnect drops the client, since k3s writes new certificates at each start. A server says so at once.
func (a *API) Disconnect() {
	if a.client != nil {
		a.client.Close()
	}
	served := a.server != nil
	a.client, a.own, a.server = nil, nil, nil
	if served {
		a.Loop.Publish()
	}
}

// EndPass keeps what a probe has learned from outliving a pass that ended before it.
func (a *API) EndPass() {
	a.asked, a.watched = false, a.asked
	if !a.watched {
		a.Disconnect()
	}
}

// probe reads this machine's Node. It asks as the kubelet on an agent, which has no other rights.
func (a *API) probe(ctx context.Context) (err error) {
	a.asked = true
	if a.client == nil {
		kubeconfig := a.Files.Kubelet().Kubeconfig()
		if a.State.IsServer() {
			kubeconfig = a.Files.AdminKubeconfig()
		}
		a.client, err = kube.Open(kubeconfig, a.Host.HTTP)
	}
	if err == nil && a.State.IsServer() {
		err = a.serve(ctx)
	}
	if err != nil {
		return err
	}
	node, err := a.client.Node(ctx, a.Machine.Name())
	a.own = nil
	if err == nil {
		a.own = node
	}
	switch {
	case err != nil:
		return err
	case a.State.UsesEtcd() && !kube.Holds(node, admit.Voter):
		return errNotVoting
	// A Node that says it is not Ready, as without a pod network, is not helped by a restart.
	case kube.Condition(node, corev1.NodeReady) == corev1.ConditionUnknown:
		return errSilent
	}
	return nil
}

// serve lets this server enrol others, if its API is ready.
func (a *API) serve(ctx context.Context) (err error) {
	if err := a.client.Ready(ctx); err != nil {
		return err
	}
	if err := a.Token.settle(ctx); err != nil {
		return err
	}
	member, self, peers := a.State.Member(), a.State.Credential(), a.Host.Peers
	server := &admit.Server{
		Client: a.client, Settings: member.Settings, K3s: a.Files, Etcd: a.Files.Etcd(), Now: a.Host.Now,
		Address: a.Uplink.Address(), K3sVersion: a.Binary.version,
		Restored: member.Restored, Rejoining: member.Rejoining, Revisions: a.State.Store.Revisions(),
		Up: func(ctx context.Context, name string, at netip.Addr) bool {
			return name != "" && uplink.ServerAt(ctx, peers, self, at) == name
		},
	}
	if a.server != nil && a.identity == member.Identity {
		server.Identity = a.server.Identity
	} else {
		server.Identity, err = trust.ParseIdentity([]byte(member.Identity))
	}
	if err != nil {
		return err
	}
	slots, err := server.Open(ctx, self.Holder, member.Revoked)
	if err != nil {
		return err
	}
	a.server, a.identity, a.slots, a.probed = server, member.Identity, slots, time.Now()
	a.Loop.Publish()
	if err := a.EndAccess(ctx); err != nil {
		return err
	}
	return a.State.RememberSlots(slots)
}

// KeyChanged has a server sign with the cluster key that it has just taken.
func (a *API) KeyChanged(ctx context.Context) error {
	if a.server == nil {
		return nil
	}
	err := a.serve(ctx)
	if err != nil {
		a.Disconnect()
	}
	return err
}

// EndAccess takes from the API the rights of operators who have none here, and of removed nodes.
func (a *API) EndAccess(ctx context.Context) error {
	if a.server == nil {
		return nil
	}
	if digest := a.State.TrustDigest(); digest != a.accessEnded {
		if err := a.server.EndAccess(ctx, a.State.Trust().RevokedOperators); err != nil {
			return err
		}
		a.accessEnded = digest
	}
	if a.Host.Due(a.refusedRemoved, refuseRemovedEvery) {
		a.refusedRemoved = a.Host.Monotonic()
		if err := admit.RefuseRemoved(ctx, a.client); err != nil {
			a.Host.Log.Warn("cannot shut removed nodes out", "error", err)
		}
	}
	return nil
}
