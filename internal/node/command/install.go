//go:build linux

package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/adopt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/bundle"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

const (
	// foundFile holds what an install found, until it has ended. By then it has replaced the files that told.
	foundFile = paths.BootDiskDir + "/installing.yaml"
	// replacedDir has a copy of each file that an install has replaced, under its own path.
	replacedDir = paths.BootDiskDir + "/replaced"
)

// Install makes a running machine a node, from a file of `prole-image bundle`. It says on out what it does.
func Install(ctx context.Context, h host.Host, file string, dryRun bool, out io.Writer) error {
	dir, err := os.MkdirTemp(h.Path("/var/tmp"), "prole-install")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	var spec provision.Spec
	f, err := os.Open(file)
	if err == nil {
		defer f.Close()
		spec, err = bundle.Read(f, dir)
	}
	if err != nil {
		return hint.With(fmt.Errorf("read %s: %w", file, err),
			"copy it again from where `prole-image bundle` wrote it")
	}
	if err := checkSystem(h, spec); err != nil {
		return err
	}
	found, err := inspect(h, spec)
	if err != nil {
		return err
	}
	spec.Node.InPlace, spec.Node.Boot.Dir = &found.InPlace, findBootDir(h)
	if found.Adopted != nil {
		spec.Node.K3s = manifest.K3s{}
		spec.Payload = slices.DeleteFunc(spec.Payload, func(c plan.Change) bool {
			return c.Path == paths.K3sBinary || strings.HasPrefix(c.Path, paths.StagedImages)
		})
		spec.Payload = append(spec.Payload, found.Retire...)
	}
	hardware, err := system.ReadHardware(h)
	if err != nil {
		return err
	}
	spec.Entry = hardware.Entry(&manifest.Manifest{Nodes: spec.Config.Nodes, InPlace: &found.InPlace}, found.Name)
	result, err := provision.Plan(livefs.Tree(h.Root), spec)
	if err != nil {
		return err
	}
	if err := system.FindMounts(ctx, h, result, spec.Entry); err != nil {
		return err
	}
	describeInstall(out, found, livefs.Show(h.Root, result.Changes), result.Warnings)
	if dryRun {
		return nil
	}
	if err := service.MayStopByHand(ctx, service.Files(h, found.Adopted).Etcd(), nil, "an install"); err != nil {
		return fmt.Errorf("k3s cannot be restarted now: %w", err)
	}
	if err := writeInstall(h, found, result.Changes); err != nil {
		return hint.With(err, "run this again; %s has what was replaced", replacedDir)
	}
	if _, err := h.Run(ctx, "systemctl", "daemon-reload"); err != nil {
		return err
	}
	if found.Unit != "" {
		if err := h.Services.Stop(ctx, found.Unit); err != nil {
			h.Log.Warn("the old unit was not running", "error", err)
		}
	}
	err = errors.Join(h.Services.Launch(ctx, units.Drain), h.Services.Launch(ctx, units.Firstboot))
	if err := errors.Join(err, os.Remove(h.Path(foundFile))); err != nil {
		return err
	}
	fmt.Fprintf(out, "Installed. %s has a copy of each file that was replaced.\n", replacedDir)
	if len(system.MissingControllers(h)) > 0 {
		fmt.Fprintln(out, "Reboot this machine, for the cgroup flags to take effect.")
	}
	return nil
}

func describeInstall(out io.Writer, found adopt.Found, files []protocol.FileChange, warnings []string) {
	if a := found.Adopted; a == nil {
		fmt.Fprintf(out, "This machine becomes the node %s.\n", found.Name)
	} else {
		fmt.Fprintf(out, "This machine is the k3s %s %s, with its data in %s. "+
			"It keeps those, its token and its workloads; k3s restarts once.\n", a.Role, found.Name, a.DataDir)
		if a.AllowSD {
			warnings = append(warnings, "its data is on an SD card or a stick, which k3s wears out, "+
				"so it is adopted with allow-sd. `prole-firstboot move-data DIR` moves it")
		}
	}
	for _, f := range files {
		fmt.Fprintf(out, "  %-6s %s\n", f.What, f.Path)
	}
	for _, warning := range warnings {
		fmt.Fprintln(out, "warning:", warning)
	}
}

func writeInstall(h host.Host, found adopt.Found, changes []plan.Change) error {
	if !h.Exists(foundFile) {
		// The node writes k3s's two files later.
		kept := append(slices.Clone(changes),
			plan.Remove("/etc/rancher/k3s/config.yaml", ""), plan.Remove("/etc/rancher/k3s/registries.yaml", ""))
		if err := atomicfile.MkdirAll(h.Path(replacedDir), 0o700); err != nil {
			return err
		}
		if _, err := livefs.Keep(h.Root, h.Path(replacedDir), kept); err != nil {
			return err
		}
		text, err := yaml.Marshal(found)
		if err == nil {
			err = h.Write(foundFile, text, 0o600)
		}
		if err != nil {
			return err
		}
	}
	if found.Adopted != nil {
		err := atomicfile.MkdirAll(h.Path(paths.NodeDir), 0o700)
		if err := errors.Join(err, service.Files(h, found.Adopted).Tokens().Save(found.Tokens)); err != nil {
			return err
		}
		changes = slices.Insert(changes, 0, plan.Write(state.AdoptionMark, nil, ""))
	}
	// A k3s unit comes after all that its guard reads, so that k3s can start at whatever point the power fails.
	slices.SortStableFunc(changes, func(a, b plan.Change) int { return cmp.Compare(installRank(a), installRank(b)) })
	for _, c := range changes {
		if err := livefs.Write(h.Root, c); err != nil {
			return err
		}
	}
	return nil
}

func installRank(c plan.Change) int {
	if strings.HasPrefix(c.Path, "/etc/systemd/system/") && strings.HasPrefix(path.Base(c.Path), "k3s") {
		return 1
	}
	return 0
}

// defaultRoute wants a gateway, since connman gives a pod's veth a default route with none.
var defaultRoute = regexp.MustCompile(`(?m)^(\S+)\t00000000\t0*[1-9A-F]`)

func checkSystem(h host.Host, spec provision.Spec) error {
	var uplink string
	if route := defaultRoute.FindStringSubmatch(h.Read("/proc/net/route")); route != nil {
		uplink = route[1]
	}
	debian := regexp.MustCompile(`(?m)^ID(_LIKE)?=.*\b(debian|ubuntu)\b`).MatchString(h.Read("/etc/os-release"))
	switch {
	case h.Exists(paths.Manifest) && !h.Exists(foundFile):
		return hint.With(errors.New("this machine is a node already"), "change it with `prole-image apply`")
	case !h.Exists("/run/systemd/system") || !debian:
		return hint.With(errors.New("this is not Debian, Ubuntu or Raspberry Pi OS, running under systemd"),
			"flash an image instead")
	case spec.Node.Arch != runtime.GOARCH:
		return hint.With(fmt.Errorf("the bundle is for %s, and this program for %s", spec.Node.Arch, runtime.GOARCH),
			"run the prole-firstboot that is in the bundle")
	case h.Exists(foundFile):
	case netconf.IsClusterInterface(uplink):
		return hint.With(fmt.Errorf("this machine's default route is on %s, which is named like an interface of "+
			"containers, and would be left unmanaged", uplink), "rename it, to br0 for example")
	case spec.Config.Tailscale != nil && (h.Exists("/var/lib/tailscale") || h.Exists("/usr/sbin/tailscaled")):
		return hint.With(errors.New("this machine has its own Tailscale, which the config's would replace, "+
			"with another address"), "uninstall it first")
	}
	return nil
}

// findBootDir looks where the Pi's systems mount the firmware's partition, and then where a PC's do.
func findBootDir(h host.Host) string {
	for _, file := range []string{"/boot/firmware/config.txt", "/boot/config.txt", "/boot/efi/EFI"} {
		if h.Exists(file) {
			return path.Dir(file)
		}
	}
	return ""
}

// inspect finds the machine's name, and the k3s that it may run.
func inspect(h host.Host, spec provision.Spec) (found adopt.Found, err error) {
	text, err := h.ReadWhole(foundFile)
	if err != nil {
		return found, err
	}
	if text != "" {
		err = yaml.Unmarshal([]byte(text), &found)
		return found, err
	}
	found, err = adopt.Find(service.Files(h, nil))
	if err != nil {
		return found, err
	}
	a := found.Adopted
	if a == nil {
		found.Name = strings.ToLower(h.Read("/proc/sys/kernel/hostname"))
		if len(validation.IsDNS1123Subdomain(found.Name)) > 0 || found.Name == "localhost" {
			return found, hint.With(fmt.Errorf("the host name %q will not do for a Node", found.Name),
				"give the machine its own with `hostnamectl set-hostname`")
		}
		return found, nil
	}
	switch {
	case spec.Config.Tailscale != nil || spec.Config.External != nil:
		return found, hint.With(errors.New("this machine runs k3s, which cannot be adopted "+
			"into a config with tailscale or external"), "take that section out")
	case a.Role == config.RoleServer && !spec.Node.Role.MayServe():
		return found, hint.With(errors.New("this machine is a k3s server, and the bundle is for agents"),
			"make one without --role")
	case service.Files(h, a).Etcd().Exists() && spec.Config.Servers == 1:
		return found, hint.With(errors.New("this server runs etcd, and the config has servers: 1"),
			"set servers to 3 or 5, and make the bundle again")
	}
	a.AllowSD, err = needsAllowSD(h, spec.Config, &found.InPlace)
	return found, err
}

// needsAllowSD checks every directory that the guard will, which would otherwise stop a k3s that has been running.
func needsAllowSD(h host.Host, cfg *config.Config, inPlace *manifest.InPlace) (needs bool, _ error) {
	hardware, err := system.ReadHardware(h)
	if err != nil {
		return false, err
	}
	m := &manifest.Manifest{Storage: cfg.Storage, Nodes: cfg.Nodes, InPlace: inPlace}
	m.K3s.Server, m.K3s.Agent = cfg.K3s.Server, cfg.K3s.Agent
	own := system.StorageOf(m, hardware.Entry(m, inPlace.Name))
	own.AllowSD = false
	dirs, err := storage.Adopted{
		Manager: storage.New(storage.Host{Root: h.Root}, own, ""), DataDir: inPlace.Adopted.DataDir,
	}.Dirs()
	if err != nil {
		return false, err
	}
	disks := h.Storage(own, "", inPlace)
	for _, dir := range dirs {
		if err := disks.CheckDir(dir); reason.Is(err, reason.DataOnSD) || reason.Is(err, reason.DataOnRemovable) {
			needs = true
		} else if err != nil {
			return false, err
		}
	}
	return needs, nil
}
