//go:build linux

package reset

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/units"
)

// unitFiles lists what package units installs with one kind of change.
func (t *tree) unitFiles(op plan.Op) (places []place) {
	for _, change := range slices.Concat(units.Changes(0), units.JournalChanges()) {
		if change.Op == op {
			places = append(places, t.whole(change.Path))
		}
	}
	return places
}

// toolLinks lists kubectl, crictl and ctr, where they are links to k3s.
func (t *tree) toolLinks() (places []place) {
	for _, name := range []string{"kubectl", "crictl", "ctr"} {
		link := t.whole(filepath.Join(filepath.Dir(paths.K3sBinary), name))
		target := t.linkTarget(link.String())
		if target == paths.K3sBinary || target == filepath.Base(paths.K3sBinary) {
			places = append(places, link)
		}
	}
	return places
}

func (j *job) disableUnits(ctx context.Context) error {
	return j.tree.remove(ctx, j.tree.unitFiles(plan.OpSymlink)...)
}

// removePrograms takes our own binary last, so that it is there to be run again.
func (j *job) removePrograms(ctx context.Context) error {
	p := &picker{tree: j.tree}
	p.add(j.tree.toolLinks()...)
	p.add(j.tree.whole(paths.K3sBinary), j.tree.whole(filepath.Dir(paths.StagedImages)))
	p.add(j.tree.whole(paths.RunDir), j.tree.whole("/run/motd.d/prole"))
	own := j.tree.whole(paths.BootDiskDir)
	p.addContent(own, own.join(filepath.Base(paths.DataMount)))
	p.add(j.tree.whole(filepath.Dir(paths.Manifest)), j.tree.whole(paths.NodeBinary))
	return p.removeAll(ctx)
}

// unlockMountPoints clears the flag with which package storage keeps writes off the boot disk.
func (j *job) unlockMountPoints(ctx context.Context) error {
	points := []string{paths.DataMount, paths.Journal}
	for _, b := range slices.Concat(paths.Binds, j.moved) {
		points = append(points, b.Target)
	}
	for _, required := range j.required {
		if required.Device != "" { // the others are fstab's
			points = append(points, required.Path)
		}
	}
	for _, point := range points {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := j.tree.underneath(point, clearImmutable); err != nil {
			return err
		}
	}
	return nil
}

const immutableFlag = 0x10 // FS_IMMUTABLE_FL

func clearImmutable(d *os.File) error {
	flags, _ := unix.IoctlGetUint32(int(d.Fd()), unix.FS_IOC_GETFLAGS) // a filesystem may have no flags
	if flags&immutableFlag == 0 {
		return nil
	}
	if err := unix.IoctlSetPointerInt(int(d.Fd()), unix.FS_IOC_SETFLAGS, int(flags&^immutableFlag)); err != nil {
		return fmt.Errorf("clear the immutable flag of %s: %w", d.Name(), err)
	}
	return nil
}

// unmountBinds leaves a bind that has a mount under it.
func (j *job) unmountBinds(ctx context.Context) error {
	for _, target := range slices.Backward(slices.Sorted(maps.Keys(j.binds))) {
		if err := ctx.Err(); err != nil {
			return err
		}
		b := j.binds[target]
		if !b.mounted {
			continue
		}
		j.tree.atMountPoint(ctx, b.live, unmount)
		table, err := j.tree.mounts()
		if err != nil {
			return err
		}
		if table.has(b.live) && len(table.under(b.live)) == 0 {
			j.busy = append(j.busy, b.live)
		}
	}
	slices.Sort(j.busy)
	return nil
}

func (j *job) removeUnits(ctx context.Context) error {
	if j.tree.hasSystemd() && j.tree.exists(units.JournalFile) {
		if _, err := j.run(ctx, "systemctl", "stop", units.Journal); err != nil {
			return err
		}
	}
	files := j.tree.unitFiles(plan.OpWrite)
	if err := j.tree.remove(ctx, files...); err != nil {
		return err
	}
	for _, file := range files {
		if strings.HasSuffix(file.base, ".d") {
			j.tree.prune(j.tree.whole(file.base))
		}
	}
	if !j.tree.hasSystemd() {
		return nil
	}
	_, err := j.run(ctx, "systemctl", "daemon-reload")
	return err
}

// tailscaleFiles are those that came with the image. The auth key goes with the manifest.
func (t *tree) tailscaleFiles() []place {
	return []place{t.whole(paths.Tailscale), t.whole(paths.Tailscaled), t.whole(units.TailscaledFile)}
}

// removeTailscale leaves alone a Tailscale that did not come with the image.
func (j *job) removeTailscale(ctx context.Context) error {
	if !j.hasTailscale {
		return nil
	}
	if j.tree.hasSystemd() && j.tree.exists(units.TailscaledFile) {
		if _, err := j.run(ctx, "systemctl", "stop", units.Tailscaled); err != nil {
			return err
		}
	}
	return j.tree.remove(ctx, append(j.tree.tailscaleFiles(), j.onData(paths.TailscaleState))...)
}
