//go:build linux

package firstboot

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const sharedUUID = "12345678-1234-5678-90ab-cddeefaabbcc"

// machineWith has one network interface, and files given as paths and contents in turn.
func machineWith(t *testing.T, mac string, files ...string) *node {
	n := &node{manifest: &manifest.Manifest{Cluster: "prole"}}
	n.Host = host.Host{Root: t.TempDir(), Log: slog.New(slog.DiscardHandler),
		SetHostname: func(string) error { return nil }}
	n.disks = storage.New(storage.Host{Root: n.Root}, config.Storage{}, "")
	const link = "/sys/class/net/eth0/"
	for file := range slices.Chunk(append(files, link+"address", mac, link+"type", "1", link+"device", ""), 2) {
		path := n.path(file[0])
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755),
			os.WriteFile(path, []byte(file[1]), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return n
}

func nameOf(t *testing.T, n *node) string {
	t.Helper()
	if err := n.identify(t.Context()); err != nil {
		t.Fatal(err)
	}
	return n.name
}

func TestMachinesThatShareADMINumberGetDifferentNames(t *testing.T) {
	const one, two = "00:00:5e:00:53:01", "00:00:5e:00:53:02"
	for _, file := range serialFiles[1:] {
		name := func(mac, id string) string {
			return nameOf(t, machineWith(t, mac, file, sharedUUID, "/etc/machine-id", id))
		}
		if first := name(one, "a"); first == name(two, "a") || first != name(one, "reflashed") ||
			name("", "a") == name("", "b") {
			t.Errorf("by %s, the names are %s, %s and %s", file, first, name(two, "a"), name(one, "reflashed"))
		}
	}

	// These two are as the first release names them.
	if got := nameOf(t, machineWith(t, one, serialFiles[0], "10000000abcdef01\x00")); got != "prole-8076ce2f" {
		t.Errorf("a Pi is named %s", got)
	}
	if got := nameOf(t, machineWith(t, one)); got != "prole-87924582" {
		t.Errorf("a machine with no number is named %s", got)
	}

	member := machineWith(t, one, serialFiles[1], sharedUUID, "/etc/hostname", "prole-0a1b2c3d\n",
		paths.CardDir+"/card.json", `{"version":1,"clusterID":"c1"}`)
	listed := machineWith(t, one, serialFiles[1], sharedUUID)
	listed.manifest.Nodes = []config.Node{{Match: sharedUUID, Name: "attic"}}
	ids, _ := listed.hardwareIDs()
	kept, given := nameOf(t, member), entryOf(listed.manifest, ids).Name
	if kept != "prole-0a1b2c3d" || given != "attic" {
		t.Errorf("a member is named %s, and a listed machine %s", kept, given)
	}
}

func TestAFileThatCannotBeReadIsNotReplaced(t *testing.T) {
	n := machineWith(t, "00:00:5e:00:53:01", "/etc/machine-id", "a")
	for _, file := range []string{"/etc/hosts", "/etc/fstab"} {
		// A link to itself fails to open, even for root, and can still be replaced.
		if err := os.Symlink(filepath.Base(file), n.path(file)); err != nil {
			t.Fatal(err)
		}
	}
	if nameOf(t, n) == "" || n.bindAtBoot("/mnt/ssd", "/var/lib/rancher/k3s") == nil {
		t.Error("the node has no name, or fstab's failure was not reported")
	}
	for _, file := range []string{"/etc/hosts", "/etc/fstab"} {
		if _, err := os.Readlink(n.path(file)); err != nil {
			t.Errorf("%s now holds %q", file, n.read(file))
		}
	}
}

func TestANameThatCannotBeSavedIsAWarning(t *testing.T) {
	n := machineWith(t, "00:00:5e:00:53:01")
	atomicfile.Interrupt = func(string) error { return syscall.EROFS }
	defer func() { atomicfile.Interrupt = nil }()
	if nameOf(t, n) == "" || !reason.Is(n.cardWarning(), reason.BootDiskUnwritable) {
		t.Errorf("the name is %q, and the warning %v", n.name, n.cardWarning())
	}
}

func TestK3sSettingsNameDirectoriesForTheDataDisk(t *testing.T) {
	m := &manifest.Manifest{Storage: config.Storage{Paths: []string{"/srv/db"}}}
	m.K3s.Server = config.K3sKeys{"etcd-snapshot-dir": config.Scalar("/backups")}
	m.Nodes = []config.Node{{K3s: config.K3sSettings{Server: config.K3sKeys{
		"default-local-storage-path": config.Scalar("/opt/volumes"), "etcd-snapshot-dir": config.Scalar("/not/ours"),
	}}}}
	own := config.Node{K3s: config.K3sSettings{
		Agent: config.K3sKeys{"kubelet-arg+": config.List("root-dir=/srv/kubelet")}}}
	want := []string{"/srv/db", "/backups", "/srv/kubelet", "/opt/volumes"}
	if got := storageOf(m, own).Paths; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
