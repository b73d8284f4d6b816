//go:build linux

package firstboot

import (
	"cmp"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func TestANewProgramThatRefusesTheStorageIsUndoneWithThePodsRunning(t *testing.T) {
	for name, c := range map[string]struct {
		dir, advice         string
		sameProgram, reboot bool
	}{
		"volumes on SD":        {dir: "/opt/volumes", advice: "allow-sd: true"},
		"snapshots on a share": {dir: "/mnt/nas/snapshots", advice: "mounts: [{path:"},
		"the same program":     {dir: "/opt/volumes", sameProgram: true},
		"after a reboot":       {dir: "/opt/volumes", reboot: true},
	} {
		pi := storagetest.New(t, "mmcblk0", storagetest.SD)
		pi.AddDisk("sda", storagetest.USB)
		pi.MountDevice("/var/lib", "sda")
		pi.Mount("/mnt/nas", "0:60", "/", "nfs4 nas:/x rw")
		pi.Write(paths.NodeBinary, "old")
		pi.Write("/sys/class/net/lo/type", "772")
		m := nodetest.At(t, pi.Root)
		m.Storage = func(config.Storage, string, *manifest.InPlace) host.Storage {
			disks := storage.New(storage.Host{Root: pi.Root}, config.Storage{Paths: []string{c.dir}}, "")
			return storage.Adopted{Manager: disks, DataDir: "/var/lib/rancher/k3s"}
		}
		store, writes := trial.At(pi.Root), []plan.Change{plan.Write(paths.NodeBinary, []byte("new"), "")}
		prepared := store.Prepare(&trial.Journal{NewBinary: !c.sameProgram, Boots: []string{m.BootID()}}, writes)
		nodetest.Must(store.Write(writes))
		n := nodetest.Must(newNode(m.Host))
		if err := cmp.Or(prepared, n.Machine.Recognise()); err != nil {
			t.Fatal(err)
		}
		if c.reboot {
			pi.Write("/proc/sys/kernel/random/boot_id", "another")
		}

		refusal := n.disks.guard(t.Context())
		j, err := store.Read()
		if err != nil || refusal == nil {
			t.Fatalf("%s: the guard says %v, and the journal %v", name, refusal, err)
		}
		undone := j.State == trial.Undone && m.Read(paths.NodeBinary) == "old" && n.Loop.Ending()
		stops := len(m.Units.Calls())
		if want := c.advice != ""; undone != want || (stops == 0) != want ||
			want && (!strings.Contains(j.Why, c.dir) || !strings.Contains(j.Why, c.advice)) {
			t.Errorf("%s: %d stops, and the trial is %s: %q", name, stops, j.State, j.Why)
		}
	}
}
