//go:build linux

// Package containers stops the containers that outlive k3s, as their kubelet would: each with its
// preStop hook, its stop signal and its grace period. It asks only the container runtime, so it
// works with the API down, and the pods stay as they are for the kubelet's next start.
package containers

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/node/program"
)

const (
	stateDir = "/run/k3s/containerd"
	socket   = stateDir + "/containerd.sock"
	// defaultGrace is Kubernetes's, for a container whose own cannot be learnt.
	defaultGrace = 30 * time.Second
	// leastGrace is what the kubelet leaves a container whose hook has used up its time.
	leastGrace = 2 * time.Second
	// startTimeout is for containerd to find its containers again.
	startTimeout = time.Minute
	// callTimeout is for a call to the runtime, beyond the time that it is told to wait, and for a sync.
	callTimeout = 15 * time.Second
)

type Runtime struct {
	Root string
	// DataDir is k3s's, with Root before it.
	DataDir string
	Run     program.Runner
	Log     *slog.Logger
	// Sync flushes every filesystem.
	Sync func()
	// AfterWorkloads, if set, is waited for between the first group of pods and the second.
	AfterWorkloads func()
}

// Stop ends every container, and gives none more than limit.
// Call it once k3s has stopped, or the kubelet starts them again.
func (r Runtime) Stop(ctx context.Context, limit time.Duration) error {
	if len(r.processes(podGroups)) > 0 {
		if err := r.stopInOrder(ctx, limit); err != nil {
			// containerd has gone with its disk, or k3s has another runtime.
			r.Log.Warn("stopping all containers at once", "cause", err)
			r.terminate(ctx, min(limit, defaultGrace))
		}
	}
	return r.kill()
}

func (r Runtime) stopInOrder(ctx context.Context, limit time.Duration) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel(nil)
	// k3s's containerd has ended with it. Without one, a container would also block on writing its log.
	running.Go(func() {
		in := func(name string) string { return filepath.Join(r.DataDir, name) }
		// As under k3s, it and its shims find runc by PATH.
		bin := in("data/current/bin")
		_, err := r.Run(ctx, "env", "PATH="+bin+":"+os.Getenv("PATH"), bin+"/containerd", "--log-level", "error",
			"-c", in("agent/etc/containerd/config.toml"), "--root", in("agent/containerd"),
			"-a", filepath.Join(r.Root, socket), "--state", filepath.Join(r.Root, stateDir))
		cancel(errors.Join(errors.New("containerd has ended"), err))
	})
	client := dialCRI(filepath.Join(r.Root, socket))
	defer client.CloseIdleConnections()

	pods, err := listPods(ctx, client)
	for deadline := time.Now().Add(startTimeout); err != nil; {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return errors.Join(context.Cause(ctx), fmt.Errorf("list the containers: %w", err))
		}
		time.Sleep(poll)
		pods, err = listPods(ctx, client)
	}
	if len(pods) == 0 {
		return errors.New("containerd knows of none that runs")
	}
	for i, group := range inOrder(pods) {
		var stopping sync.WaitGroup
		for _, p := range group {
			for _, c := range p.containers {
				stopping.Go(func() { r.stop(ctx, client, p, c, limit) })
			}
		}
		stopping.Wait()
		if len(group) > 0 {
			r.flush()
		}
		if i == 0 && r.AfterWorkloads != nil {
			r.AfterWorkloads()
		}
	}
	return context.Cause(ctx)
}

func (r Runtime) stop(ctx context.Context, client criClient, p *pod, c container, limit time.Duration) {
	log := r.Log.With("pod", p.namespace+"/"+p.name, "container", c.name)
	grace := gracePeriod(c)
	if grace > limit {
		log.Warn("drain.timeout shortens its grace period", "from", grace, "to", limit)
		grace = limit
	}
	deadline := time.Now().Add(grace)
	if err := preStop(ctx, client, c, deadline); err != nil {
		log.Warn("its preStop hook has failed", "error", err)
	}
	if err := client.stop(ctx, c.id, max(time.Until(deadline), leastGrace).Round(time.Second)); err != nil {
		log.Warn("cannot stop a container", "error", err)
		return
	}
	log.Info("stopped")
}

// flush gets what a group has written to its volumes before the pods that serve them go. A sync cannot be
// interrupted, so one that hangs on a dead file server is left behind.
func (r Runtime) flush() {
	done := make(chan struct{})
	go func() {
		r.Sync()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(callTimeout):
		r.Log.Warn("a filesystem does not finish its sync")
	}
}

// The cgroups of the pods, and those of k3s's units, in which the shims stay. The second of each is for cgroup v1.
var (
	podGroups  = []string{"kubepods*", "memory/kubepods*"}
	unitGroups = []string{"system.slice/k3s*.service", "systemd/system.slice/k3s*.service"}
)

const (
	poll = 200 * time.Millisecond
	// killTimeout is far more than a killed process needs, unless it waits for a disk.
	killTimeout = 20 * time.Second
)

// terminate tells the pods' processes to end, and waits for them.
func (r Runtime) terminate(ctx context.Context, grace time.Duration) {
	signal(r.processes(podGroups), syscall.SIGTERM)
	for deadline := time.Now().Add(grace); len(r.processes(podGroups)) > 0; time.Sleep(poll) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return
		}
	}
}

// kill ends all that has outlived k3s's unit, since each such process holds the data disk open.
func (r Runtime) kill() error {
	for deadline := time.Now().Add(killTimeout); ; time.Sleep(poll) {
		pids := r.processes(slices.Concat(podGroups, unitGroups))
		if len(pids) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return errors.New("some containers do not end; they are probably waiting for a disk")
		}
		signal(pids, syscall.SIGKILL)
	}
}

func signal(pids []int, sig syscall.Signal) {
	for _, pid := range pids {
		_ = syscall.Kill(pid, sig) // it may just have ended
	}
}

func (r Runtime) processes(patterns []string) (pids []int) {
	for _, pattern := range patterns {
		groups, _ := filepath.Glob(filepath.Join(r.Root, "/sys/fs/cgroup", pattern)) // the patterns are valid
		for _, group := range groups {
			_ = filepath.WalkDir(group, func(path string, _ fs.DirEntry, _ error) error {
				if filepath.Base(path) != "cgroup.procs" {
					return nil
				}
				data, _ := os.ReadFile(path) // the cgroup may just have gone
				for field := range strings.FieldsSeq(string(data)) {
					// This process may have been started by k3s's unit.
					if pid, _ := strconv.Atoi(field); pid > 1 && pid != os.Getpid() {
						pids = append(pids, pid)
					}
				}
				return nil
			})
		}
	}
	return pids
}
