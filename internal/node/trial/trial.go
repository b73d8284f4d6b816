//go:build linux

// Package trial changes a running node's files so that the change can be taken back.
//
// Before the first write it keeps the old files and the old node binary on the boot disk, with
// a journal. That binary then watches, across reboots, and undoes what is not confirmed in time.
package trial

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const journalFile = paths.TrialDir + "/journal.json"

type State string

// The states. The last two are final, and last until the node has recorded the outcome.
const (
	Writing   State = "writing"
	Trying    State = "trying"
	Confirmed State = "confirmed"
	Undone    State = "undone"
)

// Journal is one trial.
// The node binaries from before and after the change both read and write it, so fields may only be added.
type Journal struct {
	protocol.RevisionRef
	State State `json:"state"`
	// Why is set with Undone.
	Why        string        `json:"why,omitempty"`
	Timeout    time.Duration `json:"patience"`
	Unattended bool          `json:"unattended,omitempty"`
	// Settings are a server's, as the revision has them.
	Settings  protocol.Settings `json:"settings,omitzero"`
	NewBinary bool              `json:"newBinary,omitempty"`
	// Quiet is true if nothing that runs is touched, so that one good pass shows the node to be healthy.
	Quiet bool `json:"quiet,omitempty"`
	// WasReady is true if the Node was Ready before the change, and so must be after it.
	WasReady bool `json:"wasReady,omitempty"`
	// Failing names the packages and host settings that had failed before the change, and so are not its fault.
	// It is nil where the release that began the trial could not tell.
	Failing []string `json:"failing,omitzero"`

	// Commands make services read the files, after the change and after its undoing.
	Commands   [][]string `json:"commands,omitempty"`
	RestartK3s bool       `json:"restartK3s,omitempty"`
	Reboot     bool       `json:"reboot,omitempty"`
	// OneBoot is true if the boot loader has the new kernel arguments for one boot only.
	OneBoot bool `json:"oneBoot,omitempty"`
	// Boots are the IDs of those that the trial has seen, the one that began it first.
	Boots []string `json:"boots"`

	Undo []plan.Change `json:"undo"`
	// Later are written at the confirmation.
	Later []plan.Change `json:"later,omitempty"`
}

// Open reports whether there is a trial, and it has no outcome yet.
func (j *Journal) Open() bool { return j != nil && (j.State == Writing || j.State == Trying) }

// Store keeps the trial of one system, on its boot disk.
type Store struct{ root string }

func At(root string) Store { return Store{root} }

func (s Store) path(name string) string { return filepath.Join(s.root, name) }

// Read returns nil if there is no trial.
func (s Store) Read() (*Journal, error) {
	data, err := os.ReadFile(s.path(journalFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var j Journal
	if err == nil {
		err = json.Unmarshal(data, &j)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", journalFile, err)
	}
	return &j, nil
}

func (s Store) save(j *Journal) error {
	data, err := json.Marshal(j)
	if err == nil {
		_, err = atomicfile.Write(s.path(journalFile), data, 0o600)
	}
	return err
}

// update changes an open trial's journal. The lock keeps a confirmation and an undoing from both succeeding.
func (s Store) update(change func(*Journal) error) (*Journal, error) {
	lock := flock.New(s.path(paths.BootDiskDir + "/trial.lock"))
	if err := lock.Lock(); err != nil {
		return nil, err
	}
	defer lock.Close()
	j, err := s.Read()
	if !j.Open() {
		return j, err
	}
	if err := change(j); err != nil {
		return nil, err
	}
	return j, s.save(j)
}

// Prepare keeps all that is needed to undo the changes. The caller then starts the watch, and calls Write.
func (s Store) Prepare(j *Journal, changes []plan.Change) (err error) {
	dir := s.path(paths.TrialDir)
	if err := errors.Join(os.RemoveAll(dir), atomicfile.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	j.Undo, err = livefs.Keep(s.root, filepath.Join(dir, "old"), changes)
	if err != nil {
		return err
	}
	kept := path.Join(paths.TrialDir, path.Base(paths.NodeBinary))
	watcher := plan.Change{Op: plan.OpWrite, Path: kept, Source: s.path(paths.NodeBinary), Mode: 0o700}
	// A link spares the boot disk. A change replaces the name, never the file.
	if err := os.Link(watcher.Source, s.path(kept)); err != nil {
		if err := livefs.Write(s.root, watcher); err != nil {
			return err
		}
	}
	j.State = Writing
	return s.save(j)
}

func (s Store) Write(changes []plan.Change) (*Journal, error) {
	return s.update(func(j *Journal) error {
		j.State = Trying
		return s.writeAll(changes)
	})
}

func (s Store) writeAll(changes []plan.Change) error {
	for _, change := range changes {
		if err := livefs.Write(s.root, change); err != nil {
			return err
		}
	}
	return nil
}

// Confirm keeps the change, unless it has been undone. The journal says which.
func (s Store) Confirm() (*Journal, error) {
	return s.update(func(j *Journal) error {
		j.State = Confirmed
		return nil
	})
}

// TakeBack puts the boot disk's old files back, unless the change has been confirmed. Those
// of the data disk, which may not be mounted, are left to Finish.
func (s Store) TakeBack(why string) (*Journal, error) {
	return s.update(func(j *Journal) error {
		j.State, j.Why = Undone, why
		var failed error
		for _, old := range j.Undo {
			holds := func(b paths.Bind) bool { return strings.HasPrefix(old.Path, b.Target+"/") }
			if !slices.ContainsFunc(paths.Binds, holds) {
				failed = errors.Join(failed, livefs.Write(s.root, old))
			}
		}
		return failed
	})
}

// Finish writes what the outcome still asks for, has it recorded, and ends the trial. It may be repeated.
func (s Store) Finish(j *Journal, record func() error) error {
	changes := j.Later
	if j.State == Undone {
		changes = j.Undo
		// A data disk that takes no record must not have the boot disk's files written at every try.
		if err := record(); err != nil {
			return err
		}
	}
	if err := s.writeAll(changes); err != nil {
		return err
	}
	if err := record(); err != nil {
		return err
	}
	// The journal goes first, since it is nothing without the files.
	if err := livefs.Write(s.root, plan.Remove(journalFile, "")); err != nil {
		return err
	}
	return os.RemoveAll(s.path(paths.TrialDir))
}

type Boot struct {
	ID string
	// Cmdline is the kernel's, split into words.
	Cmdline []string
}

// Runs reports whether the change is in effect in this boot.
func (j *Journal) Runs(b Boot) bool {
	return !j.Reboot || b.ID != j.Boots[0] && (!j.OneBoot || slices.Contains(b.Cmdline, bootMark))
}

// Watch returns once the trial has an outcome, or with the reason to undo it now. Each boot has the whole timeout.
func (s Store) Watch(ctx context.Context, b Boot, now func() time.Time) (undoBecause string, _ error) {
	j, err := s.update(func(j *Journal) error {
		if !slices.Contains(j.Boots, b.ID) {
			j.Boots = append(j.Boots, b.ID)
		}
		return nil
	})
	switch rebooted := j != nil && b.ID != j.Boots[0]; {
	case !j.Open():
		return "", err
	case rebooted && j.State == Writing:
		return "the power failed while the files were written", nil
	case rebooted && !j.Runs(b):
		return "the machine did not stay up with the new kernel arguments", nil
	case len(j.Boots) > 2:
		return "the machine keeps rebooting", nil
	}
	for began := now(); now().Sub(began) < j.Timeout; {
		select {
		case <-ctx.Done():
			return "", nil
		case <-time.After(time.Second):
		}
		if j, err := s.Read(); !j.Open() {
			return "", err
		}
	}
	return fmt.Sprintf("the node was not healthy and in reach within %v", j.Timeout), nil
}
