//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/node/command"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// services plays systemd for the units of k3s and Tailscale: the guard before each start of k3s, and Restart=always.
type services struct {
	root             string
	guard            func(config.Role) error
	reboot, powerOff func()

	// inert is for a command that runs beside the node, and so has none of its units.
	inert bool

	k3s, tailscaled service
	update          oneShot
	// undo starts the watch over a change, and restart ends the node's program so that it starts again.
	undo    func()
	restart atomic.Pointer[context.CancelFunc]
	// changed tells the node's program that k3s has said that it is ready.
	changed atomic.Pointer[func()]
}

// runNode plays the node's own unit, with Restart=always after a change, and the one that undoes a change.
func (s *services) runNode(ctx context.Context, h host.Host) error {
	stopWatch := func() {}
	s.undo = func() {
		stopWatch()
		watch, cancel := context.WithCancel(ctx)
		stopWatch = cancel
		go func() { fmt.Fprintln(os.Stderr, "labnode:", units.Undo, "ended:", command.Undo(watch, h)) }()
	}
	if _, err := os.Stat(filepath.Join(s.root, paths.TrialDir, "journal.json")); err == nil {
		s.undo()
	}
	for {
		life, cancel := context.WithCancel(ctx)
		s.restart.Store(&cancel)
		err := firstboot.Run(life, h)
		restarted := life.Err() != nil
		if cancel(); ctx.Err() != nil || !restarted && !errors.Is(err, firstboot.ErrRestart) {
			return err
		}
		fmt.Fprintln(os.Stderr, "labnode: restarting", units.Firstboot)
	}
}

func (s *services) unit(name string) *service {
	if name == units.Tailscaled {
		return &s.tailscaled
	}
	return &s.k3s
}

func (s *services) Launch(_ context.Context, unit string) error {
	switch {
	case s.inert:
		return nil
	case unit == units.Undo:
		s.undo()
		return nil
	case unit == units.Update:
		s.update.start()
		return nil
	case unit == units.Firstboot:
		(*s.restart.Load())()
		return nil
	}
	fmt.Fprintln(os.Stderr, launching+unit)
	s.unit(unit).restart(unit, func(ctx context.Context) error {
		switch unit {
		case units.Tailscaled:
			return s.runTailscaled(ctx)
		case units.K3sServer:
			return s.runK3s(ctx, config.RoleServer)
		}
		return s.runK3s(ctx, config.RoleAgent)
	})
	return nil
}

func (s *services) runK3s(ctx context.Context, role config.Role) error {
	if err := s.guard(role); err != nil {
		return err
	}
	notify, err := net.ListenPacket("unixgram", "@notify-"+rand.Text())
	if err != nil {
		return err
	}
	defer notify.Close()
	go func() {
		if _, _, err := notify.ReadFrom(make([]byte, 64)); err == nil && s.changed.Load() != nil {
			(*s.changed.Load())()
		}
	}()
	cmd := exec.CommandContext(ctx, filepath.Join(s.root, paths.K3sBinary), string(role))
	cmd.Env = append(os.Environ(), "NOTIFY_SOCKET="+notify.LocalAddr().String())
	return s.supervise(cmd, "k3s")
}

func (s *services) watch(_ context.Context, changed func()) error {
	s.changed.Store(&changed)
	return nil
}

func (s *services) supervise(cmd *exec.Cmd, name string) error {
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, 10*time.Second
	if err := cmd.Start(); err != nil {
		return err
	}
	// Scenarios signal the program by this file.
	err := os.WriteFile(filepath.Join(s.root, "run", name+".pid"), []byte(strconv.Itoa(cmd.Process.Pid)), 0o644)
	return errors.Join(err, cmd.Wait())
}

func (s *services) Stop(_ context.Context, unit string) error {
	s.unit(unit).stop()
	return nil
}

func (s *services) stopAll() {
	s.k3s.stop()
	s.tailscaled.stop()
}

func (s *services) State(_ context.Context, unit string) (host.UnitState, error) {
	if unit == units.Update {
		return s.update.state(), nil
	}
	u := s.unit(unit)
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.cancel == nil {
		return host.Inactive, nil
	}
	return host.Active, nil
}

func (s *services) Reboot(context.Context) error {
	go s.reboot()
	return nil
}

func (s *services) PowerOff(context.Context) error {
	go s.powerOff()
	return nil
}

func (s *services) ShuttingDown(context.Context) (bool, error) { return false, nil }

// service is one program that is kept running.
type service struct {
	mu      sync.Mutex
	cancel  func()
	stopped chan struct{}
}

func (u *service) restart(name string, run func(context.Context) error) {
	u.stop()
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	u.mu.Lock()
	u.cancel, u.stopped = cancel, stopped
	u.mu.Unlock()
	go func() {
		defer close(stopped)
		for ctx.Err() == nil {
			err := run(ctx)
			fmt.Fprintln(os.Stderr, "labnode:", name, "ended:", err)
			if ctx.Err() == nil {
				fmt.Fprintf(os.Stderr, "%s: Main process exited, %v\n%[1]s: Scheduled restart job.\n", name, err)
			}
			select {
			case <-ctx.Done():
			case <-time.After(time.Second):
			}
		}
	}()
}

func (u *service) stop() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.cancel != nil {
		u.cancel()
		<-u.stopped
		u.cancel = nil
	}
}
