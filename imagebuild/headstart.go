package imagebuild

import (
	"cmp"
	"context"
	"maps"

	"golang.org/x/sync/errgroup"

	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

// headStart is fetchPrograms, run while the base is still being fetched and unpacked. Only the base
// can tell the architecture, so it works on a guess, and on a copy of the build that can be dropped.
type headStart struct {
	build   build
	cancel  context.CancelFunc
	running errgroup.Group
}

func (h *headStart) stop() {
	h.cancel()
	_ = h.running.Wait()
}

// startPrograms begins the head start, unless a download of the base has.
func (b *build) startPrograms(ctx context.Context) error {
	if b.early != nil {
		return nil
	}
	project, lock := *b.Project, *b.Project.Lock
	lock.K3s.Assets, lock.Tailscale.Assets = maps.Clone(lock.K3s.Assets), maps.Clone(lock.Tailscale.Assets)
	project.Lock = &lock

	h := &headStart{build: build{Options: b.Options, cfg: b.cfg, arch: b.likelyArch(), downloads: b.downloads}}
	h.build.Project, b.early = &project, h
	ctx, h.cancel = context.WithCancel(ctx)
	h.running.Go(func() error { return h.build.fetchPrograms(ctx) })
	return nil
}

// likelyArch is that of a named base, or else one that the project has built for, or else the board's.
func (b *build) likelyArch() string {
	if named, err := b.Board.Base(cmp.Or(b.Base, b.Board.DefaultBase)); err == nil {
		return named.Arch
	}
	for _, arch := range b.Board.Arches {
		if b.Project.Lock.K3s.Assets[k3srelease.AssetName(arch, k3srelease.Binary)] != "" {
			return arch
		}
	}
	return b.Board.Arch
}

// awaitPrograms takes over the result of the head start, or fetches anew if its guess was wrong.
func (b *build) awaitPrograms(ctx context.Context) error {
	early := &b.early.build
	if early.arch != b.arch {
		b.early.stop()
		return b.fetchPrograms(ctx)
	}
	if err := b.early.running.Wait(); err != nil {
		return err
	}
	b.downloads = early.downloads
	b.Project.Lock.K3s, b.Project.Lock.Tailscale = early.Project.Lock.K3s, early.Project.Lock.Tailscale
	b.warn(early.Warnings...)
	return nil
}
