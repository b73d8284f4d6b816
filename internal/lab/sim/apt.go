//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/update"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// This file plays apt, with a mirror that has only kernels. Each of these files holds the release of one.
const (
	aptList     = "/var/lib/apt/lists/mirror_Packages"
	dpkgJournal = "/var/lib/dpkg/updates/0000"
	dpkgStatus  = "/var/lib/dpkg/status"
	osRelease   = "/proc/sys/kernel/osrelease"
	// noMirror and badScript are there while a machine has that fault.
	noMirror, badScript = "/no-mirror", "/bad-script"
)

// PublishKernel puts a newer one on the mirror, and returns its release.
func (w *World) PublishKernel() string {
	w.note(func() { w.kernels++ })
	w.Logf("the mirror has a new kernel")
	return w.newestKernel()
}

func (w *World) newestKernel() (release string) {
	w.note(func() { release = fmt.Sprintf("6.12.%d+rpt-rpi-v8", w.kernels) })
	return release
}

// Update is `update NODE`, or with no name `update`.
func (l *Laptop) Update(name string) error {
	return l.Do("update "+name, func(ctx context.Context, op *operator.Operator) error {
		return op.Update(ctx, name, false, l.rolling(), func(n operator.NodeUpdate) {
			l.tell(fmt.Sprintf("%s: %v %v", n.Name, n.Packages, n.Err))
		})
	})
}

// runUpdate signals only the unit's own program when it is stopped, as KillMode=mixed does.
func (b *boot) runUpdate(ctx context.Context) {
	_ = update.Run(ctx, b.newProcess(b.ctx).host()) // it has logged and recorded its failure
}

// loadKernel is called with the World's lock held.
func (m *Machine) loadKernel() error {
	release, _ := os.ReadFile(m.root + dpkgStatus)
	if len(release) == 0 {
		return nil
	}
	return put(m.root, plan.Write(osRelease, release, ""))
}

func (p *process) apt(ctx context.Context, name string, args []string) ([]byte, error) {
	h := p.host()
	listed, installed := h.Read(aptList), h.Read(dpkgStatus)
	pending := listed != "" && listed != installed && listed != h.Read(osRelease) || h.Exists(dpkgJournal)
	write := func(file, text string) error {
		if !sleep(p.ctx, 10*time.Second) {
			return p.ctx.Err()
		}
		return h.Write(file, []byte(text), 0o644)
	}
	switch has := func(arg string) bool { return slices.Contains(args, arg) }; {
	case name != "apt-get", has("autoremove"), !pending && !has("update"):
		return nil, nil
	case has("--simulate"):
		return fmt.Appendf(nil, "Inst linux-image-%s (1 mirror [arm64])\n", listed), nil
	case h.Exists(noMirror) && (has("update") || has("--download-only")):
		return nil, errors.New("exit status 100: E: Failed to fetch")
	case has("update"):
		return nil, write(aptList, p.m.w.newestKernel())
	case has("--download-only"):
		sleep(ctx, 10*time.Second)
		return nil, ctx.Err()
	}
	if h.Exists(dpkgJournal) {
		p.m.w.tookEffect("an interrupted dpkg is finished")
	}
	// The kernel's script drops our arguments, as Debian's would without its settings.
	for _, file := range [][2]string{
		{dpkgJournal, listed}, {bootDir + "/cmdline.txt", "root=/dev/mmcblk0p2 rootwait\n"},
		{"/boot/vmlinuz-" + listed, listed}, {dpkgStatus, listed},
	} {
		if err := write(file[0], file[1]); err != nil {
			return nil, err
		}
	}
	if h.Exists(badScript) {
		return nil, errors.New("exit status 100: E: Sub-process /usr/bin/dpkg returned an error code (1)")
	}
	return nil, os.Remove(h.Path(dpkgJournal))
}

func (m *Machine) has(file string) bool { return len(m.ReadFile(file)) > 0 }

// checkUpdated is a part of invariant 5: an install has been finished or is reported, and has not cost our arguments.
func (m *Machine) checkUpdated() error {
	switch reported := strings.Contains(string(m.ReadFile("/run/prole/update.json"))+
		string(m.ReadFile("/var/lib/prole/update.json")), `"damage"`); {
	case reported:
	case m.has(dpkgJournal):
		return fmt.Errorf("%s has left dpkg unfinished", m)
	case !strings.Contains(string(m.ReadFile(bootDir+"/cmdline.txt")), "cgroup_enable=memory"):
		return fmt.Errorf("%s has lost our kernel arguments", m)
	}
	return nil
}
