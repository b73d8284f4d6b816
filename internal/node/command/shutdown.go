//go:build linux

package command

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/shutdown"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// ShutDownCluster has the node's program lead it, so that it outlasts this command. The power may be about to fail,
// so no lock refuses it, and without that program the command leads by itself.
func ShutDownCluster(ctx context.Context, h host.Host, out io.Writer) error {
	k, err := service.Load(h)
	if err != nil {
		return err
	}
	cred, request := k.State.Credential(), protocol.ClusterShutdown{Force: true}
	if !cred.IsServer() {
		return shutdown.ErrNoServer
	}
	self, err := protocol.GreetSelf(ctx, h.Peers, cred)
	var lines io.ReadCloser
	if err == nil {
		lines, err = protocol.ShutDownCluster.Open(ctx, cred, self, request)
	}
	if err == nil {
		defer lines.Close()
		// A program that has ended before its own machine has heard of the shutdown would not take it up again.
		if err = protocol.CopyLines(out, lines); err == nil || shutdown.Begun(h) {
			return err
		}
	}
	if ctx.Err() != nil {
		return err
	}
	say := func(line string) { fmt.Fprintln(out, line) }
	say("warning: going on without the node's program: " + err.Error())
	ctx = context.WithoutCancel(ctx)
	return errors.Join(shutdown.Begin(h),
		shutdown.Lead(ctx, h, shutdown.Request{ClusterShutdown: request, By: cred.Name, Say: say}),
		h.Services.PowerOff(ctx))
}
