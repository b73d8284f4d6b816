//go:build linux

package api

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func (s handlers) serveShutdown() {
	type progress = protocol.ShutdownProgress
	log := s.host.Log
	protocol.PowerOff.Handle(s.Server,
		func(ctx context.Context, by caller, r protocol.PowerOffRequest) (progress, error) {
			if r.DryRun {
				return progress{}, nil
			}
			log.Warn("an operator powers this machine off", "operator", by.Name)
			return s.node.PowerOff(ctx)
		})
	protocol.ShutDownCluster.Handle(s.Server,
		func(ctx context.Context, by caller, r protocol.ClusterShutdown, w io.Writer) error {
			if by.Kind != trust.KindOperator && by.KeyID != s.node.Snapshot().Credential.KeyID {
				return errors.New("a member may ask only itself")
			}
			return relay(w, func(say func(string)) error { return s.node.LeadShutdown(ctx, by.Name, r, say) })
		})
	protocol.FollowShutdown.Handle(s.Server,
		func(_ context.Context, by caller, stage protocol.ShutdownStage) (progress, error) {
			switch {
			case !by.IsServer() || by.ClusterID != s.node.Snapshot().Status.ClusterID:
				return progress{}, errors.New("only a server of this machine's cluster may shut it down")
			case stage < protocol.StageCordoned:
				return progress{}, errors.New("the request names no stage")
			}
			return s.node.FollowShutdown(stage), nil
		})
	protocol.ReadSnapshot.Handle(s.Server, func(_ context.Context, by caller, _ none, w io.Writer) error {
		log.Warn("an operator takes the snapshot of the last shutdown", "operator", by.Name)
		protocol.HangUpAfter(w, stalledAfter)
		err := sendFile(w, s.files.Scratch(state.ShutdownSnapshot))
		if errors.Is(err, fs.ErrNotExist) {
			return errors.New("it has no snapshot from a shutdown; each server keeps its own, on its data disk")
		}
		return err
	})
}

// relay writes what run says, and never holds run up, though the caller may have lost its power and take nothing.
func relay(w io.Writer, run func(say func(string)) error) (err error) {
	lines := make(chan string, 1024)
	go func() {
		defer close(lines)
		err = run(func(line string) {
			select {
			case lines <- line:
			default:
			}
		})
	}()
	_, _ = w.Write(nil) // the answer begins
	for line := range lines {
		fmt.Fprintln(w, line)
	}
	return err
}
