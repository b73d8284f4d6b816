//go:build linux

package firstboot

import (
	"context"
	"fmt"
	"io"

	"golang.org/x/sync/semaphore"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// maxReaders spares a small board's memory, and leaves an operator half of their connections for other calls.
const maxReaders = 4

// serveAccess answers the operator's logs and kubeconfig.
func (n *node) serveAccess(s *protocol.Server) {
	readers := semaphore.NewWeighted(maxReaders)
	protocol.ReadLogs.Handle(s, func(ctx context.Context, _ trust.Holder, q protocol.LogQuery, w io.Writer) error {
		if !readers.TryAcquire(1) {
			return fmt.Errorf("%d others are reading this journal; end one of them", maxReaders)
		}
		defer readers.Release(1)
		// The answer begins now, though a quiet journal may give nothing for hours.
		if _, err := w.Write(nil); err != nil {
			return err
		}
		return n.Journal(ctx, q, w)
	})
	protocol.GrantAccess.Handle(s, with(n.viewDesk, func(ctx context.Context, desk *admit.Server, c trust.Holder, req protocol.AccessRequest) (protocol.Access, error) {
		access, err := desk.GrantAccess(ctx, c, req)
		if err == nil {
			access.VIP = n.viewAddons().VIP
			n.Log.Info("an operator got a kubeconfig", "operator", c.Name)
		}
		return access, err
	}))
}
