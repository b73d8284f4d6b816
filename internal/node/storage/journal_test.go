//go:build linux

package storage

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

// withJournald installs the unit, and plays journald's flag. The machine ID is 32 times digit.
func (n *node) withJournald(digit, boot string) (id string) {
	id = strings.Repeat(digit, 32)
	n.Write(units.JournalFile, "")
	n.Write("/etc/machine-id", id+"\n")
	n.Write("/proc/sys/kernel/random/boot_id", boot+"\n")
	n.Around = func(command string, do func() error) error {
		switch command {
		case "journalctl --flush":
			n.Write(flushedFlag, "")
		case "journalctl --relinquish-var", "stop " + units.Journal:
			_ = os.Remove(n.Path(flushedFlag))
		}
		return do()
	}
	return id
}

func TestJournalGoesToTheDataDiskAndLetsGoOfIt(t *testing.T) {
	n := runningPi(t)
	if slices.Contains(n.MountPoints(), paths.Journal) || n.ran("journalctl") > 0 {
		t.Fatalf("a machine without the unit has lost its own settings: %q", n.Commands)
	}

	// Until `apply`, journald has written to the card.
	id := n.withJournald("a", "boot-1")
	n.Write(flushedFlag, "")
	n.Write(paths.Journal+"/"+id+"/system.journal", "from the card")
	n.mustMount()
	n.mustMount()
	if !slices.Contains(n.MountPoints(), paths.Journal) || n.ran("journalctl --flush") != 1 ||
		n.ran("journalctl --relinquish-var") != 1 || n.ran("chattr +i "+paths.Journal) != 1 {
		t.Fatalf("the commands are %q", n.Commands)
	}
	if !n.mgr.host.absent(paths.Journal + "/" + id) {
		t.Error("the card still has a directory for journald to write to")
	}

	// journald has fallen back to memory.
	check(t, os.Remove(n.Path(flushedFlag)))
	n.Clock = n.Clock.Add(time.Hour)
	n.mustMount()
	n.wantFile(flushedFlag, "")

	n.Write(paths.JournalSource+"/"+id+"/system.journal", "before the reflash")
	disk := n.Pull("sda")
	_, err := n.mount()
	wantCode(t, err, reason.DataDiskMissing)
	check(t, n.mgr.Release(t.Context()))
	if slices.Contains(n.MountPoints(), paths.Journal) || !n.mgr.host.absent(flushedFlag) {
		t.Error("journald keeps the pulled disk")
	}

	n = newPi(t)
	id = n.withJournald("b", "boot-2")
	n.Symlink("../log.hdd/journal", paths.Journal)
	n.Plug("sda", storagetest.USB, disk)
	n.mustMount()
	n.wantFile(flushedFlag, "")
	n.wantFile(paths.JournalSource+"/"+paths.JournalBoots, "boot-1\nboot-2\n")
	files, _ := filepath.Glob(n.Path(paths.JournalSource + "/*/*"))
	elsewhere := func(file string) bool { return !strings.Contains(file, id+"/system@") }
	if len(files) != 2 || slices.ContainsFunc(files, elsewhere) {
		t.Errorf("the earlier journals are %q, and not in the new machine ID's directory", files)
	}
}

func TestJournalStaysOffAnSDCard(t *testing.T) {
	n := newPi(t)
	n.configure(config.Storage{AllowSD: true})
	n.withJournald("a", "boot-1")
	n.Write(flushedFlag, "")
	n.mustMount()
	if n.ran("journalctl --flush") > 0 || !n.mgr.host.absent(flushedFlag) || !n.mgr.host.absent(paths.JournalSource) {
		t.Errorf("the commands are %q", n.Commands)
	}
}
