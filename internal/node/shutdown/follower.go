//go:build linux

package shutdown

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// follower is a leader's view of one machine.
type follower struct {
	peer protocol.Peer

	mu      sync.Mutex
	allowed protocol.ShutdownStage
	seen    seen
	// untold are the warnings that the leader has not passed on yet.
	untold []string
}

type seen struct {
	protocol.ShutdownProgress
	heard time.Time
	// gone is set while it is not waited for.
	gone bool
}

func (f *follower) name() string { return f.peer.Hello.Name }

// call keeps telling the machine how far it may go, until it is off.
func (f *follower) call(ctx context.Context, self *trust.Credential) {
	for more := true; more; more = f.look().Done < protocol.StageOff && sleep(ctx, callEvery) {
		f.mu.Lock()
		allowed := f.allowed
		f.mu.Unlock()
		f.note(protocol.FollowShutdown.CallWithin(ctx, goneAfter/3, self, f.peer, allowed))
	}
}

func (f *follower) note(progress protocol.ShutdownProgress, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	refused := protocol.Refused(err) || errors.Is(err, protocol.ErrUnknownCall)
	switch {
	case err == nil:
		protocol.Scrub(&progress)
		f.untold = append(f.untold, progress.Warnings[min(len(f.seen.Warnings), len(progress.Warnings)):]...)
		f.seen = seen{ShutdownProgress: progress, heard: time.Now()}
	case !f.seen.gone && (refused || time.Since(f.seen.heard) > goneAfter):
		f.seen.gone, f.untold = true, append(f.untold, fmt.Sprintf("going on without it: %.300v", err))
	}
}

func (f *follower) allow(stage protocol.ShutdownStage) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.allowed = stage
}

func (f *follower) look() seen {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.seen
}

// news takes the warnings that are untold.
func (f *follower) news() (warnings []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	warnings, f.untold = f.untold, nil
	return warnings
}
