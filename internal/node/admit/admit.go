// Package admit is a server's side of enrolment: who may have a name, who gets a
// slot, and which token each is given. Its records are in the Kubernetes API and
// change only by compare-and-swap, so every server decides alike.
package admit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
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
	// Rejoining are the keys of the servers that keep their slots through that, if it was a recovery.
	Rejoining []string
	// Revisions are this server's. They come from operators, or have been checked.
	Revisions revision.Store
	Now       func() time.Time
	// Up reports whether the server of this name answers at an address, whatever its state.
	Up func(ctx context.Context, name string, at netip.Addr) bool
}

// Enrol answers a machine that wants to join, or a member that needs a fresh token.
func (s *Server) Enrol(ctx context.Context, caller trust.Holder, req protocol.Enrolment) (protocol.Grant, error) {
	var g protocol.Grant
	key, err := trust.ParseRequest(req.CSR, s.Identity.ID())
	if err != nil {
		return g, err
	}
	who := holder{req.Name, trust.Fingerprint(key)}
	if err := s.permit(caller, who, req.Role); err != nil {
		return g, err
	}
	cluster, err := loadCluster(ctx, s.Client)
	if err != nil {
		return g, err
	}
	// Every member passes, whatever image it once came with.
	if caller.Kind == trust.KindImage && caller.Generation <= cluster.Revoked {
		return g, reason.Revoked.Errorf("It is of generation %d.", caller.Generation)
	}
	role := req.Role
	if err := kube.Retry(func() (err error) {
		if req.Proof != nil {
			return s.adopt(ctx, who, req)
		}
		role, err = s.decide(ctx, who, req.Role)
		return err
	}); err != nil {
		return g, err
	}
	if err := letIn(ctx, s.Client, who.Name); err != nil {
		return g, err
	}
	// A member asks again as its k3s is not let in, which may be for the password of the name's former holder.
	if caller.Kind == trust.KindNode {
		if err := s.Client.Delete(ctx, passwordRef(who.Name)); err != nil {
			return g, err
		}
	}
	g.CheckInResponse, _, err = s.describe(ctx, cluster, who.Name)
	if err != nil {
		return g, err
	}
	g.Chain, err = s.Identity.SignNode(key, who.Name, role)
	if err != nil {
		return g, err
	}
	if role == config.RoleAgent {
		g.Expires = s.now().Add(tokenLife)
		token, err := bootstrapToken(ctx, s.Client, who.Name, g.Expires)
		g.Token = k3s.Secure(g.CAHash, token)
		return g, err
	}
	tokens := s.K3s.Tokens().Read()
	g.Token = k3s.Secure(g.CAHash, "server:"+k3s.Password(tokens.Token))
	g.Server = &protocol.ServerGrant{
		AgentToken: k3s.Password(tokens.Agent), Identity: s.Identity.PEM(), Settings: s.Settings, Restored: s.Restored,
	}
	return g, nil
}

// permit checks a request against the caller's certificate alone.
func (s *Server) permit(caller trust.Holder, who holder, role config.Role) error {
	switch {
	case checkName(who.Name) != nil:
		return checkName(who.Name)
	case !slices.Contains([]config.Role{config.RoleAuto, config.RoleServer, config.RoleAgent}, role):
		return fmt.Errorf("%.20q is no role to enrol in", role)
	case role != config.RoleAgent && !caller.Role.MayServe():
		return errors.New("this credential is good for agents only")
	case caller.Kind == trust.KindNode && caller.ClusterID != s.Identity.ID():
		return reason.OtherCluster.Errorf("The server is of cluster %.12s.", s.Identity.ID())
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
func (s *Server) decide(ctx context.Context, who holder, wanted config.Role) (config.Role, error) {
	rec, err := loadNode(ctx, s.Client, who.Name)
	if err != nil {
		return "", err
	}
	hold := func(code reason.Code) (config.Role, error) {
		rec.Value.Waiting = &applicant{who.Key, wanted}
		if err := rec.Swap(ctx); err != nil {
			return "", err
		}
		return "", code.Errorf("Its name is %s and its key %.16s.", who.Name, who.Key)
	}

	role := wanted
	switch {
	case rec.Value.Removed:
		// If it was off at its removal, its k3s has run once more since.
		if rec.Value.Key == who.Key && rec.Value.Waiting == nil {
			if err := sweep(ctx, s.Client, who.Name); err != nil {
				return "", err
			}
		}
		return hold(reason.Removed)
	case rec.Value.Key != who.Key:
		if taken, err := taken(ctx, s.Client, who.Name, rec.Value, s.Now()); err != nil {
			return "", err
		} else if taken {
			return hold(reason.NameTaken)
		}
		switch removed, err := wasRemoved(ctx, s.Client, who.Key); {
		case err != nil:
			return "", err
		case removed:
			return hold(reason.Removed)
		case s.Settings.Join == config.JoinApprove:
			return hold(reason.NeedsApproval)
		}
		rec.Value.Waiting = nil
	case wanted == config.RoleAuto && rec.Value.Role == config.RoleAgent:
		role = config.RoleAgent // its answer was lost, and it gets the same again
	case wanted == config.RoleServer && rec.Value.Role == config.RoleAgent:
		return hold(reason.NeedsApproval)
	}
	if role != config.RoleAgent {
		outcome, err := s.claimSlot(ctx, who)
		switch {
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
	rec.Value.Key, rec.Value.Role, rec.Value.Granted = who.Key, role, s.now()
	return role, rec.Swap(ctx)
}

// taken reports whether a name is still someone else's. An agent's name is free
// again once its Node has been deleted and its last token has run out; a server's never is.
func taken(ctx context.Context, client *kube.Client, name string, rec nodeRecord, now time.Time) (bool, error) {
	if rec.Key != "" && (rec.Role != config.RoleAgent || now.Sub(rec.Granted) < tokenLife) {
		return true, nil
	}
	node, err := findNode(ctx, client, name)
	return node != nil, err
}

// Revoke ends image credentials on every server. Nothing brings one back.
func (s *Server) Revoke(ctx context.Context, asked protocol.Revocation) (protocol.Revocation, error) {
	cluster, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		c.Revoked = max(c.Revoked, asked.Generation)
		return nil
	})
	return protocol.Revocation{Generation: cluster.Revoked}, err
}

func (s *Server) now() time.Time { return s.Now().UTC().Truncate(time.Second) }

// tokenLife is enough for a Pi to unpack k3s and fetch its certificates.
const tokenLife = 15 * time.Minute

// tokenLabel names the node that a token was made for.
const tokenLabel = "prole-image/node"

// bootstrapToken does what `k3s token create` does.
func bootstrapToken(ctx context.Context, client *kube.Client, node string, expires time.Time) (string, error) {
	text := strings.ToLower(rand.Text())
	id, secret := text[:6], text[6:22]
	object := &corev1.Secret{Type: corev1.SecretTypeBootstrapToken, StringData: map[string]string{
		"token-id":                       id,
		"token-secret":                   secret,
		"expiration":                     expires.Format(time.RFC3339),
		"usage-bootstrap-authentication": "true",
		"usage-bootstrap-signing":        "true",
		"auth-extra-groups":              "system:bootstrappers:k3s:default-node-token",
		"description":                    "prole-image: enrolment of " + node,
	}}
	object.Name, object.Labels = "bootstrap-token-"+id, map[string]string{tokenLabel: node}
	if err := client.CreateSecret(ctx, object); err != nil {
		return "", fmt.Errorf("create a bootstrap token: %w", err)
	}
	return id + "." + secret, nil
}

func endTokens(ctx context.Context, client *kube.Client, name string) error {
	tokens := kube.System("secrets", "")
	tokens.Selector = tokenLabel + "=" + name
	return client.Delete(ctx, tokens)
}
