//go:build linux

// Package service runs k3s: its binary, config, tokens and unit, and the client of its API.
// Nothing else starts or stops k3s.
package service

import (
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// K3s holds one owner for each piece of k3s's state, and the owners below them. None of its fields ever changes.
type K3s struct {
	Host    host.Host
	Loop    *loop.Loop
	State   *state.Node
	Machine *system.Machine
	Clock   *system.Clock
	Uplink  *uplink.Uplink
	Files   k3s.Install

	Binary    *Binary
	Config    *Config
	Token     *Token
	Unit      *Unit
	Lock      *Lock
	API       *API
	Health    *Health
	Datastore *Datastore
	Backups   *Backups
}

// New reads the boot disk, and nothing else.
func New(h host.Host) (*K3s, error) {
	s, err := state.Read(h)
	if err != nil {
		return nil, err
	}
	k := &K3s{
		Host: h, Loop: loop.New(h), State: s, Machine: system.NewMachine(h, s), Clock: system.NewClock(h, s),
		Files: Files(h, s.Manifest.Adopted()),
	}
	k.Uplink = uplink.New(h, k.Loop, s, k.Machine)
	k.Binary, k.Config, k.Token, k.Unit = &Binary{K3s: k}, &Config{K3s: k}, &Token{K3s: k}, &Unit{K3s: k}
	k.Lock, k.API, k.Health, k.Datastore = &Lock{K3s: k}, &API{K3s: k}, &Health{K3s: k}, &Datastore{K3s: k}
	k.Backups = &Backups{K3s: k}
	return k, nil
}

// Files are those of the host's k3s. adopted is nil for one that is ours from the start.
func Files(h host.Host, adopted *manifest.Adopted) k3s.Install {
	files := k3s.Install{Root: h.Root, Run: h.Run, HTTP: h.HTTP}
	if adopted != nil {
		files.DataDir = adopted.DataDir
	}
	return files
}

// Load is New for a command beside the node's own program. It reads the membership too.
func Load(h host.Host) (*K3s, error) {
	k, err := New(h)
	if err != nil {
		return nil, err
	}
	return k, k.State.Load()
}

// DiskChanged is for a data disk that has just passed the guard, and may be another than last time.
func (k *K3s) DiskChanged() {
	k.Config.imagesCopied, k.Binary.download, k.Binary.staged = false, nil, ""
	k.Datastore.dropLeftovers()
}

// ForgetCluster is for a node that has left its own.
func (k *K3s) ForgetCluster() {
	k.Loop.CancelJobs()
	k.API.Disconnect()
	*k.Binary, *k.Token, *k.Unit = Binary{K3s: k, version: k.Binary.version}, Token{K3s: k}, Unit{K3s: k}
	*k.Lock, *k.API, *k.Health, *k.Datastore = Lock{K3s: k}, API{K3s: k}, Health{K3s: k}, Datastore{K3s: k}
	*k.Backups = Backups{K3s: k}
	k.API.rejoined = true
}

func (k *K3s) Warnings() []error {
	return []error{
		Warning(reason.TokenBehind, k.Token.refused), Warning(reason.RenewalWaiting, k.Health.renewalRefused),
		Warning(reason.RestartWaiting, k.Unit.refused), k.API.warning(),
		Warning(reason.RecoveryFailed, k.Datastore.recoveryFailed),
	}
}

// Warning is nil without a cause.
func Warning(code reason.Code, cause error) error {
	if cause == nil {
		return nil
	}
	return code.Errorf("Cause: %.300v.", cause)
}
