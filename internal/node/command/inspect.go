//go:build linux

package command

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"runtime"
	"strings"

	"gopkg.in/yaml.v3"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/adopt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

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
	own := system.StorageOf(m, hardware.Entry(m))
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
