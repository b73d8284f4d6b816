//go:build linux

// Package host is all that the node's program acts on, so that the lab can put a directory in its place.
package host

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/containers"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Host is everything of the machine that the steps act on.
type Host struct {
	Root     string
	Log      *slog.Logger
	Run      program.Runner
	Services Services
	// Storage is asked once the machine knows which of the config's nodes it is.
	Storage func(cfg config.Storage, keyFingerprint string, inPlace *manifest.InPlace) Storage
	// StopPods stops the containers that a stopped k3s has left, each within its grace period and all within limit.
	// afterWorkloads may be nil; see containers.Runtime.
	StopPods func(ctx context.Context, dataDir string, limit time.Duration, afterWorkloads func()) error

	Network Network
	Peers   protocol.Network
	// HTTP, if set, takes the place of the connections to k3s, the Kubernetes API, etcd and download sites.
	HTTP http.RoundTripper

	// Now is the time of day, which may be wrong and may jump. Monotonic is for timeouts.
	Now, Monotonic func() time.Time
	After          func(time.Duration) <-chan time.Time
	SetClock       func(time.Time) error
	// RTC reads the hardware clock, and is zero without one. Synchronized reports whether NTP keeps the time.
	RTC          func() time.Time
	Synchronized func() bool

	// Watch calls changed, from any goroutine and until ctx ends, when a disk has come or gone, the clock has been
	// set, or a unit that the steps wait for has another state.
	Watch func(ctx context.Context, changed func()) error

	Statfs      func(path string, fs *unix.Statfs_t) error
	SetHostname func(string) error
	Notify      func(string)
	// Watchdog tells systemd that the loop is not stuck.
	Watchdog func()
	// Journal writes the entries that a checked query selects.
	Journal func(context.Context, protocol.LogQuery, io.Writer) error
}

type Services interface {
	Launch(ctx context.Context, unit string) error
	Stop(ctx context.Context, unit string) error
	State(ctx context.Context, unit string) (UnitState, error)
	Reboot(ctx context.Context) error
	PowerOff(ctx context.Context) error
	ShuttingDown(ctx context.Context) (bool, error)
}

// Storage is the node's disks; see package storage.
type Storage interface {
	Mount(ctx context.Context) (device string, err error)
	MovePaths(ctx context.Context, quiesce func() error) error
	Guard() error
	Health() error
	Release(ctx context.Context) error
	MountBoot(ctx context.Context, dir string) error
	SwapOffCard(ctx context.Context) error
	Disks(ctx context.Context) ([]protocol.Disk, error)
	Claim(ctx context.Context, disk, fingerprint string) error
	Targets(ctx context.Context) ([]protocol.Disk, error)
	Install(ctx context.Context, disk, fingerprint string, boot manifest.Boot, quiesce func() error) error
	Replacements(ctx context.Context) ([]protocol.Disk, error)
	Replace(ctx context.Context, disk, fingerprint string, quiesce func() error) (protocol.Moved, error)
	CheckDir(dir string) error
	FindRequired(ctx context.Context) error
	BootRecord() (storage.BootRecord, error)
	RememberCluster(id string) error
}

func System(log *slog.Logger) Host {
	services := &systemd{}
	return Host{
		Root: "/", Log: log, Run: program.Run, Services: services, Now: time.Now, Monotonic: time.Now,
		After:   time.After,
		Network: &Netlink{}, Peers: protocol.Sockets{},
		StopPods: func(ctx context.Context, dataDir string, limit time.Duration, afterWorkloads func()) error {
			runtime := containers.Runtime{Root: "/", DataDir: dataDir, Run: program.Run, Log: log, Sync: unix.Sync}
			runtime.AfterWorkloads = afterWorkloads
			return runtime.Stop(ctx, limit)
		},
		Storage: func(cfg config.Storage, keyFingerprint string, inPlace *manifest.InPlace) Storage {
			disks := storage.New(storage.Host{
				Root: "/", Run: program.Run, StartUnit: services.Start, StopUnit: services.Stop, Log: log,
				Now: time.Now,
			}, cfg, keyFingerprint)
			switch {
			case inPlace == nil:
				return disks
			case inPlace.Adopted == nil:
				return disks.InPlace()
			}
			return storage.Adopted{Manager: disks.InPlace(), DataDir: inPlace.Adopted.DataDir}
		},
		Watch: func(ctx context.Context, changed func()) error {
			services.watch(ctx, changed)
			return errors.Join(watchDisks(ctx, changed), watchClock(ctx, changed))
		},
		Journal:  journal{paths.Journal, program.RunTo}.read,
		Statfs:   unix.Statfs,
		SetClock: setSystemClock, RTC: readRTC, Synchronized: synchronized,
		SetHostname: func(name string) error {
			if old, _ := os.Hostname(); old == name {
				return nil
			}
			return unix.Sethostname([]byte(name))
		},
		Notify:   func(line string) { _, _ = daemon.SdNotify(false, "STATUS="+line) }, // only a courtesy
		Watchdog: func() { _, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog) },
	}
}

func synchronized() bool {
	state, err := unix.Adjtimex(&unix.Timex{})
	return err == nil && state != unix.TIME_ERROR
}

func readRTC() time.Time {
	text, _ := os.ReadFile("/sys/class/rtc/rtc0/since_epoch") // one that has lost its time may refuse
	seconds, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(seconds, 0)
}

// setSystemClock leaves a clock alone that NTP keeps, which is better than any peer's.
func setSystemClock(t time.Time) error {
	if synchronized() {
		return nil
	}
	tv := unix.NsecToTimeval(t.UnixNano())
	return unix.Settimeofday(&tv)
}

// Path turns a path of the node into one that this process can open.
func (h Host) Path(name string) string { return filepath.Join(h.Root, name) }

// Read returns a small file's text without padding, or "" if there is none.
func (h Host) Read(name string) string {
	data, _ := os.ReadFile(h.Path(name))
	return strings.Trim(string(data), " \t\r\n\x00")
}

// ReadWhole is for a file that is to be written again. Only one that does not exist is empty.
func (h Host) ReadWhole(name string) (string, error) {
	data, err := os.ReadFile(h.Path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data), err
}

// Write replaces a file, unless it has that content already.
func (h Host) Write(name string, data []byte, mode fs.FileMode) error {
	_, err := atomicfile.Write(h.Path(name), data, mode)
	return err
}

// Exists counts a link that leads nowhere.
func (h Host) Exists(name string) bool {
	_, err := os.Lstat(h.Path(name))
	return err == nil
}

func (h Host) BootID() string { return h.Read("/proc/sys/kernel/random/boot_id") }

// Uptime is the time since the kernel's start, or zero if that cannot be read.
func (h Host) Uptime() time.Duration {
	seconds, _, _ := strings.Cut(h.Read("/proc/uptime"), " ")
	uptime, _ := time.ParseDuration(seconds + "s")
	return uptime
}

// Since takes a time from Monotonic.
func (h Host) Since(t time.Time) time.Duration { return h.Monotonic().Sub(t) }

// Due reports whether something that was last done at a time from Monotonic, or never, is to be done again.
func (h Host) Due(last time.Time, every time.Duration) bool {
	return last.IsZero() || h.Since(last) >= every
}
