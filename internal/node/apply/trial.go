//go:build linux

package apply

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

const (
	// commandTimeout is above systemd's own for the restart of a unit.
	commandTimeout = 3 * time.Minute
	// noSuchUnit is an exit status of systemctl.
	noSuchUnit = 5
	// watchFor is how long the node must stay healthy with a change that is not quiet.
	watchFor = 15 * time.Second
)

func thisBoot(h host.Host) trial.Boot {
	return trial.Boot{ID: h.BootID(), Cmdline: strings.Fields(h.Read("/proc/cmdline"))}
}

// try writes a change. If this process has read any of it, it ends, so that the next runs with the change.
func (r *Revisions) try(ctx context.Context, c change) error {
	h, j, onPi := r.Host, &c.journal, len(r.State.Manifest.Boot.CmdlineFiles) > 0
	switch {
	case len(c.Lacks) > 0:
		return errors.New("a file of the revision is missing")
	case c.Empty():
		return r.record(ctx, j)
	}
	_, failing := r.setup.Result()
	j.Failing, j.WasReady = slices.AppendSeq([]string{}, maps.Keys(failing)), r.ready()
	var written *trial.Journal
	if err := r.Loop.Await(ctx, "writing a change", planTimeout, func(ctx context.Context) (err error) {
		written, err = write(ctx, h, c, onPi)
		return err
	}); err != nil {
		return err
	}
	h.Log.Info("trying a change", "revision", j.Number, "files", len(c.Files), "for", j.Timeout)
	r.trial, r.passedAt = written, time.Time{}
	if !j.Quiet || len(c.Cluster) > 0 || c.touchesUnder(path.Dir(paths.Manifest)+"/") {
		r.Loop.End()
	}
	if j.Reboot {
		r.Loop.Reboot(ctx)
		return nil
	}
	// A manager that restarts may cut the operator off before the answer; it then looks for the node.
	r.Loop.Publish()
	if err := r.takeEffect(ctx, j); err != nil && ctx.Err() == nil {
		r.takeBack(ctx, fmt.Sprintf("a service has not taken its new files: %.300v", err))
	}
	return ctx.Err()
}

// ready is as of the last probe.
func (r *Revisions) ready() bool {
	_, node := r.API.Own()
	return node != nil && kube.Holds(node, corev1.NodeReady)
}

// healthy reports whether the change that is on trial may be confirmed.
func (r *Revisions) healthy() bool {
	j := r.trial
	if j.State != trial.Trying || r.Loop.Ending() || !j.Runs(thisBoot(r.Host)) || r.passedAt.IsZero() {
		return false
	}
	watched := r.Loop.Settled() && r.Host.Due(r.passedAt, watchFor)
	return (watched || j.Quiet && r.Loop.Joined()) && (r.ready() || !j.WasReady)
}

// follow ends each good pass of a trial. A package or host setting that fails undoes an operator's change.
// With nobody to tell, the node keeps the rest of the revision, and warns.
func (r *Revisions) follow(ctx context.Context) {
	j := r.trial
	if !j.Open() {
		return
	}
	done, failed := r.setup.Result()
	for _, setting := range slices.Sorted(maps.Keys(failed)) {
		if !j.Unattended && j.Failing != nil && !slices.Contains(j.Failing, setting) {
			r.takeBack(ctx, "a setting is not in force. "+failed[setting].Error())
			return
		}
	}
	if done && r.passedAt.IsZero() {
		r.passedAt = r.Host.Monotonic()
		r.Loop.WakeAfter(watchFor)
	}
	if j.Unattended && r.healthy() {
		r.State.BootDisk.Note("confirm a change", r.Confirm(ctx, j.Number))
	}
}

// write leaves the files as they were if it fails.
func write(ctx context.Context, h host.Host, c change, onPi bool) (written *trial.Journal, _ error) {
	disk := trial.At(h.Root)
	c.journal.Boots = []string{h.BootID()}
	if err := disk.Prepare(&c.journal, c.writes); err != nil {
		return nil, err
	}
	err := h.Services.Launch(ctx, units.Undo)
	if err == nil {
		written, err = disk.Write(c.writes)
	}
	if err == nil && c.journal.OneBoot && onPi {
		err = h.Write(trial.PiRebootFile, []byte(trial.PiRebootArgument), 0o644)
	}
	if err != nil {
		_, undoErr := disk.TakeBack(fmt.Sprintf("it could not be written: %.300v", err))
		return nil, errors.Join(err, undoErr)
	}
	return written, nil
}

func (r *Revisions) takeEffect(ctx context.Context, j *trial.Journal) error {
	return r.Loop.Await(ctx, "restarting services", planTimeout, func(ctx context.Context) error {
		return takeEffect(ctx, r.Host, j)
	})
}

// takeEffect has services read the files as they now are. It goes on past one that fails.
func takeEffect(ctx context.Context, h host.Host, j *trial.Journal) (failed error) {
	for _, command := range j.Commands {
		ctx, cancel := context.WithTimeout(ctx, commandTimeout)
		_, err := h.Run(ctx, command[0], command[1:]...)
		cancel()
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != noSuchUnit {
			failed = errors.Join(failed, err)
		}
	}
	if !j.RestartK3s {
		return failed
	}
	return errors.Join(failed, service.RestartLater(h))
}

// Undo watches a change that is on trial, and takes it back unless it is confirmed in time. It
// is run from the node binary as that was before the change, and reads none of the changed files.
func Undo(ctx context.Context, h host.Host) error {
	disk := trial.At(h.Root)
	why, err := disk.Watch(ctx, thisBoot(h), h.Monotonic)
	if why == "" {
		return err
	}
	j, err := disk.TakeBack(why)
	if err != nil || j == nil || j.State != trial.Undone {
		return err
	}
	h.Log.Warn("undid a change", "revision", j.Number, "as", why)
	if j.Reboot && j.Runs(thisBoot(h)) {
		return h.Services.Reboot(ctx)
	}
	return errors.Join(takeEffect(ctx, h, j), h.Services.Launch(ctx, units.Firstboot))
}

// UndoNewProgram takes back a change whose program refuses, from its start, the storage that the former one has just
// been running pods on. They run on: the former program returns, and stops them itself if the fault is a new one.
func (r *Revisions) UndoNewProgram(ctx context.Context, refusal error) (undone bool) {
	if j := r.trial; !j.Open() || !j.NewBinary || j.Boots[0] != r.Host.BootID() {
		return false
	}
	blocked := reason.Of(refusal)
	why := fmt.Sprintf("this release would stop its pods with %s. %s", blocked.Code, blocked.Detail)
	switch blocked.Code {
	case reason.DataOnSD, reason.DataOnRemovable:
		why += " Put that on a disk, or add `storage: {allow-sd: true}` to the config."
	case reason.DataUnknownDevice:
		why += " For a network share, add `storage: {mounts: [{path: ITS-MOUNT-POINT}]}` to the config."
	}
	return r.takeBack(ctx, why)
}

// takeBack undoes the change at once, and ends this process so that the next runs without it.
func (r *Revisions) takeBack(ctx context.Context, why string) (undone bool) {
	j, err := trial.At(r.Host.Root).TakeBack(why)
	if err != nil || j == nil {
		r.Host.Log.Warn("cannot undo the change", "error", err)
		return false
	}
	r.Host.Log.Warn("undid a change", "revision", j.Number, "as", why)
	r.Loop.End()
	if j.Reboot && j.Runs(thisBoot(r.Host)) {
		r.Loop.Reboot(ctx)
	} else if err := r.takeEffect(ctx, j); err != nil {
		r.Host.Log.Warn("a service has not taken its former files", "error", err)
	}
	return true
}

// Confirm keeps the change that is on trial, if the node is healthy with it.
func (r *Revisions) Confirm(ctx context.Context, number int) (err error) {
	if on := r.Status(); on == nil || on.Number != number || !on.Healthy {
		return fmt.Errorf("revision %d is not on trial here, or the node is not healthy", number)
	}
	r.trial, err = trial.At(r.Host.Root).Confirm()
	if err != nil {
		return err
	}
	if r.trial == nil || r.trial.State != trial.Confirmed {
		return errors.New("the change has just been undone")
	}
	return r.finish(ctx)
}

func (r *Revisions) finish(ctx context.Context) error {
	j := r.trial
	err := trial.At(r.Host.Root).Finish(j, func() error {
		switch {
		case !r.State.Enrolled():
			return nil
		case j.State == trial.Undone:
			undone := &protocol.Undone{Number: j.Number, Why: j.Why}
			return r.State.Amend(func(m *state.Member) { m.Undone, m.Replan = undone, false })
		}
		var changed []string
		for _, old := range slices.Backward(j.Undo) {
			changed = append(changed, old.Path)
		}
		disks := storage.Host{Root: r.Host.Root, Run: r.Host.Run, Log: r.Host.Log}
		r.State.BootDisk.Note("update its copy of k3s's files", storage.UpdateBootDisk(ctx, disks, changed))
		return r.record(ctx, j)
	})
	if err == nil {
		r.trial = nil
		r.Unit.TrialEnded(j.State == trial.Undone)
	}
	return err
}

// record notes that the node has a revision, and lets the cluster's settings follow.
func (r *Revisions) record(ctx context.Context, j *trial.Journal) error {
	intoEtcd := r.State.Member().Settings.Servers == 1 && j.Settings.Servers > 1
	if err := r.State.Amend(func(m *state.Member) {
		m.Applied, m.Undone, m.Replan = j.RevisionRef, nil, j.NewBinary
		if intoEtcd {
			m.Address = r.Uplink.Address()
		}
		if j.Settings.Servers > 0 {
			m.Settings = j.Settings
		}
	}); err != nil {
		return err
	}
	if intoEtcd {
		r.Loop.BackTo("start")
	}
	r.behind = nil
	r.State.SetRevision(j.Number)
	r.Host.Log.Info("has revision", "number", j.Number)
	r.incomplete = false
	r.prune()
	r.contact.CheckIn(ctx)
	return nil
}
