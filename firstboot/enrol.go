//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// enrol makes the machine a member. The membership is written last, so after a
// power cut it is all done again, with the same key.
func (n *node) enrol(ctx context.Context) error {
	if n.member == nil {
		if err := n.checkNoDatastore(); err != nil {
			return err
		}
		join := func() error { return n.found(n.image, 0) }
		if n.chosen != nil {
			join = func() error { return n.join(ctx, *n.chosen) }
		}
		if err := join(); err != nil {
			return err
		}
	}
	if err := n.rename(n.cred.Name); err != nil {
		return err
	}
	n.onCard("end the adoption", n.endAdoption())
	if n.card.ClusterID != n.cred.ClusterID {
		n.onCard("note the cluster", n.disks.RememberCluster(n.cred.ClusterID))
	}
	return nil
}

func (n *node) checkNoDatastore() error {
	if n.k3s.HasDatastore() {
		return reason.DataInTheWay.Errorf("/var/lib/rancher/k3s/server holds the datastore of a cluster that this node has no record of.")
	}
	return nil
}

// found makes a cluster with the image's credential, or with the operator's charter.
func (n *node) found(by *trust.Credential, revoked int) error {
	identity, err := by.NewIdentity()
	if err != nil {
		return err
	}
	m, err := n.serverOf(identity)
	if err != nil {
		return err
	}
	if err := errors.Join(n.k3s.Aside(n.Now()).Snapshots(), n.k3s.Tokens().Save(k3s.NewTokens())); err != nil {
		return err
	}
	m.Founding, m.Revoked = true, revoked
	m.Settings = protocol.Settings{Servers: n.manifest.Servers, Join: n.manifest.Join, K3s: k3s.Shared(n.manifest.K3s.Server)}
	if err := n.save(m); err != nil {
		return err
	}
	n.Log.Info("founded a cluster", "id", identity.ID()[:12], "name", n.name)
	return nil
}

// serverOf is the membership of a server that certifies itself.
func (n *node) serverOf(identity *trust.Identity) (state.Member, error) {
	key, err := n.store.Key()
	if err != nil {
		return state.Member{}, err
	}
	chain, err := identity.SignNode(key.Public(), n.name, config.RoleServer)
	return state.Member{Chain: string(chain), Identity: string(identity.PEM()), Address: n.link.Addr.Addr()}, err
}

func (n *node) join(ctx context.Context, server protocol.Peer) error {
	grant, err := n.ask(ctx, server)
	if err != nil {
		return err
	}
	if err := n.accept(grant); err != nil {
		return err
	}
	n.Log.Info("enrolled", "name", n.name, "role", n.cred.Role, "server", server.Holder.Name, "cluster", n.cred.ClusterID[:12])
	return nil
}

// ask gets a grant from a proven server, and checks all of it before any is used.
func (n *node) ask(ctx context.Context, server protocol.Peer) (g protocol.Grant, err error) {
	key, err := n.store.Key()
	if err != nil {
		return g, err
	}
	req := protocol.Enrolment{Name: n.name, Role: n.role()}
	if req.Role == config.RoleInit {
		req.Role = config.RoleServer
	}
	if req.CSR, err = key.Request(server.Holder.ClusterID); err != nil {
		return g, err
	}
	if n.adopting() {
		if req.Proof, err = n.k3s.Kubelet().Prove(req.CSR, req.Role == config.RoleServer); err != nil {
			return g, err
		}
	}
	if g, err = protocol.Enrol.Call(ctx, n.credential(), server, req); err != nil {
		return g, err
	}
	if err := n.checkGrant(g, key, req, server.Holder.ClusterID); err != nil {
		return g, fmt.Errorf("%s gave a bad grant: %w", server.Holder.Name, err)
	}
	return g, n.hearTime(server, g.Time)
}

func (n *node) checkGrant(g protocol.Grant, key trust.Key, req protocol.Enrolment, clusterID string) error {
	cred, err := n.credential().Adopt(key, g.Chain)
	switch {
	case err != nil:
		return err
	case cred.Name != req.Name || cred.ClusterID != clusterID:
		return errors.New("it is for another name or cluster")
	case req.Role != config.RoleAuto && cred.Role != req.Role || cred.IsServer() != (g.Server != nil):
		return errors.New("it is for another role")
	case g.CAHash == "" || !strings.HasPrefix(g.Token, k3s.Secure(g.CAHash, "")) || !strings.HasPrefix(g.URL, "https://"):
		return errors.New("its token does not pin a CA, or it names no server")
	}
	return nil
}

func (n *node) accept(g protocol.Grant) error {
	tokens := k3s.Tokens{Token: g.Token}
	m := state.Member{Chain: string(g.Chain), URL: g.URL, CAHash: g.CAHash, K3sVersion: g.K3sVersion, TokenExpires: g.Expires, Servers: g.Servers}
	// An agent that enrols again is the same node still.
	old := n.membership()
	m.Applied, m.Undone, m.Trust = old.Applied, old.Undone, old.Trust
	if s := g.Server; s != nil {
		tokens.Agent = s.AgentToken
		m.Identity, m.Settings, m.Address, m.Restored = string(s.Identity), s.Settings, n.link.Addr.Addr(), s.Restored
	}
	if n.adopting() {
		m.URL, m.Registered = n.manifest.Adopted().URL, true
		return n.save(m) // its k3s goes on with the server and the tokens that it has
	}
	if g.Server != nil {
		if err := n.k3s.Aside(n.Now()).Snapshots(); err != nil {
			return err
		}
	}
	if err := n.k3s.Tokens().Save(tokens); err != nil {
		return err
	}
	if err := n.store.SaveTime(n.Now()); err != nil {
		return err
	}
	n.contact.vouched = n.Now()
	return n.save(m)
}

// refound founds a cluster in place of those that a charter gives up.
func (n *node) refound(ctx context.Context, f protocol.InitRequest) error {
	charter, err := trust.ParseCredential(f.Credential)
	switch id := n.clusterID(); {
	case err != nil:
		return fmt.Errorf("read the charter: %w", err)
	case charter.KeyFingerprint() != n.credential().KeyFingerprint():
		return trust.ErrForeign
	case id != "" && !charter.Succeeds(id):
		return fmt.Errorf("this machine is of cluster %.12s, which the charter does not give up", id)
	case n.onlyAgent():
		return errOnlyAgent
	case !n.guarded:
		return errNoStorage
	case n.guest():
		return errGuest
	case n.health.desk != nil:
		return errors.New("this machine is a server of a cluster that works")
	case n.checkAddress() != nil:
		return n.checkAddress()
	}
	if n.member != nil {
		if err := n.leave(ctx, "the operator founds another"); err != nil {
			return err
		}
	}
	if err := n.checkNoDatastore(); err != nil {
		return err
	}
	return n.found(charter, f.Revoked)
}
