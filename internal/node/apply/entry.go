//go:build linux

package apply

import (
	"context"
	"errors"
	"os"
	"path"
	"regexp"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// takenFile names the entry whose settings the boot disk has taken from its image.
const takenFile = paths.BootDiskDir + "/entry"

// FirstBoot gives a flashed machine the settings of its entry under nodes, from the config in its image.
type FirstBoot struct {
	*service.K3s
	failure error
	tried   time.Time
}

func (f *FirstBoot) Warning() error { return service.Warning(reason.HostSettingFailed, f.failure) }

// TakeEntry may end the program, or reboot the machine. It does so once before the machine is a member, and once
// more if its data disk then names another entry. A member deletes the image's config, which has the other
// machines' files, and is changed by `apply` from then on. A failure is only a warning.
func (f *FirstBoot) TakeEntry(ctx context.Context) error {
	if !f.Host.Exists(paths.NodeSettings) || !f.Host.Due(f.tried, retryEvery) {
		return nil
	}
	member := f.State.Enrolled() || f.Loop.Joined()
	if member {
		if err := f.Machine.Identify(ctx); err != nil {
			return err
		}
	}
	taken, entry := f.Host.Read(takenFile), f.Machine.Entry().Key()
	switch cutShort, err := trial.At(f.Host.Root).Read(); {
	case err != nil:
		f.failure = err
	case cutShort != nil && cutShort.Number == 0:
		if f.failure = takeBack(f.Host); f.failure == nil {
			f.Loop.End() // the manifest may be the former one again
		}
	case cutShort != nil:
	case taken != entry && (member || !f.Host.Exists(takenFile)) && f.Host.Exists(provision.ImageConfig):
		f.failure = f.take(ctx, entry)
	case member:
		f.State.BootDisk.Note("delete the other nodes' settings", os.RemoveAll(f.Host.Path(paths.NodeSettings)))
		f.failure, f.tried = nil, f.Host.Monotonic()
	}
	if f.failure != nil {
		f.Host.Log.Warn("cannot take this machine's own settings", "error", f.failure)
		f.tried = f.Host.Monotonic()
	}
	return nil
}

func (f *FirstBoot) take(ctx context.Context, entry string) error {
	h, p := f.Host, planner{f.K3s}
	cfg, err := provision.ReadImageConfig(h.Root)
	if err != nil {
		return err
	}
	spec, err := p.specFor(cfg)
	if err != nil {
		return err
	}
	if spec.Entry.Empty() && !h.Exists(takenFile) {
		return h.Write(takenFile, []byte(entry), 0o644)
	}
	c, err := p.planEntry(ctx, spec, entry)
	if err == nil && c.Reboot {
		// The base's own first boot may be editing the same files, and a reboot would cut it short.
		_ = f.Loop.Await(ctx, "its first boot", commandTimeout, func(ctx context.Context) error {
			_, err := h.Run(ctx, "systemctl", "is-system-running", "--wait")
			return err
		})
		c, err = p.planEntry(ctx, spec, entry)
	}
	if err != nil {
		return err
	}
	if f.Loop.Joined() { // an earlier try has failed
		if err := f.Lock.Take(ctx, "its own settings"); err != nil {
			return err
		}
	}
	if err := f.Loop.Await(ctx, "writing its own settings", planTimeout, func(ctx context.Context) error {
		return writeAtOnce(ctx, h, c.writes)
	}); err != nil {
		return err
	}
	h.Log.Info("has taken its own settings", "entry", entry, "files", len(c.Files), "reboots", c.Reboot)
	f.Loop.End()
	if c.Reboot {
		f.Loop.Reboot(ctx)
		return nil
	}
	return f.Loop.Await(ctx, "restarting services", planTimeout, func(ctx context.Context) error {
		return takeEffect(ctx, h, &c.journal)
	})
}

func (p planner) planEntry(ctx context.Context, spec provision.Spec, entry string) (c change, _ error) {
	result, err := p.planFiles(ctx, spec)
	if err != nil {
		return c, err
	}
	c.Files = livefs.Show(p.Host.Root, result.Changes)
	c.writes = append(result.Changes, plan.Write(takenFile, []byte(entry), ""))
	p.planServices(&c, result.Manifest)
	c.Reboot = c.touches(netconf.ReadAtBoot) || c.touches(readEarly) ||
		c.touches(func(file string) bool { return trial.IsBootFile(result.Manifest.Boot, file) })
	return c, nil
}

// readEarly reports whether the boot has read a file before the node could write it. It sets host settings itself.
func readEarly(file string) bool {
	const dirs = `^(/etc|/lib|/usr/lib|/usr/local/lib)/(udev|(modprobe|modules-load|sysctl|sysusers|tmpfiles)\.d)/`
	return regexp.MustCompile(dirs).MatchString(file) && path.Base(file) != distro.HostFile
}

// writeAtOnce uses a trial without a number for its journal alone, so that a power cut leaves all of the changes or
// none. Nothing could confirm a real one: a new machine may wait for its cluster for days.
func writeAtOnce(ctx context.Context, h host.Host, changes []plan.Change) error {
	disk, j := trial.At(h.Root), &trial.Journal{Boots: []string{h.BootID()}}
	err := disk.Prepare(j, changes)
	if err == nil {
		_, err = disk.Write(changes)
	}
	if err == nil {
		j, err = disk.Confirm()
	}
	if err != nil {
		return errors.Join(err, takeBack(h))
	}
	return disk.Finish(j, func() error {
		var changed []string
		for _, c := range changes {
			changed = append(changed, c.Path)
		}
		return storage.UpdateBootDisk(ctx, storage.Host{Root: h.Root, Run: h.Run, Log: h.Log}, changed)
	})
}

// takeBack ends what writeAtOnce has left.
func takeBack(h host.Host) error {
	disk := trial.At(h.Root)
	j, err := disk.TakeBack("it was cut short")
	if err != nil || j == nil {
		return err
	}
	return disk.Finish(j, func() error { return nil })
}
