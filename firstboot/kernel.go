//go:build linux

package firstboot

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// rebootMark names the boot that asked for our one reboot. It stays until the controllers are back.
const rebootMark = paths.CardDir + "/rebooted-for-cgroups"

func (n *node) checkKernel(ctx context.Context) error {
	if err := n.once("cgroups", func() error { return n.checkCgroups(ctx) }); err != nil {
		return err
	}
	return n.once("modules", func() error { return n.loadModules(ctx) })
}

// checkCgroups puts lost flags back in any case, but judges by the controllers:
// some kernels need no flags, and some ignore them.
func (n *node) checkCgroups(ctx context.Context) error {
	flags := slices.DeleteFunc(slices.Clone(n.manifest.Boot.KernelArgs), func(arg string) bool { return !strings.HasPrefix(arg, "cgroup_") })
	n.try("mount the boot partition", func() error { return n.disks.MountBoot(ctx, n.manifest.Boot.Dir) })
	restoreErr := n.restoreFlags(flags)
	n.onCard("put the cgroup flags back", restoreErr)

	missing := n.missingControllers()
	mark, err := os.ReadFile(n.path(rebootMark))
	if missing == nil {
		if err == nil {
			n.onCard("remove "+rebootMark, os.Remove(n.path(rebootMark)))
		}
		return nil
	}
	blocked := reason.CgroupsMissing.Errorf("Missing: %s.", strings.Join(missing, ", "))
	running := strings.Fields(n.read("/proc/cmdline"))
	lost := slices.ContainsFunc(flags, func(flag string) bool { return !slices.Contains(running, flag) })
	rebooted := !errors.Is(err, fs.ErrNotExist) && string(mark) != n.bootID()
	// A machine that was installed in place may have other work, so its reboot is left to its owner.
	if !lost || rebooted || restoreErr != nil || n.manifest.InPlace != nil {
		return blocked
	}
	// Without the mark, the machine could reboot for ever.
	_, err = atomicfile.Write(n.path(rebootMark), []byte(n.bootID()), 0o644)
	n.onCard("write "+rebootMark, err)
	if err != nil {
		return blocked
	}
	n.Log.Warn("rebooting once, for the cgroup flags to take effect")
	if err := n.Services.Reboot(ctx); err != nil {
		return err
	}
	n.ending = rebooting
	return blocked
}

// missingControllers makes k3s's own test.
func (n *node) missingControllers() (missing []string) {
	if _, err := os.Stat(n.path("/sys/fs/cgroup/cgroup.controllers")); err != nil {
		if !strings.Contains(n.read("/proc/self/cgroup"), "memory") {
			return []string{"memory"}
		}
		return nil
	}
	have := strings.Fields(n.read("/sys/fs/cgroup/cgroup.controllers"))
	for _, controller := range []string{"cpu", "cpuset", "memory"} {
		if !slices.Contains(have, controller) {
			missing = append(missing, controller)
		}
	}
	return missing
}

func (n *node) restoreFlags(flags []string) error {
	var errs []error
	mend := func(files []string, add func([]byte, []string) ([]byte, error)) {
		for _, file := range files {
			info, err := os.Stat(n.path(file))
			if errors.Is(err, fs.ErrNotExist) {
				continue // such as the spare slot of an A/B layout
			}
			var content []byte
			if err == nil {
				content, err = os.ReadFile(n.path(file))
			}
			if err == nil {
				content, err = add(content, flags)
			}
			changed := false
			if err == nil {
				changed, err = atomicfile.Write(n.path(file), content, info.Mode().Perm())
			}
			if changed && err == nil {
				n.Log.Warn("put the cgroup flags back", "file", file)
			}
			errs = append(errs, err)
		}
	}
	mend(n.manifest.Boot.CmdlineFiles, cmdline.Add)
	mend(n.manifest.Boot.GrubFiles, cmdline.AddGRUB)
	return errors.Join(errs...)
}

func (n *node) loadModules(ctx context.Context) error {
	modules := []string{"overlay", "br_netfilter", "nf_conntrack", "veth"}
	if backend := n.manifest.K3s.Server["flannel-backend"].Items; len(backend) == 0 || backend[0] == "vxlan" {
		modules = append(modules, "vxlan")
	}
	// modprobe also succeeds for what is built into the kernel.
	if _, err := n.Run(ctx, "modprobe", append([]string{"--all"}, modules...)...); err != nil {
		return reason.ModuleMissing.Errorf("%v", err)
	}
	return nil
}
