//go:build linux

package command

import (
	"os"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
)

func TestAnAdoptedMachinePassesItsGuard(t *testing.T) {
	snapshots := config.K3sKeys{"etcd-snapshot-dir": config.Scalar("/backups")}
	for name, c := range map[string]struct {
		file, text      string
		its, configured config.K3sKeys
		needs           bool
	}{
		"all on the disk": {file: "/opt/other"},
		"Longhorn":        {file: "/var/lib/longhorn/replicas/a", needs: true},
		"its own key":     {file: "/opt/other", its: snapshots, needs: true},
		"the config's":    {file: "/opt/other", configured: snapshots, needs: true},
		"a drop-in":       {file: "/etc/rancher/k3s/config.yaml.d/a.yaml", text: "etcd-snapshot-dir: /b", needs: true},
	} {
		pi := storagetest.New(t, "mmcblk0", storagetest.SD)
		pi.AddDisk("sda", storagetest.USB)
		pi.MountDevice("/srv/k3s", "sda")
		pi.MountDevice("/var/lib/kubelet", "sda")
		pi.Write(c.file, c.text)
		pi.Write("/sys/class/net/lo/type", "772")
		h := host.Host{Root: pi.Root}
		h.Storage = func(cfg config.Storage, _ string, in *manifest.InPlace) host.Storage {
			disks := storage.New(storage.Host{Root: pi.Root}, cfg, "")
			return storage.Adopted{Manager: disks, DataDir: in.Adopted.DataDir}
		}
		found := &manifest.Adopted{DataDir: "/srv/k3s", Keys: c.its}
		m := &manifest.Manifest{InPlace: &manifest.InPlace{Adopted: found}}
		cfg := &config.Config{}
		cfg.K3s.Server, m.K3s.Server = c.configured, c.configured

		needs, err := needsAllowSD(h, cfg, m.InPlace)
		if err != nil || needs != c.needs {
			t.Errorf("%s: got %t, %v", name, needs, err)
		}
		found.AllowSD = needs
		if err := h.Storage(system.StorageOf(m, config.Node{}), "", m.InPlace).Guard(); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestAnFstabThatCannotBeReadIsNotReplaced(t *testing.T) {
	m := nodetest.New(t)
	// A link to itself fails to open, even for root, and can still be replaced.
	if err := os.Symlink("fstab", m.Path("/etc/fstab")); err != nil {
		t.Fatal(err)
	}
	err := bindAtBoot(m.Host, "/mnt/ssd", "/var/lib/rancher/k3s")
	if _, replaced := os.Readlink(m.Path("/etc/fstab")); err == nil || replaced != nil {
		t.Errorf("got %v, and it now holds %q", err, m.Read("/etc/fstab"))
	}
}
