//go:build linux

package system

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// rebootMark names the boot that asked for our one reboot. It stays until the controllers are back.
const rebootMark = paths.BootDiskDir + "/rebooted-for-cgroups"

// programTimeout is above systemd's own for a mount.
const programTimeout = 3 * time.Minute

type Kernel struct {
	Host    host.Host
	Loop    *loop.Loop
	State   *state.Node
	Machine *Machine
}

// MountBoot waits for the boot partition. The program starts before that is mounted, so as to listen meanwhile.
func (k Kernel) MountBoot(ctx context.Context) error {
	if disks := k.Machine.Disks(); disks != nil {
		k.Loop.Try("mount the boot partition", func() error {
			return k.Loop.Await(ctx, "mounting its boot partition", programTimeout, func(ctx context.Context) error {
				return disks.MountBoot(ctx, k.State.Manifest.Boot.Dir)
			})
		})
	}
	return nil
}

// CheckCgroups leaves a reboot to the owner of a machine that may have other work.
func (k Kernel) CheckCgroups(context.Context) error {
	return k.Loop.Once("cgroups", func() error {
		_, err := k.checkCgroups()
		return err
	})
}

// RepairCgroups is CheckCgroups, with one reboot if that will bring the controllers back.
func (k Kernel) RepairCgroups(ctx context.Context) error {
	return k.Loop.Once("cgroups", func() error {
		rebootHelps, blocked := k.checkCgroups()
		if !rebootHelps {
			return blocked
		}
		// Without the mark, the machine could reboot for ever.
		err := k.Host.Write(rebootMark, []byte(k.Host.BootID()), 0o644)
		k.State.BootDisk.Note("write "+rebootMark, err)
		if err == nil {
			k.Host.Log.Warn("rebooting once, for the cgroup flags to take effect")
			k.Loop.End()
			k.Loop.Reboot(ctx)
		}
		return blocked
	})
}

// checkCgroups puts lost flags back in any case, but goes by the controllers: some kernels need no flags, and some
// ignore them.
func (k Kernel) checkCgroups() (rebootHelps bool, _ error) {
	boot := k.State.Manifest.Boot
	flags := slices.DeleteFunc(slices.Clone(boot.KernelArgs), func(arg string) bool {
		return !strings.HasPrefix(arg, "cgroup_")
	})
	var unrestored error
	for _, file := range boot.CmdlineFiles {
		unrestored = errors.Join(unrestored, k.restoreFlags(file, flags, cmdline.Add))
	}
	for _, file := range boot.GrubFiles {
		unrestored = errors.Join(unrestored, k.restoreFlags(file, flags, cmdline.AddGRUB))
	}
	k.State.BootDisk.Note("put the cgroup flags back", unrestored)

	missing := MissingControllers(k.Host)
	marked := k.Host.Exists(rebootMark)
	if len(missing) == 0 {
		if marked {
			k.State.BootDisk.Note("remove "+rebootMark, os.Remove(k.Host.Path(rebootMark)))
		}
		return false, nil
	}
	running := strings.Fields(k.Host.Read("/proc/cmdline"))
	lost := slices.ContainsFunc(flags, func(flag string) bool { return !slices.Contains(running, flag) })
	rebooted := marked && k.Host.Read(rebootMark) != k.Host.BootID()
	blocked := reason.CgroupsMissing.Errorf("Missing: %s.", strings.Join(missing, ", "))
	return lost && !rebooted && unrestored == nil, blocked
}

// MissingControllers makes k3s's own test.
func MissingControllers(h host.Host) []string {
	const unified = "/sys/fs/cgroup/cgroup.controllers"
	want, have := []string{"cpu", "cpuset", "memory"}, strings.Fields(h.Read(unified))
	if !h.Exists(unified) {
		want, have = []string{"memory"}, regexp.MustCompile(`\w+`).FindAllString(h.Read("/proc/self/cgroup"), -1)
	}
	return slices.DeleteFunc(want, func(controller string) bool { return slices.Contains(have, controller) })
}

func (k Kernel) restoreFlags(file string, flags []string, add func([]byte, []string) ([]byte, error)) error {
	info, err := os.Stat(k.Host.Path(file))
	if errors.Is(err, fs.ErrNotExist) {
		return nil // such as the spare slot of an A/B layout
	}
	old, readErr := os.ReadFile(k.Host.Path(file))
	if err := cmp.Or(err, readErr); err != nil {
		return err
	}
	content, err := add(old, flags)
	if err != nil || bytes.Equal(content, old) {
		return err
	}
	k.Host.Log.Warn("putting the cgroup flags back", "file", file)
	return k.Host.Write(file, content, info.Mode().Perm())
}

// LoadModules also succeeds for what is built into the kernel.
func (k Kernel) LoadModules(ctx context.Context) error {
	return k.Loop.Once("modules", func() error {
		args := append([]string{"--all"}, k3sModules...)
		if backend := k.State.Manifest.K3s.Server["flannel-backend"].Items; len(backend) == 0 || backend[0] == "vxlan" {
			args = append(args, "vxlan")
		}
		err := k.Loop.Await(ctx, "loading modules", programTimeout, func(ctx context.Context) error {
			_, err := k.Host.Run(ctx, "modprobe", args...)
			return err
		})
		if err != nil {
			return reason.ModuleMissing.Errorf("%v", err)
		}
		return nil
	})
}
