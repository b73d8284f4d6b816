//go:build linux

// Package storage gives a node its data disk, and keeps k3s off anything else.
//
// It erases a disk in three cases only: the disk is the one blank candidate of
// a new node, the operator has claimed it, or it bears the stamp of a format
// that this boot disk began and did not finish. When unsure it stops, with a code
// from package reason.
package storage

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/config"
)

type Host struct {
	// Root is "/" on a node. Paths given to Run begin with it.
	Root string
	Run  program.Runner
	// StartUnit and StopUnit wait for systemd's job, or for ctx.
	StartUnit, StopUnit func(ctx context.Context, unit string) error
	Log                 *slog.Logger
	Now                 func() time.Time
}

// machine is a Host with its settings. Those never change, so every part shares it.
type machine struct {
	Host
	cfg     config.Storage
	key     string
	inPlace bool
	statfs  func(path string, st *syscall.Statfs_t) error
	// recordMu is held for one write of the BootRecord. Readers need no lock.
	recordMu sync.Mutex
}

// path turns a path of the node into one that this process can open.
func (m *machine) path(p string) string { return filepath.Join(m.Root, p) }

func (m *machine) run(ctx context.Context, name string, args ...string) error {
	_, err := m.Run(ctx, name, args...)
	return err
}

// Manager looks after one node's storage. It is safe for concurrent use. Mount, MovePaths, Install and Replace may take
// hours. The first three wait for such work. Replace, Claim and Release soon give up with ErrBusy, and no other waits.
type Manager struct {
	host   *machine
	guard  guard
	prober *prober

	// busy is held by whatever changes a disk or the mounts. It covers the state of the parts below.
	busy     *semaphore.Weighted
	chooser  *chooser
	mounter  *mounter
	mover    *mover
	journal  *journal
	replacer replacer
}

// New returns the Manager for a node of the cluster whose key has this fingerprint.
// Guard, Health, BootRecord and MountedUUID use nothing of h but Root.
func New(h Host, cfg config.Storage, keyFingerprint string) *Manager {
	h.Log, h.Run = cmp.Or(h.Log, slog.New(slog.DiscardHandler)), withTimeouts(h.Run)
	cfg.Data = cmp.Or(cfg.Data, config.DataAuto)
	host := &machine{Host: h, cfg: cfg, key: keyFingerprint, statfs: syscall.Statfs}
	m := &Manager{host: host, guard: guard{host}, busy: semaphore.NewWeighted(1)}
	m.prober = &prober{host: host, listings: map[string]seen{}}
	m.chooser = &chooser{host: host, guard: m.guard, prober: m.prober, formatter: formatter{host, m.guard, m.prober}}
	m.chooser.notOurs = map[string]string{}
	m.mounter = &mounter{host: host, guard: m.guard, prober: m.prober, chooser: m.chooser}
	m.mover = &mover{host: host, guard: m.guard, mounter: m.mounter}
	m.replacer = replacer{host, m.guard, m.chooser.formatter, m.mover}
	m.journal = &journal{host: host}
	return m
}

// InPlace returns m, which must be new, for a machine that was not flashed, whose disks are its owner's.
// It formats one only at a claim.
func (m *Manager) InPlace() *Manager {
	m.host.inPlace = true
	return m
}

// ErrBusy says that nothing was done, because long work has the disks.
var ErrBusy = errors.New("the storage is busy checking, formatting or copying a disk; try again when that has ended")

// A claim has to outlast a Mount that is looking into disks. The caller of Release tries again by itself.
const claimWait, releaseWait = time.Minute, 2 * time.Second

func (m *Manager) lock(ctx context.Context, wait time.Duration) error {
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err := m.busy.Acquire(waiting, 1); err != nil {
		return cmp.Or(ctx.Err(), ErrBusy)
	}
	return nil
}

// timeouts end a program that has hung. One that is not listed has an hour, unless its caller gives it less.
var timeouts = map[string]time.Duration{
	"chattr": time.Minute, "e2label": time.Minute, "journalctl": 2 * time.Minute, "swapoff": 10 * time.Minute,
	"cp": livefs.CopyTimeout, "sync": livefs.CopyTimeout,
	// A full check takes well under an hour on the disks of such machines, and one that is ended is begun again, as
	// after a power cut: e2fsck marks a filesystem clean only at its end.
	"e2fsck": 3 * time.Hour,
}

func withTimeouts(run program.Runner) program.Runner {
	return func(ctx context.Context, name string, args ...string) ([]byte, error) {
		ctx, cancel := context.WithTimeout(ctx, cmp.Or(timeouts[name], time.Hour))
		defer cancel()
		return run(ctx, name, args...)
	}
}

// exitStatus returns the status of the program behind err, or -1 if it did not exit by itself.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}
