//go:build linux

// Package storage gives a node its data disk, and keeps k3s off anything else.
//
// It erases a disk in three cases only: the disk is the one blank candidate of
// a new node, the operator has claimed it, or it bears the stamp of a format
// that this card began and did not finish. When unsure it stops, with a code
// from package reason.
package storage

import (
	"context"
	"errors"
	"log/slog"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Host is the machine.
type Host struct {
	// Root is "/" on a node. Paths given to Run begin with it.
	Root string
	Run  program.Runner
	// StartUnit and StopUnit wait for systemd's job, or for ctx.
	StartUnit, StopUnit func(ctx context.Context, unit string) error
	Log                 *slog.Logger
	Now                 func() time.Time
}

// InPlace returns m for a machine that was not flashed, whose disks are its owner's. It formats one only at a claim.
func (m *Manager) InPlace() *Manager {
	m.inPlace = true
	return m
}

// Manager looks after one node's storage. It is safe for concurrent use, and
// the methods that only read do not wait for those that write.
type Manager struct {
	host    Host
	cfg     config.Storage
	key     string
	inPlace bool
	statfs  func(path string, st *syscall.Statfs_t) error

	// mu is held by whatever changes the card, a disk or the mounts.
	mu         sync.Mutex
	settling   settling
	refused    refusal
	failedMove failedMove
	// listings holds a seen for each volume, by name.
	listings sync.Map
}

// New returns the Manager for a node of the cluster whose key has this fingerprint.
// Guard, Health, Card and MountedUUID use nothing of h but Root.
func New(h Host, cfg config.Storage, keyFingerprint string) *Manager {
	if h.Log == nil {
		h.Log = slog.New(slog.DiscardHandler)
	}
	if cfg.Data == "" {
		cfg.Data = config.DataAuto
	}
	return &Manager{host: h, cfg: cfg, key: keyFingerprint, statfs: syscall.Statfs}
}

// path turns a path of the node into one that this process can open.
func (m *Manager) path(p string) string { return filepath.Join(m.host.Root, p) }

func (m *Manager) run(ctx context.Context, name string, args ...string) error {
	_, err := m.host.Run(ctx, name, args...)
	return err
}

// exitStatus returns the status of the program behind err, or -1 if it did not exit by itself.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}
