//go:build linux

package firstboot

import (
	"context"
	"errors"
	"io"
	"net/netip"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func (n *node) takeHandover(h *trust.Handover) error {
	cred, _, err := h.Node(n.cred)
	if err != nil {
		return err
	}
	m := *n.member
	m.Chain, m.Trust.Handover = string(cred.Chain()), h
	if n.isServer() {
		identity, err := trust.ParseIdentity([]byte(m.Identity))
		if err == nil {
			identity, err = h.Identity(identity)
		}
		if err != nil {
			return err
		}
		m.Identity = string(identity.PEM())
		if n.health.desk != nil {
			desk := *n.health.desk
			desk.Identity, n.health.desk = identity, &desk
		}
	}
	if err := n.save(m); err != nil {
		return err
	}
	n.Log.Warn("has the cluster key", "fingerprint", cred.KeyFingerprint()[:16])
	return n.trustOntoCard()
}

// trustOntoCard gives the card what the data disk knows.
func (n *node) trustOntoCard() error {
	if h := n.membership().Trust.Handover; h != nil && n.cred.Follows(n.image) {
		_, image, err := h.Node(n.cred)
		if err != nil {
			return err
		}
		_, err = atomicfile.Write(n.path(paths.Credential), image.PEM(), 0o600)
		n.onCard("save the new image credential", err)
		if err == nil {
			n.image = image
		}
	}
	return n.revoke()
}

func (n *node) replaceKey(ctx context.Context, h *trust.Handover) error {
	if !n.isServer() || !n.guarded {
		return errNoStorage
	}
	cred, _, err := h.Node(n.cred)
	if err == nil && !cred.Follows(n.cred) {
		err = errors.New("the new key does not name the one that this cluster has")
	}
	if err == nil {
		err = n.takeHandover(h)
	}
	if err != nil {
		return err
	}
	return n.endAccess(ctx)
}

// ReplaceKey is for root on a server whose cluster key is lost. It writes a new one to out, and then has the cluster take it.
func ReplaceKey(ctx context.Context, h host.Host, out io.Writer) error {
	n, err := newNode(h)
	if err == nil {
		err = n.load()
	}
	if err != nil {
		return err
	}
	if !n.isServer() {
		return hint.With(errors.New("this machine is not a server"), "run it on one")
	}
	self, err := protocol.Greet(ctx, n.Peers, n.cred, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), protocol.Port))
	var identity protocol.IdentityKey
	if err == nil {
		identity, err = protocol.GetIdentity.Call(ctx, n.cred, self, protocol.None{})
	}
	if err != nil {
		return hint.With(err, "this server must be up; see `prole-firstboot status`")
	}
	key, err := n.cred.NextKey()
	if err != nil {
		return err
	}
	handover, err := key.Handover(n.cred.IdentityKey(), n.cred.Replaces, identity.Generation)
	if err != nil {
		return err
	}
	if _, err := out.Write(key.PEM()); err != nil {
		return err
	}
	_, err = protocol.ReplaceKey.Call(ctx, n.cred, self, *handover)
	return err
}
