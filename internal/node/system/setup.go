//go:build linux

package system

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	ledgerFile = paths.BootDiskDir + "/host.json"
	// commandTimeout is above systemd's own for the start of a unit.
	commandTimeout = 5 * time.Minute
)

// ledger is what the node has done to the system, so that it can take back that and no more.
// What must be taken back is saved before it is done.
type ledger struct {
	Modules []string `json:"modules,omitempty"`
	// Units are as each was before the config listed it.
	Units    map[string]unitBefore `json:"units,omitempty"`
	Packages packageLedger         `json:"packages,omitzero"`
	// CACertificates are those that the system's store was last made with.
	CACertificates []string `json:"caCertificates,omitempty"`
	// NTP are the servers that the time daemon was last started with.
	NTP []string `json:"ntp,omitempty"`
	// ConnmanClock is true while connman has been told to leave the clock alone.
	ConnmanClock bool `json:"connmanClock,omitempty"`
}

// Setup makes the running system match the manifest's packages and host settings, whatever an earlier manifest had.
// So a change is undone by putting the old manifest back. What is slow or needs the network goes on beside the steps:
// the join does not need the internet, and a mount that needs a package waits for it by itself.
type Setup struct {
	host host.Host
	loop *loop.Loop
	own  *manifest.Manifest

	// ledger is the loop's until begun is closed, and then Run's.
	ledger  ledger
	begun   chan struct{}
	settled bool
	failed  atomic.Pointer[failures]
}

func NewSetup(h host.Host, l *loop.Loop, own *manifest.Manifest) *Setup {
	s := &Setup{host: h, loop: l, own: own, begun: make(chan struct{})}
	_ = json.Unmarshal([]byte(h.Read(ledgerFile)), &s.ledger) // without it, less is taken back
	return s
}

// Result is for any goroutine. done is false until the first try has ended.
// failed has what the last could not put in force, by setting, such as "packages" or "unit iscsid.service".
func (s *Setup) Result() (done bool, failed map[string]error) {
	if last := s.failed.Load(); last != nil {
		return true, *last
	}
	return false, nil
}

// Warnings is for any goroutine.
func (s *Setup) Warnings() (warnings []error) {
	_, failed := s.Result()
	for _, setting := range slices.Sorted(maps.Keys(failed)) {
		warnings = append(warnings, failed[setting])
	}
	return warnings
}

// failures are those of one try, by setting.
type failures map[string]error

// note keeps a setting's first error.
func (f failures) note(setting string, err error) {
	if err != nil && f[setting] == nil {
		cause := strings.TrimSuffix(err.Error(), ".")
		f[setting] = reason.HostSettingFailed.Errorf("For the %s: %.300s.", setting, cause)
	}
}

// Step does what k3s must find done when it starts, and lets Run do the rest. That reports any failure.
func (s *Setup) Step(ctx context.Context) error {
	// k3s and the kubelet set some sysctls as they start, and the config has the last word.
	if s.loop.Joined() && !s.settled {
		s.sysctls().setAll(failures{})
	}
	s.settled = s.loop.Settled()
	return s.loop.Once("host settings", func() error {
		defer close(s.begun)
		return s.loop.Await(ctx, "its host settings", 2*commandTimeout, func(ctx context.Context) error {
			s.beforeK3s(ctx, failures{})
			return nil
		})
	})
}

func (s *Setup) sysctls() sysctls { return sysctls{s.host, s.own.Host.Sysctl} }

func (s *Setup) beforeK3s(ctx context.Context, failed failures) {
	s.loadModules(ctx, failed) // one may bring a sysctl
	s.sysctls().setAll(failed)
	failed.note("CA certificates", s.trustCAs(ctx))
}

// Run tries until all is in force, or ctx ends.
func (s *Setup) Run(ctx context.Context, online func() bool) {
	select {
	case <-ctx.Done():
		return
	case <-s.begun:
	}
	for pause := 5 * time.Second; ; pause = min(2*pause, 10*time.Minute) {
		failed := s.try(ctx, online)
		if ctx.Err() != nil {
			return
		}
		s.failed.Store(&failed)
		s.loop.Wake()
		for _, err := range s.Warnings() {
			s.host.Log.Warn("a setting is not in force", "error", err)
		}
		if len(failed) == 0 || !sleep(ctx, pause) {
			return
		}
	}
}

// try goes on after a failure, since one bad setting is no reason to lack the others.
func (s *Setup) try(ctx context.Context, online func() bool) failures {
	failed := failures{}
	// This is before the packages: an install enables their units, and a removal takes those away.
	s.listUnits(ctx, failed)
	if s.lacksPackages() && !online() {
		s.startUnits(ctx, failures{}) // those that are there already need not wait
		for !online() && sleep(ctx, time.Second) {
		}
	}
	if err := s.setPackages(ctx); err != nil {
		failed["packages"] = reason.PackagesFailed.Errorf("%.300v", err)
	}
	s.beforeK3s(ctx, failed)
	failed.note("dropped sysctls", s.sysctls().restore(ctx))
	failed.note("dropped modules", s.unloadModules(ctx))
	s.startUnits(ctx, failed)
	failed.note("time servers", s.setTimeServers(ctx))
	return failed
}

// sleep is false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (s *Setup) save() error {
	text, err := json.Marshal(s.ledger)
	if err != nil {
		return err
	}
	return s.host.Write(ledgerFile, text, 0o644)
}

func (s *Setup) run(ctx context.Context, name string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	out, err := s.host.Run(ctx, name, args...)
	return string(out), err
}

// without returns the items of list that are not in others.
func without(list, others []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(item string) bool { return slices.Contains(others, item) })
}

func (s *Setup) trustCAs(ctx context.Context) error {
	want := s.own.Host.CACertificates
	if slices.Equal(want, s.ledger.CACertificates) {
		return nil
	}
	var args []string
	if len(without(s.ledger.CACertificates, want)) > 0 {
		args = []string{"--fresh"} // this is slower, and takes away the links to a certificate that is gone
	}
	// If this is cut short, the store is made again, whichever manifest the next start finds.
	s.ledger.CACertificates = []string{"unknown"}
	if err := s.save(); err != nil {
		return err
	}
	if _, err := s.run(ctx, "update-ca-certificates", args...); err != nil {
		return err
	}
	s.ledger.CACertificates = want
	return s.save()
}
