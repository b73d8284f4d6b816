//go:build linux

package update

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/apt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/shutdown"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/provision/bootloader"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// How long a look or a download may take, and how long dpkg may on a slow SD card.
const (
	fetchTimeout   = time.Hour
	installTimeout = 3 * time.Hour
)

const unfitBoot = "the boot files are not fit for a reboot: %w"

// job is one run of the unit.
type job struct {
	record
	host  host.Host
	state *state.Node
	apt   apt.System
}

// Run carries out the request, or else finishes an install that was cut short. The outcome is in the record.
func Run(ctx context.Context, h host.Host) error {
	s, err := state.Read(h)
	if err != nil {
		return err
	}
	asked, last := read(h)
	j := &job{record: last, host: h, state: s, apt: system.Apt(h, s.Manifest.Packages)}
	if asked.ID != "" && asked.ID != last.ID {
		j.request = asked
	} else if !last.Installing {
		return nil
	}
	j.UpdateResult = protocol.UpdateResult{Unfinished: j.Installing || j.Damage != nil}
	if j.Installing {
		j.Packages = last.Packages
	}

	err = j.run(ctx)
	if dpkgFailed := j.Damage != last.Damage; err != nil && j.goingDown(ctx) && !dpkgFailed {
		return err // the record still says what is left to do
	}
	if err != nil {
		h.Log.Error("the update has failed", "error", err)
		j.Failure = explain(err)
	}
	j.Done, j.Boot, j.Ended = true, h.BootID(), h.Now()
	j.Changed, j.Lists = j.apt.Changed(), j.apt.ListsDate(j.Refreshed)
	if !j.Installing {
		err = errors.Join(err, j.apt.DropDownloads())
	}
	return errors.Join(err, write(h, j.record, recordFile, recordCopy))
}

// explain keeps the end of a long text, which is where apt and dpkg say what has failed.
func explain(err error) *protocol.Problem {
	const most = 600
	blocked := *reason.Of(err)
	if blocked.Code == reason.StepFailed {
		blocked.Code = reason.UpdateFailed
	}
	if over := len(blocked.Detail) - most; over > 0 {
		blocked.Detail = "..." + strings.ToValidUTF8(blocked.Detail[over:], "")
	}
	return new(protocol.NewProblem(&blocked))
}

func (j *job) run(ctx context.Context) error {
	fetch, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	unlock, err := j.apt.Lock(fetch)
	if err != nil {
		return fmt.Errorf("wait for the install of the config's packages: %w", err)
	}
	defer unlock()
	// A kernel's scripts would otherwise fail, or write to the bare mount point.
	machine := system.NewMachine(j.host, j.state)
	if err := machine.Recognise(); err != nil {
		return err
	}
	for _, dir := range []string{"/boot", j.state.Manifest.Boot.Dir} {
		if err := machine.Disks().MountBoot(fetch, dir); err != nil {
			return err
		}
	}
	if !j.Install {
		return j.look(fetch)
	}
	resumed := j.Installing
	if !resumed {
		if err := j.prepare(fetch); err != nil {
			return err
		}
	}
	if j.goingDown(ctx) {
		return errors.New("nothing is installed, as the machine is going down")
	}
	// From here on a shutdown waits.
	return j.install(context.WithoutCancel(ctx), resumed)
}

// goingDown is true from the first stage of a shutdown, which may run on a battery, long before systemd stops the unit.
func (j *job) goingDown(ctx context.Context) bool { return ctx.Err() != nil || shutdown.Begun(j.host) }

// look fetches the lists, and finds what an install would do.
func (j *job) look(ctx context.Context) error {
	if err := j.apt.CheckRoom(ctx, nil, ""); err != nil {
		return err
	}
	if err := j.apt.Refresh(ctx); err != nil {
		return reason.UpdateNoMirror.Errorf("%v", err)
	}
	j.Refreshed = j.host.Now()
	return j.plan(ctx)
}

func (j *job) plan(ctx context.Context) error {
	pending, unfinished, err := j.apt.Pending(ctx)
	if err != nil {
		return err
	}
	j.Packages, j.Unfinished, j.Reboot = pending, j.Unfinished || unfinished, j.apt.WhyReboot(pending)
	// What an earlier install has broken, the next may fix.
	if _, err := bootloader.Restore(livefs.Tree(j.host.Root), j.state.Manifest); err != nil && !j.Unfinished {
		return fmt.Errorf(unfitBoot, err)
	}
	return j.apt.CheckRoom(ctx, pending, j.state.Manifest.Boot.Dir)
}

// prepare changes no package.
func (j *job) prepare(ctx context.Context) error {
	if err := j.plan(ctx); err != nil {
		return err
	}
	if err := j.apt.Download(ctx); err != nil {
		return reason.UpdateNoMirror.Errorf("%v", err)
	}
	return nil
}

func (j *job) install(ctx context.Context, resumed bool) error {
	j.Installing = true
	if err := write(j.host, j.record, recordFile, recordCopy); err != nil {
		j.Installing = resumed
		return err
	}
	j.host.Log.Info("installing updates", "packages", len(j.Packages), "resumed", resumed)
	err := j.upgrade(ctx)
	if err != nil {
		j.host.Log.Warn("trying once more, since dpkg may have been killed", "error", err)
		err = j.upgrade(ctx)
	}
	// Also after a failure, since the next boot may come unasked.
	if bootErr := j.restoreBoot(); bootErr != nil {
		err = errors.Join(err, fmt.Errorf(unfitBoot, bootErr))
	}
	// The boot after a power cut may have come between the loss of our arguments and their return.
	running, boot := strings.Fields(j.host.Read("/proc/cmdline")), j.state.Manifest.Boot
	lost := slices.ContainsFunc(boot.KernelArgs, func(arg string) bool { return !slices.Contains(running, arg) })
	if resumed && lost || j.apt.ReplacesKernel(j.Packages) {
		err = errors.Join(err, j.apt.RequireReboot())
	}
	err = errors.Join(err, j.apt.Sync(ctx, "/", "/usr", "/var", "/boot", boot.Dir))

	j.Installing, j.Unfinished, j.Damage, j.Reboot = false, err != nil, nil, j.apt.WhyReboot(nil)
	if err != nil {
		j.Damage = explain(err)
		return err
	}
	j.host.Log.Info("installed updates", "packages", len(j.Packages), "reboot", j.Reboot)
	return nil
}

func (j *job) upgrade(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, installTimeout)
	defer cancel()
	if err := j.apt.Finish(ctx); err != nil {
		j.host.Log.Warn("leaving the rest of dpkg's work to apt", "error", err)
	}
	if j.state.Manifest.InPlace != nil {
		return j.apt.Upgrade(ctx) // its old kernels are its owner's
	}
	if err := j.apt.FinishPurge(ctx); err != nil {
		return err
	}
	if err := j.apt.Upgrade(ctx); err != nil {
		return err
	}
	return j.apt.PurgeOldKernels(ctx)
}

// restoreBoot puts back what packages have rewritten.
func (j *job) restoreBoot() error {
	changes, err := bootloader.Restore(livefs.Tree(j.host.Root), j.state.Manifest)
	if err != nil {
		return err
	}
	for _, c := range changes {
		j.host.Log.Info("putting our settings back", "file", c.Path)
		if err := livefs.Write(j.host.Root, c); err != nil {
			return err
		}
	}
	return j.apt.CheckInitramfs()
}
