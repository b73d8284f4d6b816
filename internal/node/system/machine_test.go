//go:build linux

package system

import (
	"os"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const sharedUUID = "12345678-1234-5678-90ab-cddeefaabbcc"

// machineWith has one network interface, and files given as paths and contents in turn.
func machineWith(t *testing.T, mac string, files ...string) *Machine {
	m := nodetest.New(t)
	const link = "/sys/class/net/eth0/"
	for file := range slices.Chunk(append(files, link+"address", mac, link+"type", "1", link+"device", ""), 2) {
		m.Put(file[0], file[1])
	}
	return NewMachine(m.Host, m.State())
}

func nameOf(t *testing.T, m *Machine) string {
	t.Helper()
	if err := m.Identify(t.Context()); err != nil {
		t.Fatal(err)
	}
	return m.Name()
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

	enrolled := machineWith(t, one, serialFiles[1], sharedUUID, "/etc/hostname", "prole-0a1b2c3d\n",
		paths.BootDiskDir+"/card.json", `{"version":1,"clusterID":"c1"}`)
	listed := machineWith(t, one, serialFiles[1], sharedUUID)
	listed.state.Manifest.Nodes = []config.Node{{Match: sharedUUID, Name: "attic"}}
	if kept, given := nameOf(t, enrolled), nameOf(t, listed); kept != "prole-0a1b2c3d" || given != "attic" {
		t.Errorf("a member is named %s, and a listed machine %s", kept, given)
	}
}

func TestHostsThatCannotBeReadIsNotReplaced(t *testing.T) {
	m := machineWith(t, "00:00:5e:00:53:01", "/etc/machine-id", "a")
	// A link to itself fails to open, even for root, and can still be replaced.
	if err := os.Symlink("hosts", m.host.Path("/etc/hosts")); err != nil || nameOf(t, m) == "" {
		t.Fatalf("the node has no name (%v)", err)
	}
	if _, err := os.Readlink(m.host.Path("/etc/hosts")); err != nil {
		t.Errorf("it now holds %q", m.host.Read("/etc/hosts"))
	}
}

func TestANameThatCannotBeSavedIsAWarning(t *testing.T) {
	m := machineWith(t, "00:00:5e:00:53:01", "/etc/hostname/in-the-way", "")
	if nameOf(t, m) == "" || !reason.Is(m.state.BootDisk.Warning(), reason.BootDiskUnwritable) {
		t.Errorf("the name is %q, and the warning %v", m.Name(), m.state.BootDisk.Warning())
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
	if got := StorageOf(m, own).Paths; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOnlyAMachineWithoutAnEntryLooksForTheDisksOfNamedOnes(t *testing.T) {
	m := &manifest.Manifest{Nodes: []config.Node{
		{Name: "a", Storage: &config.Storage{Data: "LABEL=a"}},
		{Name: "b", Match: "abcd", Storage: &config.Storage{Data: "LABEL=b"}},
		{Name: "c", Storage: &config.Storage{Data: config.DataAuto}},
		{Name: "d"},
	}}
	nameless, named := StorageOf(m, config.Node{}).NamedData, StorageOf(m, m.Nodes[3]).NamedData
	if !slices.Equal(nameless, []string{"LABEL=a"}) || named != nil {
		t.Errorf("without an entry it looks for %q, and with one for %q", nameless, named)
	}
}
