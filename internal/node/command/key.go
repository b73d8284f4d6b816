//go:build linux

package command

import (
	"context"
	"errors"
	"io"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// ReplaceKey is for a server whose cluster key is lost. It writes a new one to out, and then has the cluster take it.
func ReplaceKey(ctx context.Context, h host.Host, out io.Writer) error {
	k, err := service.Load(h)
	if err != nil {
		return err
	}
	cred := k.State.Credential()
	if !cred.IsServer() {
		return hint.With(errors.New("this machine is not a server"), "run it on one")
	}
	self, err := protocol.GreetSelf(ctx, h.Peers, cred)
	var identity protocol.IdentityKey
	if err == nil {
		identity, err = protocol.GetIdentity.Call(ctx, cred, self, protocol.None{})
	}
	if err != nil {
		return hint.With(err, "this server must be up; see `prole-firstboot status`")
	}
	key, err := cred.NextKey()
	if err != nil {
		return err
	}
	handover, err := key.Handover(cred.IdentityKey(), cred.Replaces, identity.Generation)
	if err != nil {
		return err
	}
	if _, err := out.Write(key.PEM()); err != nil {
		return err
	}
	_, err = protocol.ReplaceKey.Call(ctx, cred, self, *handover)
	return err
}
