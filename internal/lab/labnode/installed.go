//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// managerSocket is abstract, so each network namespace has its own.
const managerSocket = "@labnode"

// runInstalled plays only systemd. Each of our units is a process, started from the file that the real unit names,
// so that `apply` can replace the program while k3s runs on. That file must be a labnode.
func (s *services) runInstalled(ctx context.Context) error {
	listener, err := net.Listen("unix", managerSocket)
	if err := errors.Join(err, rpc.RegisterName("manager", manager{s})); err != nil {
		return err
	}
	go rpc.Accept(listener)

	run := func(ctx context.Context, program string, args ...string) error {
		cmd := exec.CommandContext(ctx, filepath.Join(s.root, program), append([]string{"-root", s.root}, args...)...)
		return s.supervise(cmd, "prole-"+args[0])
	}
	s.guard = func(role config.Role) error { return run(ctx, paths.NodeBinary, "guard", string(role)) }
	var watcher service
	s.undo = func() {
		watcher.restart(units.Undo, func(ctx context.Context) error {
			err := run(ctx, filepath.Join(paths.TrialDir, filepath.Base(paths.NodeBinary)), "undo")
			if err == nil {
				<-ctx.Done() // Restart=on-failure
			}
			return err
		})
	}
	for ctx.Err() == nil {
		life, cancel := context.WithCancel(ctx)
		s.restart.Store(&cancel)
		fmt.Fprintln(os.Stderr, "labnode:", units.Firstboot, "ended:", run(life, paths.NodeBinary, "run"))
		cancel()
		time.Sleep(time.Second)
	}
	watcher.stop()
	s.stopAll()
	return nil
}

// runUnit is a process that runInstalled starts.
func runUnit(ctx context.Context, h host.Host, args []string) error {
	client, err := rpc.Dial("unix", managerSocket)
	if err != nil {
		return err
	}
	h.Services = remote{h.Services, client}
	switch args[0] {
	case "undo":
		return command.Undo(ctx, h)
	case "guard":
		return command.Guard(h, config.Role(args[1]))
	}
	if err := firstboot.Run(ctx, h); !errors.Is(err, firstboot.ErrRestart) {
		return err
	}
	return nil
}

// manager and remote are the two ends of what D-Bus carries. The first release's end is in ../testdata.
type manager struct{ services *services }

func (m manager) Launch(unit string, _ *bool) error {
	return m.services.Launch(context.Background(), unit)
}

func (m manager) Stop(unit string, _ *bool) error {
	return m.services.Stop(context.Background(), unit)
}

func (m manager) State(unit string, state *host.UnitState) (err error) {
	*state, err = m.services.State(context.Background(), unit)
	return err
}

type remote struct {
	host.Services
	client *rpc.Client
}

func (r remote) Launch(_ context.Context, unit string) error {
	return r.client.Call("manager.Launch", unit, nil)
}

func (r remote) Stop(_ context.Context, unit string) error {
	return r.client.Call("manager.Stop", unit, nil)
}

func (r remote) State(_ context.Context, unit string) (state host.UnitState, err error) {
	err = r.client.Call("manager.State", unit, &state)
	return state, err
}

func (remote) Reboot(context.Context) error {
	return errors.New("a lab node that runs its installed program cannot reboot")
}
