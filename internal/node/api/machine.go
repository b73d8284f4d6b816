//go:build linux

package api

import (
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/semaphore"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// maxReaders spares a small board's memory, and leaves an operator half of their connections for other calls.
const maxReaders = 4

// serveMachine answers what any machine does, member or not.
func (s handlers) serveMachine() {
	log := s.host.Log
	protocol.SayHello.Handle(s.Server, func(context.Context, caller, none) (protocol.Hello, error) {
		now := s.node.Snapshot()
		hello := now.Hello
		hello.Serving, hello.Time = now.Serving(), s.host.Now()
		return hello, nil
	})
	protocol.GetStatus.Handle(s.Server, func(context.Context, caller, none) (protocol.Status, error) {
		status := s.node.Snapshot().Status
		status.System = s.node.System()
		return status, nil
	})
	protocol.Identify.Handle(s.Server, func(_ context.Context, by caller, _ none) (protocol.Identified, error) {
		log.Info("an operator has this machine identify itself", "operator", by.Name)
		return s.node.Identify(), nil
	})
	protocol.GetSSH.Handle(s.Server, func(context.Context, caller, none) (protocol.SSH, error) {
		return readSSH(s.host, s.node.Snapshot().User), nil
	})
	protocol.GetHealth.Handle(s.Server, func(ctx context.Context, _ caller, _ none) (protocol.Health, error) {
		return s.node.Health(ctx), nil
	})
	readers := semaphore.NewWeighted(maxReaders)
	readLogs := func(ctx context.Context, _ caller, q protocol.LogQuery, w io.Writer) error {
		if err := q.Check(); err != nil {
			return err
		}
		if !readers.TryAcquire(1) {
			return fmt.Errorf("%d others are reading this journal; end one of them", maxReaders)
		}
		defer readers.Release(1)
		// The answer begins now, though a quiet journal may give nothing for hours.
		if _, err := w.Write(nil); err != nil {
			return err
		}
		return s.host.Journal(ctx, q, w)
	}
	protocol.ReadLogs.Handle(s.Server, readLogs)
	protocol.SelectLogs.Handle(s.Server, readLogs)
	protocol.ReadRedactedLogs.Handle(s.Server,
		func(ctx context.Context, by caller, q protocol.LogQuery, w io.Writer) error {
			return s.withoutSecrets(w, func(w io.Writer) error { return readLogs(ctx, by, q, w) })
		})
	protocol.InitCluster.Handle(s.Server,
		func(ctx context.Context, _ caller, r protocol.InitRequest) (protocol.InitResponse, error) {
			err := s.node.InitCluster(ctx, r)
			return protocol.InitResponse{ClusterID: s.node.Snapshot().Status.ClusterID}, err
		})
	do(s, protocol.Drain, func(ctx context.Context, by caller, _ none) error {
		log.Info("an operator drains this node", "operator", by.Name)
		return s.node.Drain(ctx)
	})
	do(s, protocol.StopK3s, func(ctx context.Context, by caller, _ none) error {
		log.Warn("an operator stops k3s", "operator", by.Name)
		return s.node.StopK3s(ctx)
	})
	do(s, protocol.Leave, func(ctx context.Context, by caller, _ none) error {
		return s.node.Leave(ctx, "the operator "+by.Name+" removes it")
	})
	do(s, protocol.Reboot, func(ctx context.Context, by caller, _ none) error {
		log.Info("an operator reboots this machine", "operator", by.Name)
		return s.node.Reboot(ctx)
	})
}

var errJustStarted = errors.New("the node has only just started; try again")

func (s handlers) serveDisks() {
	type disks = []protocol.Disk
	list := func(e protocol.Endpoint[none, disks], f func(host.Storage, context.Context) (disks, error)) {
		e.Handle(s.Server, func(ctx context.Context, _ caller, _ none) (disks, error) {
			if disks := s.node.Snapshot().Disks; disks != nil {
				return f(disks, ctx)
			}
			return nil, errJustStarted
		})
	}
	list(protocol.ListDisks, host.Storage.Disks)
	list(protocol.ListTargets, host.Storage.Targets)
	list(protocol.ListReplacements, host.Storage.Replacements)
	protocol.MoveData.Handle(s.Server, func(ctx context.Context, by caller, c protocol.Claim) (protocol.Moved, error) {
		s.host.Log.Warn("an operator moves the data to another disk", "operator", by.Name, "disk", c.Disk)
		return s.node.MoveData(ctx, c)
	})
	do(s, protocol.ClaimDisk, func(ctx context.Context, by caller, claim protocol.Claim) error {
		disks := s.node.Snapshot().Disks
		if disks == nil {
			return errJustStarted
		}
		s.host.Log.Warn("an operator claims a disk", "operator", by.Name, "disk", claim.Disk)
		// A format that has begun is finished, even if the operator hangs up.
		return disks.Claim(context.WithoutCancel(ctx), claim.Disk, claim.Fingerprint)
	})
	do(s, protocol.Install, func(ctx context.Context, by caller, claim protocol.Claim) error {
		s.host.Log.Warn("an operator moves the system to another disk", "operator", by.Name, "disk", claim.Disk)
		return s.node.Install(ctx, claim)
	})
}
