//go:build linux

package firstboot

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// stopCounter is a service manager that only counts what it is asked to stop.
type stopCounter struct {
	host.Services
	stops int
}

func (s *stopCounter) Stop(context.Context, string) error {
	s.stops++
	return errors.New("no answer")
}

func TestANewProgramThatRefusesTheStorageIsUndoneWithThePodsRunning(t *testing.T) {
	for name, c := range map[string]struct {
		dir, advice         string
		sameProgram, reboot bool
	}{
		"volumes on the card":  {dir: "/opt/volumes", advice: "allow-sd: true"},
		"snapshots on a share": {dir: "/mnt/nas/snapshots", advice: "mounts: [{path:"},
		"the same program":     {dir: "/opt/volumes", sameProgram: true},
		"after a reboot":       {dir: "/opt/volumes", reboot: true},
	} {
		pi := storagetest.New(t, "mmcblk0", storagetest.SD)
		pi.AddDisk("sda", storagetest.USB)
		pi.MountDevice("/var/lib", "sda")
		pi.Mount("/mnt/nas", "0:60", "/", "nfs4 nas:/x rw")
		pi.Write(paths.NodeBinary, "old")
		n, services := testNode(t, new(time.Now())), &stopCounter{}
		n.Root, n.Services, n.guarded = pi.Root, services, false
		n.disks = storage.Adopted{
			Manager: storage.New(storage.Host{Root: pi.Root}, config.Storage{Paths: []string{c.dir}}, ""),
			DataDir: "/var/lib/rancher/k3s",
		}
		card, writes := trial.At(pi.Root), []plan.Change{plan.Write(paths.NodeBinary, []byte("new"), "")}
		err := card.Prepare(&trial.Journal{NewBinary: !c.sameProgram, Boots: []string{n.bootID()}}, writes)
		if err == nil {
			n.trial, err = card.Write(writes)
		}
		if err != nil {
			t.Fatal(err)
		}
		if c.reboot {
			pi.Write("/proc/sys/kernel/random/boot_id", "another")
		}

		refusal := n.guard(t.Context())
		j, err := card.Read()
		if err != nil || refusal == nil {
			t.Fatalf("%s: the guard says %v, and the journal %v", name, refusal, err)
		}
		undone := j.State == trial.Undone && n.read(paths.NodeBinary) == "old" && n.ending == restarting
		if want := c.advice != ""; undone != want || (services.stops == 0) != want ||
			want && (!strings.Contains(j.Why, c.dir) || !strings.Contains(j.Why, c.advice)) {
			t.Errorf("%s: %d stops, and the trial is %s: %q", name, services.stops, j.State, j.Why)
		}
	}
}
