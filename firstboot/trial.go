//go:build linux

package firstboot

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

const (
	// soundAfter is how long a node must have been healthy with a change, so that a k3s which is only now stopping does not count.
	soundAfter = 15 * time.Second
	// unattendedPatience is for a change that the node makes by itself.
	unattendedPatience = 15 * time.Minute
)

func (n *node) boot() trial.Boot {
	return trial.Boot{ID: n.bootID(), Cmdline: strings.Fields(n.read("/proc/cmdline"))}
}

// tryChange writes a change, and ends this process so that the next runs with it.
func (n *node) tryChange(ctx context.Context, c change) error {
	card, j := trial.At(n.Root), &c.journal
	switch {
	case len(c.Lacks) > 0:
		return errors.New("a file of the revision is missing")
	case c.Empty():
		return n.record(ctx, j)
	}
	j.Boots = []string{n.bootID()}
	if err := card.Prepare(j, c.writes); err != nil {
		return err
	}
	err := n.Services.Launch(ctx, units.Undo)
	if err == nil {
		n.trial, err = card.Write(c.writes)
	}
	if err == nil && j.OneBoot && len(n.manifest.Boot.CmdlineFiles) > 0 {
		_, err = atomicfile.Write(n.path(trial.PiRebootFile), []byte(trial.PiRebootArgument), 0o644)
	}
	if err != nil {
		_, undoErr := card.TakeBack(fmt.Sprintf("it could not be written: %.300v", err))
		return errors.Join(err, undoErr)
	}
	n.Log.Info("trying a change", "revision", j.Number, "files", len(c.Files), "for", j.Timeout)
	if n.ending = restarting; j.Reboot {
		n.ending = rebooting
		n.rebootSoon(ctx)
		return nil
	}
	n.publish()
	// A manager that restarts may cut the operator off before the answer; it then looks for the node.
	return takeEffect(ctx, n.Host, j)
}

// takeEffect has services read the files as they now are.
func takeEffect(ctx context.Context, h host.Host, j *trial.Journal) error {
	for _, command := range j.Commands {
		if _, err := h.Run(ctx, command[0], command[1:]...); err != nil {
			h.Log.Warn("a service has not taken its new files", "error", err)
		}
	}
	if !j.RestartK3s {
		return nil
	}
	_, err := atomicfile.Write(filepath.Join(h.Root, launchedWith), nil, 0o600)
	return err
}

// Undo watches a change that is on trial, and takes it back unless it is confirmed in time. It
// is run from the node binary as that was before the change, and reads none of the changed files.
func Undo(ctx context.Context, h host.Host) error {
	n, card := &node{Host: h}, trial.At(h.Root)
	why, err := card.Watch(ctx, n.boot(), h.Now)
	if why == "" {
		return err
	}
	j, err := card.TakeBack(why)
	if err != nil || j == nil || j.State != trial.Undone {
		return err
	}
	h.Log.Warn("undid a change", "revision", j.Number, "as", why)
	if j.Reboot && j.Runs(n.boot()) {
		return h.Services.Reboot(ctx)
	}
	return errors.Join(takeEffect(ctx, h, j), h.Services.Launch(ctx, units.Firstboot))
}

// undoNewProgram takes back a change whose program refuses, from its start, the storage that the former one has just
// been running pods on. They run on: the former program returns, and stops them itself if the fault is a new one.
func (n *node) undoNewProgram(ctx context.Context, refusal error) (undone bool) {
	if j := n.trial; !j.Open() || !j.NewBinary || j.Boots[0] != n.bootID() {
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
	j, err := trial.At(n.Root).TakeBack(why)
	if err != nil || j == nil {
		n.Log.Warn("cannot undo the change", "error", err)
		return false
	}
	n.Log.Warn("undid a change", "revision", j.Number, "as", why)
	if err := takeEffect(ctx, n.Host, j); err != nil {
		n.Log.Warn("k3s may not take its former files", "error", err)
	}
	n.ending = restarting
	return true
}

func (n *node) trialStatus() *protocol.Trial {
	switch j, p := n.trial, n.progress; {
	case j != nil:
		sound := j.State == trial.Trying && n.ending == 0 && j.Runs(n.boot()) && p.state == protocol.StateJoined && n.due(p.since, soundAfter)
		return &protocol.Trial{Number: j.Number, Healthy: sound, Unattended: j.Unattended}
	case n.membership().Replan:
		return &protocol.Trial{Number: n.member.Applied.Number, Unattended: true}
	}
	return nil
}

func (n *node) confirm(ctx context.Context) (err error) {
	if n.trial, err = trial.At(n.Root).Confirm(); err != nil {
		return err
	}
	if n.trial == nil || n.trial.State != trial.Confirmed {
		return errors.New("the change has just been undone")
	}
	return n.finishTrial(ctx)
}

// finishTrial records an outcome.
func (n *node) finishTrial(ctx context.Context) error {
	j := n.trial
	err := trial.At(n.Root).Finish(j, func() error {
		switch {
		case n.member == nil:
			return nil
		case j.State == trial.Undone:
			return n.amend(func(m *state.Member) { m.Undone, m.Replan = &protocol.Undone{Number: j.Number, Why: j.Why}, false })
		}
		var changed []string
		for _, old := range slices.Backward(j.Undo) {
			changed = append(changed, old.Path)
		}
		n.onCard("update its copy of k3s's files",
			storage.UpdateBootDisk(ctx, storage.Host{Root: n.Root, Run: n.Run, Log: n.Log}, changed))
		return n.record(ctx, j)
	})
	if err == nil {
		n.trial, n.health.undone = nil, j.State == trial.Undone
	}
	return err
}

// record notes that the node has a revision, and lets the cluster's settings follow.
func (n *node) record(ctx context.Context, j *trial.Journal) error {
	if err := n.amend(func(m *state.Member) {
		m.Applied, m.Undone, m.Replan = j.RevisionRef, nil, j.NewBinary
		if m.Settings.Servers == 1 && j.Settings.Servers > 1 {
			m.Address, n.progress = n.link.Addr.Addr(), progress{state: protocol.StateStarting}
		}
		if j.Settings.Servers > 0 {
			m.Settings = j.Settings
		}
	}); err != nil {
		return err
	}
	n.known.Revision, n.contact.behind, n.contact.checkedIn = j.Number, nil, time.Time{}
	n.onCard(choreKnown, n.saveKnown())
	n.Log.Info("has revision", "number", j.Number)
	n.store.Revisions().Prune(j.Digest, n.contact.current.Digest)
	n.dropServersFiles()
	if n.progress.state == protocol.StateJoined {
		_ = n.checkIn(ctx) // for the labels and taints; the next pass tries again
	}
	return nil
}

const choreKnown = "save the revision and the revoked operators"

func (n *node) saveKnown() error {
	_, err := atomicfile.Write(n.path(paths.Known), n.known.Marshal(), 0o644)
	return err
}
