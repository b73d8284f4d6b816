//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/prompt"
	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/node/update"
	"github.com/prole-image/prole-image/internal/shared/config"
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
  shutdown --all [--yes]
                    on a server: power off every node of the cluster; asks only on a terminal
  replace-key       on a server: print a new cluster key, and have the cluster take it

Run by systemd:
  run                               join the cluster, and keep the node in it
  undo                              take back a change of ` + "`apply`" + ` that is not confirmed in time
  update                            do the work of apt and dpkg for an update
  guard server|agent                fail unless k3s may start
  drain [--at-shutdown]             cordon this node and evict its pods, until the next boot
  stop-containers [--at-shutdown]   stop the containers that a stopped k3s leaves, within their grace periods

With --at-shutdown a command does nothing unless the machine is going down, and drain then stops k3s too.
`

// call is one command line.
type call struct {
	host     host.Host
	argument string

	json, dryRun, yes, all, atShutdown bool
	resetting                          command.Resetting
}

type subcommand struct {
	run func(context.Context) error
	// argument names the one that the command takes, if it takes one.
	argument  string
	flags     flags
	needsRoot bool
}

type flags map[string]*bool

func (c *call) commands() map[string]subcommand {
	h, r := c.host, &c.resetting
	return map[string]subcommand{
		"status": {run: c.status, flags: flags{"json": &c.json}},
		"reset": {run: c.reset, flags: flags{
			"uninstall": &r.Uninstall, "erase-data": &r.EraseData, "force": &r.Force,
			"dry-run": &c.dryRun, "yes": &c.yes,
		}},
		"install":     {run: c.install, argument: "BUNDLE", flags: flags{"dry-run": &c.dryRun}, needsRoot: true},
		"move-data":   {run: c.moveData, argument: "DIR", flags: flags{"yes": &c.yes}, needsRoot: true},
		"replace-key": {run: c.replaceKey},
		"shutdown":    {run: c.shutdown, flags: flags{"all": &c.all, "yes": &c.yes}, needsRoot: true},

		"run":    {run: c.run},
		"undo":   {run: func(ctx context.Context) error { return command.Undo(ctx, h) }},
		"update": {run: func(ctx context.Context) error { return update.Run(ctx, h) }},
		"guard":  {run: c.guard, argument: "server or agent"},
		"drain":  {run: c.drain, flags: flags{"at-shutdown": &c.atShutdown}},
		"stop-containers": {
			run:   func(ctx context.Context) error { return command.StopContainers(ctx, h) },
			flags: flags{"at-shutdown": &c.atShutdown},
		},
	}
}

func (c *call) run(ctx context.Context) error {
	// Ready at once: nothing else is to wait for a cluster.
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
	// The heap is small, and memory is dearer on a Pi than the time to collect it.
	debug.SetGCPercent(50)
	if err := firstboot.Run(ctx, c.host); !errors.Is(err, firstboot.ErrRestart) {
		return err
	}
	return nil // systemd starts it again
}

func (c *call) guard(context.Context) error {
	role := config.Role(c.argument)
	if role != config.RoleServer && role != config.RoleAgent {
		return hint.Usage(errors.New("guard takes server or agent"))
	}
	return command.Guard(c.host, role)
}

func (c *call) drain(ctx context.Context) error {
	err := command.Drain(ctx, c.host)
	if !c.atShutdown {
		return err
	}
	return errors.Join(err, command.StopK3sAtShutdown(ctx, c.host))
}

func (c *call) status(context.Context) error {
	status, err := report.Read(c.host.Root)
	if err != nil {
		return hint.With(err, "see whether the node's service runs: systemctl status prole-firstboot")
	}
	if c.json {
		return json.NewEncoder(os.Stdout).Encode(status)
	}
	fmt.Print(status)
	return nil
}

func (c *call) replaceKey(ctx context.Context) error {
	if err := command.ReplaceKey(ctx, c.host, os.Stdout); err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr,
		"The cluster has the new key. Next: on your computer, run `prole-image key use FILE` with what was printed.")
	return nil
}

// shutdown needs no --yes without a terminal, since a UPS's hook that lacked it would fail only on the day.
func (c *call) shutdown(ctx context.Context) error {
	if !c.all {
		return hint.Usage(hint.With(errors.New("shutdown needs --all"), "for this machine alone, run `poweroff`"))
	}
	c.yes = c.yes || !prompt.IsTerminal(os.Stdin)
	if err := c.consent(ctx, "Power off every node of the cluster?"); err != nil {
		return err
	}
	return command.ShutDownCluster(ctx, c.host, os.Stdout)
}

func (c *call) install(ctx context.Context) error {
	outliveSSH()
	return command.Install(ctx, c.host, c.argument, c.dryRun, os.Stdout)
}

func (c *call) moveData(ctx context.Context) error {
	dir, err := filepath.Abs(c.argument)
	if err != nil {
		return err
	}
	return command.MoveData(ctx, c.host, dir, os.Stdout, func() error { return c.consent(ctx, "Move it?") })
}

func (c *call) reset(ctx context.Context) error {
	r := c.resetting
	r.Out = os.Stdout
	if !c.dryRun {
		r.Confirm = func() error { return c.consent(ctx, "Reset this machine?") }
	}
	switch err := command.Reset(ctx, c.host, r); {
	case err != nil || c.dryRun:
		return err
	case r.Uninstall:
		fmt.Println("k3s and prole-firstboot are uninstalled.")
	default:
		fmt.Println("The machine is reset. At its next boot it looks for a cluster, as a new one does.")
	}
	return nil
}

// consent asks, unless --yes was given.
func (c *call) consent(ctx context.Context, question string) error {
	if !c.yes {
		if !prompt.IsTerminal(os.Stdin) {
			return hint.Usage(hint.With(errors.New("nothing was changed, as there is no terminal to ask on"),
				"check the above, and add --yes"))
		}
		if yes, _ := prompt.New(os.Stdin, os.Stderr).Confirm(ctx, question, false); !yes {
			return errors.New("nothing was changed")
		}
	}
	outliveSSH()
	return nil
}

// outliveSSH keeps a lost connection from leaving the work half done.
func outliveSSH() { signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE) }
