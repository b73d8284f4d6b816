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
func (j *job) unitFiles(op plan.Op) (places []place) {
	for _, change := range units.Changes(0) {
		if change.Op == op {
			places = append(places, j.whole(change.Path))
		}
	}
	return places
}

// toolLinks lists kubectl, crictl and ctr, where they are links to k3s.
func (j *job) toolLinks() (places []place) {
	for _, name := range []string{"kubectl", "crictl", "ctr"} {
		link := j.whole(filepath.Join(filepath.Dir(paths.K3sBinary), name))
		if target := j.linkTarget(link.String()); target == paths.K3sBinary || target == filepath.Base(paths.K3sBinary) {
			places = append(places, link)
		}
	}
	return places
}

func (j *job) disableUnits(ctx context.Context) error {
	return j.remove(ctx, j.unitFiles(plan.OpSymlink)...)
}

// uninstall leaves the data disk and the required mounts in place until the next
// boot. Our own binary goes last, so that it is there to be run again.
func (j *job) uninstall(ctx context.Context) error {
	for _, step := range []func(context.Context) error{j.removeTailscale, j.unlockMountPoints, j.unmountBinds, j.removeUnits} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	p := &picker{job: j}
	p.add(j.toolLinks()...)
	p.add(j.whole(paths.K3sBinary), j.whole(filepath.Dir(paths.StagedImages)), j.whole(paths.RunDir), j.whole("/run/motd.d/prole"))
	card := j.whole(paths.CardDir)
	p.addContent(card, card.join(filepath.Base(paths.DataMount)))
	p.add(j.whole(filepath.Dir(paths.Manifest)), j.whole(paths.NodeBinary))
	if p.err != nil {
		return p.err
	}
	return j.remove(ctx, p.places...)
}

// unlockMountPoints clears the flag with which package storage keeps writes off the card.
func (j *job) unlockMountPoints(ctx context.Context) error {
	points := []string{paths.DataMount}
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
		if err := j.underneath(point, clearImmutable); err != nil {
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
		j.atMountPoint(ctx, b.live, unmount)
		table, err := j.mounts()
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
	files := j.unitFiles(plan.OpWrite)
	if err := j.remove(ctx, files...); err != nil {
		return err
	}
	for _, file := range files {
		if strings.HasSuffix(file.base, ".d") {
			j.prune(j.whole(file.base))
		}
	}
	if !j.hasSystemd() {
		return nil
	}
	_, err := j.Run(ctx, "systemctl", "daemon-reload")
	return err
}

// hasSystemd goes by a directory that only a system which systemd has booted has.
func (j *job) hasSystemd() bool { return j.exists("/run/systemd/system") }
