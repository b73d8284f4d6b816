//go:build linux

package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
)

// MoveData moves an adopted k3s's data into to, an empty directory on another disk, and reboots. The data keeps its
// path, which volumes name, by a bind mount in fstab. The original is set aside once the copy has been read back.
func MoveData(ctx context.Context, h host.Host, to string, out io.Writer, confirm func() error) error {
	k, err := service.New(h)
	if err != nil {
		return err
	}
	if k.State.Manifest.Adopted() == nil {
		return hint.With(errors.New("this machine was not adopted"),
			"a flashed node's data is on its data disk already")
	}
	from, aside := k.Files.DataDir, k.Files.DataDir+".before-move"
	if err := checkMove(ctx, h, k.State.Manifest.InPlace, to, aside); err != nil {
		return hint.With(fmt.Errorf("nothing was moved: %w", err),
			"name an empty directory on a disk that fstab mounts")
	}
	fmt.Fprintf(out, "This drains the node, copies %s to %s, verifies the copy, and reboots.\n", from, to)
	if err := k.State.Load(); err != nil {
		return err
	}
	if err := confirm(); err != nil {
		return err
	}
	if err := service.MayStopByHand(ctx, k.Files.Etcd(), k.Lock, "a move of its data"); err != nil {
		return fmt.Errorf("nothing was moved: %w", err)
	}
	if err := service.DrainIfRunning(ctx, h, k.Machine.Role(), ""); err != nil {
		return hint.With(err, "nothing was moved; run this again")
	}
	if err := stopAll(ctx, k); err != nil {
		return err
	}
	if err := livefs.CopyTree(ctx, h.Run, h.Path(from), h.Path(to)); err != nil {
		return hint.With(err, "the data is where it was; empty %s, and reboot", to)
	}
	if err := bindAtBoot(h, to, from); err != nil {
		return hint.With(err, "the data is where it was; empty %s, and reboot", to)
	}
	if err := atomicfile.Rename(h.Path(from), h.Path(aside)); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(h.Path(from), 0o755); err != nil {
		return err
	}
	fmt.Fprintf(out, "The data is moved. Delete %s once the node is back.\n", aside)
	return h.Services.Reboot(ctx)
}

func bindAtBoot(h host.Host, source, target string) error {
	fstab, err := h.ReadWhole("/etc/fstab")
	if err != nil {
		return err
	}
	const line = "%s\n%s %s none bind,nofail,x-systemd.requires-mounts-for=%[2]s 0 0\n"
	text := fmt.Appendf(nil, line, strings.TrimSpace(fstab), source, target)
	return h.Write("/etc/fstab", text, 0o644)
}

func checkMove(ctx context.Context, h host.Host, inPlace *manifest.InPlace, to, aside string) error {
	from := inPlace.Adopted.DataDir
	sys, err := blockdev.Read(h.Root)
	if err != nil {
		return err
	}
	atBoot, err := storage.MountsAtBoot(h.Root, sys.Holding(to).Mountpoint)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(h.Path(to))
	switch resolved, _ := sys.Resolve(from); {
	case err != nil:
		return err
	case !filepath.IsAbs(to) || strings.ContainsAny(to+from, " \t\n,\\#"):
		return errors.New("both paths must be absolute, with no space or comma")
	case slices.ContainsFunc(entries, func(e os.DirEntry) bool { return e.Name() != "lost+found" }):
		return fmt.Errorf("%s is not empty", to)
	case resolved != from || len(sys.MountPointsUnder(from)) > 0 || h.Exists(aside):
		return fmt.Errorf("%s is a link, has a mount in it, or has been moved before", from)
	case sys.Holding(to).Mountpoint == sys.Holding(from).Mountpoint:
		return fmt.Errorf("%s is on the filesystem that the data is on", to)
	case !atBoot:
		return fmt.Errorf("%s is not in fstab, so the data would be missing after the reboot",
			sys.Holding(to).Mountpoint)
	}
	size, err := livefs.Size(ctx, h.Path(from))
	return cmp.Or(err, h.Storage(config.Storage{}, "", inPlace).CheckDir(to), livefs.CheckRoom(h.Path(to), size))
}
