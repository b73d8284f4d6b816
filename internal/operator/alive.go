package operator

import (
	"context"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// transferTimeout bounds the way of a datastore to or from a node.
	transferTimeout = 2 * time.Hour
	// silenceLimit is how long a machine may neither move data nor answer a greeting.
	silenceLimit = 10 * time.Second
)

// transfer runs f, and ends it when p falls silent. A machine that loses its power closes no connection, and TCP takes
// minutes to notice. f reads its data through watched, so that a link too busy for greetings counts as alive.
func (o *Operator) transfer(ctx context.Context, p protocol.Peer,
	f func(ctx context.Context, watched func(io.Reader) io.Reader) error) error {
	ctx, stop := context.WithTimeout(ctx, transferTimeout)
	defer stop()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silent := hint.With(fmt.Errorf("it has not answered for %v", silenceLimit),
		"check its power and its cable, and run this again")
	timer := time.AfterFunc(silenceLimit, func() { cancel(silent) })
	defer timer.Stop()
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		if _, err := protocol.Greet(ctx, o.Network, o.Credential, p.Addr); err == nil {
			timer.Reset(silenceLimit)
		}
	}, time.Second)
	err := f(ctx, func(r io.Reader) io.Reader { return io.TeeReader(r, timerReset{timer}) })
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

type timerReset struct{ *time.Timer }

func (t timerReset) Write(p []byte) (int, error) {
	t.Reset(silenceLimit)
	return len(p), nil
}
