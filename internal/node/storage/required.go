//go:build linux

package storage

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/unit"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// mountTimeout bounds one attempt at a mount that depends on a server or on systemd.
const mountTimeout = 10 * time.Second

// mountAllRequired mounts storage.mounts, parents first.
func (m *mounter) mountAllRequired(ctx context.Context) error {
	byPath := func(a, b config.Mount) int { return cmp.Compare(a.Path, b.Path) }
	for _, required := range slices.SortedFunc(slices.Values(m.host.cfg.Mounts), byPath) {
		if err := m.mountRequired(ctx, required); err != nil {
			return err
		}
	}
	return nil
}

// FindRequired reports a required mount that has no disk, or no line in fstab. It mounts nothing, and so cannot check a
// server's share.
func (m *Manager) FindRequired(ctx context.Context) error {
	if len(m.host.cfg.Mounts) == 0 {
		return nil
	}
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	const orOwn = "or give the machine its own storage under nodes"
	disks, err := m.prober.survey(ctx, sys)
	for _, required := range m.host.cfg.Mounts {
		atBoot, readErr := MountsAtBoot(m.host.Root, required.Path)
		err = cmp.Or(err, readErr)
		switch _, mounted := sys.MountedAt(required.Path); {
		case mounted || err != nil:
		case required.Device == "" && !atBoot:
			return fmt.Errorf("storage.mounts requires %s, which this machine does not mount; add it to its fstab, %s",
				required.Path, orOwn)
		case isLocal(required.Device) && len(find(sys, disks, required.Device)) == 0:
			return fmt.Errorf("storage.mounts requires %s, which this machine lacks; plug it in, %s",
				required.Device, orOwn)
		}
	}
	return err
}

// mountRequired also replaces a mount whose disk was pulled.
func (m *mounter) mountRequired(ctx context.Context, required config.Mount) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	if _, ok := sys.MountedAt(required.Path); ok {
		if !dead(sys, required.Path) {
			return nil
		}
		if err := m.host.unmount(ctx, required.Path); err != nil {
			return err
		}
	}
	switch {
	case required.Device == "":
		return m.host.startMountUnit(ctx, required.Path, mountTimeout)
	case isLocal(required.Device):
		return m.mountLocal(ctx, sys, required)
	}
	return m.mountNetwork(ctx, required)
}

func isLocal(device string) bool {
	return slices.ContainsFunc([]string{"/dev/", "LABEL=", "UUID=", "PARTLABEL=", "PARTUUID="},
		func(prefix string) bool { return strings.HasPrefix(device, prefix) })
}

// startMountUnit has systemd try fstab's line again, which it does not do by itself after a failure.
func (m *machine) startMountUnit(ctx context.Context, path string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := m.StartUnit(ctx, unit.UnitNamePathEscape(path)+".mount"); err != nil {
		m.Log.Debug("systemd did not mount a required path", "path", path, "error", err)
		return reason.MountMissing.Errorf("Nothing is mounted at %s.", path)
	}
	return nil
}

func (m *mounter) mountLocal(ctx context.Context, sys *blockdev.System, required config.Mount) error {
	disks, err := m.prober.survey(ctx, sys)
	if err != nil {
		return err
	}
	found := find(sys, disks, required.Device)
	if len(found) == 0 {
		return reason.MountMissing.Errorf("Waiting for %s, to mount at %s.", required.Device, required.Path)
	}
	if len(found) > 1 {
		return reason.MountMissing.Errorf("%s each match %s; unplug all but one.", volumeNames(found), required.Device)
	}
	v := found[0]
	if err := m.guard.checkMedia(sys, required.Path, sys.FollowDevice(v.Device)); err != nil {
		return err
	}
	writable := !v.ReadOnly() && !slices.Contains(strings.Split(required.Options, ","), "ro")
	if writable && len(sys.MountPointsOf(v.Device)) == 0 {
		if err := m.unlessRefused(v, func() error { return m.fsck(ctx, v) }); err != nil {
			return reason.MountMissing.Errorf("%s cannot be mounted. %s", required.Path, reason.Of(err).Detail)
		}
	}
	if err := m.host.prepareMountPoint(ctx, required.Path); err != nil {
		return err
	}
	return m.mountAs(ctx, required, m.host.path(v.Path()))
}

func (m *mounter) mountNetwork(ctx context.Context, required config.Mount) error {
	ctx, cancel := context.WithTimeout(ctx, mountTimeout)
	defer cancel()
	if err := m.host.prepareMountPoint(ctx, required.Path); err != nil {
		return err
	}
	if strings.HasPrefix(required.Device, "//") {
		required.Type = cmp.Or(required.Type, "cifs")
	}
	required.Type = cmp.Or(required.Type, "nfs")
	// _netdev has systemd unmount it while the network is still up.
	own := "_netdev"
	if strings.HasPrefix(required.Type, "nfs") {
		own += ",retry=0" // or mount.nfs goes on trying for two minutes
	}
	required.Options = strings.TrimSuffix(own+","+required.Options, ",")
	return m.mountAs(ctx, required, required.Device)
}

func (m *mounter) mountAs(ctx context.Context, required config.Mount, source string) error {
	options := cmp.Or(required.Options, "defaults")
	if err := m.host.mountApart(ctx, cmp.Or(required.Type, "auto"), options, source, required.Path); err != nil {
		// The options may hold a password, and the detail is shown to anyone.
		why := strings.ReplaceAll(err.Error(), options, "...")
		return reason.MountMissing.Errorf("Mounting %s at %s failed: %s.", required.Device, required.Path, why)
	}
	m.host.Log.Info("mounted", "device", required.Device, "path", required.Path)
	return nil
}
