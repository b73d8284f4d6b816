// Package admit is a server's side of enrolment: who may have a name, who gets a
// seat, and which token each is given. Its records are in the Kubernetes API and
// change only by compare-and-swap, so every server decides alike.
package admit

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Server admits nodes on behalf of one running server.
type Server struct {
	Client   *kube.Client
	Identity *trust.Identity
	Settings protocol.Settings
	K3s      k3s.Install
	Etcd     Etcd
	// Address is the server's node address, which is in k3s's certificate.
	Address    netip.Addr
	K3sVersion string
	// Restored is set in a cluster that has been restored.
	Restored *protocol.Restored
	// Revisions are this server's. They come from operators, or have been checked.
	Revisions revision.Store
	// Now is the time of day.
	Now func() time.Time
	// Up reports whether the server of this name answers at an address, whatever its state.
	Up func(ctx context.Context, name string, at netip.Addr) bool
}

func bind(ctx context.Context, client *kube.Client, name, key string, role config.Role, at time.Time) error {
	rec, err := load[nodeRecord](ctx, client, nodeRecordName(name))
	if err != nil {
		return err
	}
	former := rec.Value.Former
	if old := rec.Value.Key; old != "" && old != key && !slices.Contains(former, old) {
		former = append(former, old)
	}
	rec.Value = nodeRecord{Key: key, Role: role, Granted: at, Former: former}
	return rec.swap(ctx, client)
}

// Enrol answers a card that wants to join, or a member that needs a fresh token.
func (d *Server) Enrol(ctx context.Context, caller trust.Holder, req protocol.Enrolment) (g protocol.Grant, err error) {
	key, err := trust.ParseRequest(req.CSR, d.Identity.ID())
	if err != nil {
		return g, err
	}
	who := holder{req.Name, trust.Fingerprint(key)}
	if err := d.permit(caller, who, req.Role); err != nil {
		return g, err
	}
	cluster, err := d.cluster(ctx)
	if err != nil {
		return g, err
	}
	// Every member passes, whatever card it once came with.
	if caller.Kind == trust.KindImage && caller.Generation <= cluster.Revoked {
		return g, reason.Revoked.Errorf("It is of generation %d.", caller.Generation)
	}
	var role config.Role
	if err := retry(ctx, func() (err error) {
		if req.Proof != nil {
			role = req.Role
			return d.adopt(ctx, who, req)
		}
		role, err = d.decide(ctx, who, req.Role)
		return err
	}); err != nil {
		return g, err
	}
	if err := d.letIn(ctx, who.Name); err != nil {
		return g, err
	}
	if g.CheckInResponse, _, err = d.standing(ctx, cluster, who.Name); err != nil {
		return g, err
	}
	if g.Chain, err = d.Identity.SignNode(key, who.Name, role); err != nil {
		return g, err
	}
	if role == config.RoleAgent {
		g.Token, g.Expires, err = d.bootstrapToken(ctx, who.Name, g.CAHash)
		return g, err
	}
	tokens := d.K3s.Tokens().Read()
	g.Token = k3s.Secure(g.CAHash, "server:"+k3s.Password(tokens.Token))
	g.Server = &protocol.ServerGrant{AgentToken: k3s.Password(tokens.Agent), Identity: d.Identity.PEM(), Settings: d.Settings, Restored: d.Restored}
	return g, nil
}

// permit checks a request against the caller's certificate alone.
func (d *Server) permit(caller trust.Holder, who holder, role config.Role) error {
	switch {
	case checkName(who.Name) != nil:
		return checkName(who.Name)
	case !slices.Contains([]config.Role{config.RoleAuto, config.RoleServer, config.RoleAgent}, role):
		return fmt.Errorf("%.20q is no role to enrol in", role)
	case role != config.RoleAgent && !caller.Role.MayServe():
		return errors.New("this credential is good for agents only")
	case caller.Kind == trust.KindNode && caller.ClusterID != d.Identity.ID():
		return reason.OtherCluster.Errorf("The server is of cluster %.12s.", d.Identity.ID())
	case caller.Kind == trust.KindNode && who != holder{caller.Name, caller.KeyID}:
		return errors.New("a member may enrol only as itself")
	}
	return nil
}

func checkName(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 || len(name) > validation.DNS1123LabelMaxLength {
		return fmt.Errorf("%.80q is no valid node name", name)
	}
	return nil
}

// decide gives who its name and role, or records that it waits for the operator.
func (d *Server) decide(ctx context.Context, who holder, wanted config.Role) (config.Role, error) {
	rec, err := load[nodeRecord](ctx, d.Client, nodeRecordName(who.Name))
	if err != nil {
		return "", err
	}
	hold := func(code reason.Code) (config.Role, error) {
		rec.Value.Waiting = &applicant{who.Key, wanted}
		if err := rec.swap(ctx, d.Client); err != nil {
			return "", err
		}
		return "", code.Errorf("Its name is %s and its key %.16s.", who.Name, who.Key)
	}

	role := wanted
	switch {
	case rec.Value.Removed:
		// If it was off at its removal, its k3s has run once more since.
		if rec.Value.Key == who.Key && rec.Value.Waiting == nil {
			if err := d.sweep(ctx, who.Name); err != nil {
				return "", err
			}
		}
		return hold(reason.Removed)
	case rec.Value.Key != who.Key:
		if taken, err := d.taken(ctx, who.Name, rec.Value); err != nil {
			return "", err
		} else if taken {
			return hold(reason.NameTaken)
		}
		switch removed, err := d.wasRemoved(ctx, who.Key); {
		case err != nil:
			return "", err
		case removed:
			return hold(reason.Removed)
		case d.Settings.Join == config.JoinApprove:
			return hold(reason.NeedsApproval)
		}
		rec.Value.Waiting = nil
	case wanted == config.RoleAuto && rec.Value.Role == config.RoleAgent:
		role = config.RoleAgent // its answer was lost, and it gets the same again
	case wanted == config.RoleServer && rec.Value.Role == config.RoleAgent:
		return hold(reason.NeedsApproval)
	}
	if role != config.RoleAgent {
		switch outcome, err := d.seat(ctx, who); {
		case err != nil:
			return "", err
		case outcome == election.Granted:
			role = config.RoleServer
		case outcome == election.Contested:
			return hold(reason.NameTaken)
		case outcome == election.Vacancy:
			return hold(reason.NeedsApproval)
		case role == config.RoleServer:
			return hold(reason.NoSlot)
		default:
			role = config.RoleAgent
		}
	}
	rec.Value.Key, rec.Value.Role, rec.Value.Granted = who.Key, role, d.now()
	return role, rec.swap(ctx, d.Client)
}

// taken reports whether a name is still someone else's. An agent's name is free
// again once its Node has been deleted and its last token has run out; a server's never is.
func (d *Server) taken(ctx context.Context, name string, rec nodeRecord) (bool, error) {
	if rec.Key != "" && (rec.Role != config.RoleAgent || d.Now().Sub(rec.Granted) < tokenLife) {
		return true, nil
	}
	node, err := d.node(ctx, name)
	return node != nil, err
}

// node returns nil for a Node that does not exist.
func (d *Server) node(ctx context.Context, name string) (*corev1.Node, error) {
	node, err := d.Client.Node(ctx, name)
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return node, nil
}

func (d *Server) standing(ctx context.Context, cluster clusterRecord, name string) (protocol.CheckInResponse, *corev1.Node, error) {
	hash, err := d.K3s.CAHash()
	if err != nil {
		return protocol.CheckInResponse{}, nil, err
	}
	node, err := d.node(ctx, name)
	return protocol.CheckInResponse{
		URL: "https://" + netip.AddrPortFrom(d.Address, k3s.Port).String(), CAHash: hash,
		K3sVersion: d.oldestK3s(cluster.Slots), Registered: node != nil, Time: d.Now(), Servers: cluster.Slots.Addresses(),
		Revision: cluster.History.Current,
	}, node, err
}
