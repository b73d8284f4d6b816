//go:build linux

// Command prole-firstboot runs on each node. It joins the machine to its k3s
// cluster, guards its storage, and drains it at shutdown.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const usage = `Usage: prole-firstboot COMMAND

  status [--json]   show this node's state, and why it is blocked
  reset             leave the cluster and clear k3s's state; lists what will go, and asks
      --uninstall   also remove k3s and prole-firstboot
      --erase-data  also delete volumes, snapshots and the datastore, which are otherwise kept
      --force       go on even if this is the last server, or etcd would lose its quorum
      --dry-run     only list
      --yes         do not ask
  install BUNDLE [--dry-run]
                    make this running machine a node, or adopt the k3s that it runs
  move-data DIR [--yes]
                    move an adopted k3s's data into DIR, verify it, and reboot
  replace-key       on a server: print a new cluster key, and have the cluster take it

Run by systemd:
  run                               join the cluster, and keep the node in it
  undo                              take back a change of ` + "`apply`" + ` that is not confirmed in time
  guard server|agent                fail unless k3s may start
  drain [--at-shutdown]             cordon this node and evict its pods, until the next boot
  stop-containers [--at-shutdown]   stop the containers that a stopped k3s leaves, within their grace periods

With --at-shutdown a command does nothing unless the machine is going down, and drain then stops k3s too.
`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, host.System(slog.New(report.NewLogHandler(os.Stderr))), os.Args[1:])
	stop()
	if err != nil {
		next := hint.Next(err)
		if blocked, ok := errors.AsType[*reason.Blocked](err); ok {
			err, next = fmt.Errorf("%s: %w", blocked.Code, err), blocked.Code.Reason().Next
		}
		fmt.Fprintln(os.Stderr, "prole-firstboot:", err)
		if next != "" {
			fmt.Fprintln(os.Stderr, "Next:", next)
		}
	}
	os.Exit(hint.ExitCode(err))
}

func run(ctx context.Context, h host.Host, args []string) error {
	is := func(words ...string) bool { return slices.Equal(args, words) }
	if is("drain", "--at-shutdown") || is("stop-containers", "--at-shutdown") {
		if down, err := h.Services.ShuttingDown(ctx); !down {
			return err
		}
	}
	switch {
	case is("run"):
		// Ready at once: nothing else is to wait for a cluster.
		_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
		// The heap is small, and memory is dearer on a Pi than the time to collect it.
		debug.SetGCPercent(50)
		if err := firstboot.Run(ctx, h); !errors.Is(err, firstboot.ErrRestart) {
			return err
		}
		return nil // systemd starts it again
	case is("undo"):
		return firstboot.Undo(ctx, h)
	case is("replace-key"):
		if err := firstboot.ReplaceKey(ctx, h, os.Stdout); err != nil {
			return err
		}
		fmt.Fprintln(os.Stderr, "The cluster has the new key. Next: on your computer, run `prole-image key use FILE` with what was printed.")
		return nil
	case is("guard", "server"), is("guard", "agent"):
		return firstboot.Guard(h, config.Role(args[1]))
	case is("drain"):
		return firstboot.Drain(ctx, h)
	case is("drain", "--at-shutdown"):
		return errors.Join(firstboot.Drain(ctx, h), firstboot.StopK3sAtShutdown(ctx, h))
	case is("stop-containers"), is("stop-containers", "--at-shutdown"):
		return firstboot.StopContainers(ctx, h)
	case is("status"), is("status", "--json"):
		status, err := report.Read(h.Root)
		if err != nil {
			return hint.With(err, "see whether the node's service runs: systemctl status prole-firstboot")
		}
		if len(args) == 2 {
			return json.NewEncoder(os.Stdout).Encode(status)
		}
		fmt.Print(status)
		return nil
	case len(args) > 0 && args[0] == "reset":
		return reset(ctx, h, args[1:])
	case len(args) > 0 && args[0] == "install":
		return install(ctx, h, args[1:])
	case len(args) > 0 && args[0] == "move-data":
		return moveData(ctx, h, args[1:])
	case is("help"), is("--help"), is("-h"):
		fmt.Print(usage)
		return nil
	}
	return hint.Usage(hint.With(fmt.Errorf("unknown command %q", args), "run prole-firstboot --help"))
}
