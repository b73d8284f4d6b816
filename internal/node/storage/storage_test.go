//go:build linux

package storage

import (
	"context"
	"errors"
	"testing"

	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestNothingWaitsForALongCheck(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.reboot()
	checking, finish, mounted := make(chan struct{}), make(chan struct{}), make(chan error)
	n.mgr.host.Run = func(ctx context.Context, name string, args ...string) ([]byte, error) {
		if name == "e2fsck" {
			close(checking)
			<-finish
		}
		return n.Run(ctx, name, args...)
	}
	go func() {
		_, err := n.mgr.Mount(t.Context())
		mounted <- err
	}()
	<-checking
	wantCode(t, n.mgr.Guard(), reason.DataDiskMissing)
	wantCode(t, n.mgr.Health(), reason.DataDiskMissing)
	check(t, n.mgr.MountBoot(t.Context(), "/boot/firmware"))
	check(t, n.mgr.RememberCluster("c1"))
	wantCode(t, n.mgr.CheckDir("/srv"), reason.DataOnSD)
	n.listed("sda")
	if err := n.mgr.Release(t.Context()); !errors.Is(err, ErrBusy) {
		t.Errorf("Release gave %v", err)
	}
	close(finish)
	check(t, <-mounted)
	n.wantRecord(BootRecord{Version: 1, ClusterID: "c1", DataUUID: n.UUID("sda")})
	check(t, n.mgr.Release(t.Context()))
}

func TestEveryProgramHasADeadline(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.AddDisk("sda", storagetest.USB)
	run := func(ctx context.Context, name string, args ...string) ([]byte, error) {
		if _, ok := ctx.Deadline(); !ok {
			t.Errorf("%s has no deadline", name)
		}
		return n.Run(ctx, name, args...)
	}
	n.mgr = New(Host{Root: n.Root, Run: run, StartUnit: n.StartUnit, StopUnit: n.StopUnit, Now: n.Now}, n.cfg, n.key)
	n.mustMount()
	check(t, n.mgr.Release(t.Context()))
	for _, program := range []string{"mkfs.ext4", "e2fsck", "mount", "umount"} {
		if n.ran(program) == 0 {
			t.Errorf("%s was not run", program)
		}
	}
}
