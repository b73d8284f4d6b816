//go:build linux

package containers

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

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
