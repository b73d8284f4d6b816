//go:build linux

// Command labnode runs the node's real boot sequence in a network namespace, at
// native speed. A directory is its root. It has no disks, clock or service
// manager of its own: those are played here, so it can touch none of the host's.
package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/node/containers"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/node/update"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func main() {
	root := flag.String("root", "", "the node's root directory")
	speed := flag.Int64("speed", 1, "how much faster than the host's its clock runs")
	pause := flag.Duration("pause", time.Second, "the pause between passes, each of which adds a byte to run/passes")
	ahead := flag.Duration("ahead", 0, "how far its clock is ahead of the host's")
	gate := flag.String("gate", "", "begin once nobody has this file locked, and print the time of each step")
	flag.Parse()
	if !filepath.IsAbs(*root) || filepath.Clean(*root) == "/" {
		fmt.Fprintln(os.Stderr, "labnode: -root must be a directory of its own")
		os.Exit(2)
	}

	start := time.Now()
	var passes int64
	units := &services{root: *root}
	h := host.Host{
		Root: *root, Log: slog.New(report.NewLogHandler(os.Stderr)), Services: units,
		Run: func(ctx context.Context, name string, args ...string) ([]byte, error) {
			switch {
			case name == "systemctl":
				fmt.Fprintln(os.Stderr, "labnode: systemctl", args)
				return nil, nil
			case name == "journalctl":
				return k3sJournal()
			case debs.Runs(name):
				return debs.Runner(*root)(ctx, name, args...)
			case name == "modprobe":
				return nil, nil
			case name == filepath.Join(*root, paths.Tailscale):
				return runTailscale(ctx, name, args...)
			case strings.HasPrefix(name, *root+"/") &&
				filepath.Base(name) == "k3s", strings.HasPrefix(filepath.Base(name), "xtables-"):
				cmd := exec.CommandContext(ctx, name, args...)
				cmd.Stderr = os.Stderr
				return cmd.Output()
			}
			return nil, fmt.Errorf("a lab node may not run %s", name)
		},
		Storage: func(config.Storage, string, *manifest.InPlace) host.Storage { return disk(*root) },
		Now:     func() time.Time { return start.Add(*ahead + time.Since(start)*time.Duration(*speed)) },
		After: func(time.Duration) <-chan time.Time {
			passes++
			_ = os.Truncate(filepath.Join(*root, "run/passes"), passes) // a scenario that counts them will notice
			return time.After(*pause)
		},
		SetClock:    func(time.Time) error { return nil },
		Watch:       units.watch,
		Statfs:      disk(*root).statfs,
		SetHostname: func(string) error { return nil },
		Notify:      func(string) {},
		Journal:     journal(*root).read,
	}
	h.Network, h.Peers, h.Monotonic, h.Watchdog = &host.Netlink{}, protocol.Sockets{}, h.Now, func() {}
	h.StopPods = func(ctx context.Context, dataDir string, limit time.Duration, afterWorkloads func()) error {
		runtime := containers.Runtime{Root: h.Root, DataDir: dataDir, Run: h.Run, Log: h.Log, Sync: func() {}}
		runtime.AfterWorkloads = afterWorkloads
		return runtime.Stop(ctx, limit)
	}
	h.RTC, h.Synchronized = h.Now, func() bool { return false }
	units.update.run = func() error { return update.Run(context.Background(), h) }
	units.guard = func(role config.Role) error { return command.Guard(h, role) }

	if *gate != "" {
		fmt.Fprintln(os.Stderr, "labnode: at the gate")
		_ = flock.New(*gate).RLock() // a scenario that times the steps will notice
		h.Notify = func(line string) { fmt.Fprintln(os.Stderr, "labnode: at", time.Now().UnixMicro(), line) }
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var rebooting atomic.Bool
	units.reboot = func() {
		fmt.Fprintln(os.Stderr, "labnode: drained for a reboot:", command.Drain(ctx, h))
		rebooting.Store(true)
		stop()
	}
	units.powerOff = func() {
		fmt.Fprintln(os.Stderr, "labnode: powering off at", time.Now().UnixMicro())
		stop()
	}
	var err error
	switch flag.Arg(0) {
	case "installed":
		err = units.runInstalled(ctx)
	case "run", "undo", "guard":
		err = runUnit(ctx, h, flag.Args())
	case "drain":
		err = command.Drain(ctx, h)
	case "reset":
		err = command.Reset(ctx, h, command.Resetting{Out: os.Stdout, Confirm: func() error { return nil }})
	case "shutdown":
		err = command.ShutDownCluster(ctx, h, os.Stdout)
	case "replace-key":
		err = command.ReplaceKey(ctx, h, os.Stdout)
	case "install":
		units.inert = true
		err = command.Install(ctx, h, flag.Arg(1), flag.Arg(2) == "--dry-run", os.Stdout)
	default:
		err = units.runNode(ctx, h)
		if units.stopAll(); err == nil && rebooting.Load() {
			err = bootAgain(*root)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "labnode:", err)
		os.Exit(1)
	}
}
