//go:build linux

// Package nodetest is one machine in a directory, for the tests of the node's packages.
package nodetest

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Machine has a clock that the test sets, and a k3s that prints its own file.
type Machine struct {
	host.Host
	// Time is both the time of day and the monotonic time.
	Time  time.Time
	Units *Units
	// Image may start a cluster, and Identity is one that it has started.
	Image    *trust.Credential
	Identity *trust.Identity
	t        testing.TB
}

// New returns a machine that has just been flashed.
func New(t testing.TB) *Machine { return At(t, t.TempDir()) }

// At is New in a given directory.
func At(t testing.TB, root string) *Machine {
	m := &Machine{Time: time.Now(), Units: &Units{}, t: t}
	now := func() time.Time { return m.Time }
	m.Host = host.Host{
		Root: root, Log: slog.New(slog.DiscardHandler), Services: m.Units,
		Network: noLinks{}, Peers: protocol.Sockets{}, Now: now, Monotonic: now, After: time.After,
		Run: func(_ context.Context, name string, _ ...string) ([]byte, error) { return os.ReadFile(name) },
		Storage: func(cfg config.Storage, key string, _ *manifest.InPlace) host.Storage {
			return storage.New(storage.Host{Root: root}, cfg, key)
		},
		StopPods:     func(context.Context, string, time.Duration, func()) error { return nil },
		SetClock:     func(to time.Time) error { m.Time = to; return nil },
		Statfs:       unix.Statfs,
		SetHostname:  func(string) error { return nil },
		Synchronized: func() bool { return false },
		Notify:       func(string) {},
		Watchdog:     func() {},
	}
	m.Image = Must((&trust.ClusterKey{Key: labtest.FixedKey(1)}).ImageCredential(config.RoleInit, 1))
	m.Identity = Must(m.Image.NewIdentity())
	m.Put(paths.Credential, string(m.Image.PEM()))
	m.Put(paths.Manifest, string(Must((&manifest.Manifest{Version: 1, Cluster: "prole", Arch: "arm64"}).Marshal())))
	return m
}

// Must is for what only sets a test up.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Put writes one of the machine's files.
func (m *Machine) Put(name, text string) {
	m.t.Helper()
	if err := m.Write(name, []byte(text), 0o755); err != nil {
		m.t.Fatal(err)
	}
}

// Enrol makes the machine the member "a".
func (m *Machine) Enrol(role config.Role, record state.Member) {
	m.t.Helper()
	store := state.At(m.Root)
	record.Chain = string(Must(m.Identity.SignNode(Must(store.Key()).Public(), "a", role)))
	if err := store.Save(record); err != nil {
		m.t.Fatal(err)
	}
}

// State reads both disks.
func (m *Machine) State() *state.Node {
	m.t.Helper()
	s := Must(state.Read(m.Host))
	if err := s.Open(); err != nil {
		m.t.Fatal(err)
	}
	return s
}

// Server starts another server of the cluster on the loopback address, and returns where. handle adds its handlers.
func (m *Machine) Server(name string, handle func(*protocol.Server)) string {
	key := Must(trust.NewKey())
	cred := Must(m.Image.Adopt(key, Must(m.Identity.SignNode(key.Public(), name, config.RoleServer))))
	s := &protocol.Server{Credential: func() *trust.Credential { return cred }}
	protocol.SayHello.Handle(s, func(context.Context, trust.Holder, protocol.None) (protocol.Hello, error) {
		return protocol.Hello{Serving: true}, nil
	})
	handle(s)
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = s.Serve(m.t.Context(), listener) }()
	return listener.Addr().String()
}

// noLinks keeps mDNS from leaving the process.
type noLinks struct{ host.Network }

func (noLinks) Interfaces([]string) []net.Interface { return nil }

// Units is a service manager that notes what it is asked. Every unit is active.
type Units struct {
	host.Services
	mu    sync.Mutex
	calls []string
	// Refusals is how many more calls fail.
	Refusals int
}

// Calls are such as "stop k3s.service".
func (u *Units) Calls() []string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.calls)
}

func (u *Units) note(call string) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.calls = append(u.calls, call)
	if len(u.calls) <= u.Refusals {
		return errors.New("no answer")
	}
	return nil
}

func (u *Units) Stop(_ context.Context, unit string) error   { return u.note("stop " + unit) }
func (u *Units) Launch(_ context.Context, unit string) error { return u.note("start " + unit) }
func (u *Units) Reboot(context.Context) error                { return u.note("reboot") }
func (u *Units) PowerOff(context.Context) error              { return u.note("power off") }

func (u *Units) State(context.Context, string) (host.UnitState, error) { return host.Active, nil }
