//go:build linux

package firstboot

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
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// MoveData moves an adopted k3s's data into to, an empty directory on another disk, and reboots. The data keeps its
// path, which volumes name, by a bind mount in fstab. The original is set aside once the copy has been read back.
func MoveData(ctx context.Context, h host.Host, to string, out io.Writer, confirm func() error) error {
	n, err := newNode(h)
	if err != nil {
		return err
	}
	if n.manifest.Adopted() == nil {
		return hint.With(errors.New("this machine was not adopted"), "a flashed node's data is on its data disk already")
	}
	from, aside := n.k3s.DataDir, n.k3s.DataDir+".before-move"
	if err := n.checkMove(ctx, from, to, aside); err != nil {
		return hint.With(fmt.Errorf("nothing was moved: %w", err), "name an empty directory on a disk that fstab mounts")
	}
	fmt.Fprintf(out, "This drains the node, copies %s to %s, verifies the copy, and reboots.\n", from, to)
	if err := n.load(); err != nil {
		return err
	}
	if err := confirm(); err != nil {
		return err
	}
	n.name = n.nodeName()
	if err := n.lockStopByHand(ctx, "a move of its data"); err != nil {
		return fmt.Errorf("nothing was moved: %w", err)
	}
	if err := drainIfRunning(ctx, h, n.role()); err != nil {
		return hint.With(err, "nothing was moved; run this again")
	}
	if err := n.stopAll(ctx); err != nil {
		return err
	}
	if err := livefs.CopyTree(ctx, h.Run, n.path(from), n.path(to)); err != nil {
		return hint.With(err, "the data is where it was; empty %s, and reboot", to)
	}
	if err := n.bindAtBoot(to, from); err != nil {
		return hint.With(err, "the data is where it was; empty %s, and reboot", to)
	}
	if err := atomicfile.Rename(n.path(from), n.path(aside)); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(n.path(from), 0o755); err != nil {
		return err
	}
	fmt.Fprintf(out, "The data is moved. Delete %s once the node is back.\n", aside)
	return h.Services.Reboot(ctx)
}

// bindAtBoot adds a line to fstab.
func (n *node) bindAtBoot(source, target string) error {
	fstab, err := n.readWhole("/etc/fstab")
	if err != nil {
		return err
	}
	const line = "%s\n%s %s none bind,nofail,x-systemd.requires-mounts-for=%[2]s 0 0\n"
	text := fmt.Appendf(nil, line, strings.TrimSpace(fstab), source, target)
	_, err = atomicfile.Write(n.path("/etc/fstab"), text, 0o644)
	return err
}

func (n *node) checkMove(ctx context.Context, from, to, aside string) error {
	sys, err := blockdev.Read(n.Root)
	if err != nil {
		return err
	}
	atBoot, err := storage.MountsAtBoot(n.Root, sys.Holding(to).Mountpoint)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(n.path(to))
	switch resolved, _ := sys.Resolve(from); {
	case err != nil:
		return err
	case !filepath.IsAbs(to) || strings.ContainsAny(to+from, " \t\n,\\#"):
		return errors.New("both paths must be absolute, with no space or comma")
	case slices.ContainsFunc(entries, func(e os.DirEntry) bool { return e.Name() != "lost+found" }):
		return fmt.Errorf("%s is not empty", to)
	case resolved != from || len(sys.MountPointsUnder(from)) > 0 || n.exists(aside):
		return fmt.Errorf("%s is a link, has a mount in it, or has been moved before", from)
	case sys.Holding(to).Mountpoint == sys.Holding(from).Mountpoint:
		return fmt.Errorf("%s is on the filesystem that the data is on", to)
	case !atBoot:
		return fmt.Errorf("%s is not in fstab, so the data would be missing after the reboot", sys.Holding(to).Mountpoint)
	}
	size, err := livefs.Size(ctx, n.path(from))
	return cmp.Or(err, n.Storage(config.Storage{}, "", n.manifest.InPlace).CheckDir(to), livefs.CheckRoom(n.path(to), size))
}
