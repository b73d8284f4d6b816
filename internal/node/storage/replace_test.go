//go:build linux

package storage

import (
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// using has the data disk seem to hold so many bytes. The directory that plays it is on a far larger filesystem.
func (n *node) using(bytes uint64) {
	n.mgr.host.statfs = func(_ string, fs *syscall.Statfs_t) error {
		*fs = syscall.Statfs_t{Bsize: 1, Blocks: bytes}
		return nil
	}
}

func (n *node) replace(name string) (protocol.Moved, error) {
	n.using(1 << 20)
	disks, err := n.mgr.Replacements(n.t.Context())
	i := slices.IndexFunc(disks, func(d protocol.Disk) bool { return d.Name == name })
	if err != nil || i < 0 {
		return protocol.Moved{}, errors.Join(err, os.ErrNotExist)
	}
	return n.mgr.Replace(n.t.Context(), name, disks[i].Fingerprint, func() error { return nil })
}

func (n *node) mustReplace(name string) protocol.Moved {
	n.t.Helper()
	moved, err := n.replace(name)
	check(n.t, err)
	n.wantData(name)
	return moved
}

func (n *node) wantData(name string) {
	n.t.Helper()
	if device := n.mustMount(); device != "/dev/"+name {
		n.t.Fatalf("the data disk is %s, and not %s", device, name)
	}
	n.wantFile(nodeFile, "pi1")
}

func (n *node) wantRefusal(name, why string) {
	n.t.Helper()
	before := n.checksum(name)
	if _, err := n.replace(name); err == nil || !strings.Contains(err.Error(), why) || n.checksum(name) != before {
		n.t.Errorf("a move to %s gave %v, want %q with nothing erased", name, err, why)
	}
}

func (n *node) reflash() {
	n.reboot()
	check(n.t, os.Remove(n.Path(recordFile)))
}

// failing makes each command that begins so fail.
func (n *node) failing(prefix, message string) {
	n.Around = func(command string, do func() error) error {
		if strings.HasPrefix(command, prefix) {
			return errors.New(message)
		}
		return do()
	}
}

func piWithASpare(t *testing.T) *node {
	n := runningPi(t)
	n.AddDisk("sdb", st.USB)
	return n
}

func pcWithASpare(t *testing.T) *node {
	n := newNode(t, "sda", st.SATA)
	n.mustMount()
	n.Write(nodeFile, "pi1")
	n.AddDisk("sdb", st.USB)
	return n
}

func TestAReplacedDiskIsNeverChosenAgain(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	if moved := n.mustReplace("sdb"); moved != (protocol.Moved{Device: "/dev/sdb"}) {
		t.Errorf("the outcome is %+v", moved)
	}
	n.wantRefusal("sdb", "on it already")
	n.AddDisk("sdc", st.USB)
	n.mustReplace("sdc")
	n.reflash()
	n.wantData("sdc")

	n.reboot()
	newest := n.Pull("sdc")
	n.mustRefuse(reason.DataDiskMissing)
	n.reflash()
	n.AddDisk("sdd", st.USB)
	n.mustRefuse(reason.DataDiskMissing, "was moved to")
	n.Plug("sdc", st.USB, newest)
	n.wantData("sdc")

	_, err := n.Run(t.Context(), "mount", "-t", "ext4", "-o", "ro", n.dev("sda"), n.Path(copyDir))
	check(t, err)
	n.wantFile(copyDir+strings.TrimPrefix(nodeFile, paths.DataMount), "pi1")
}

func TestAnOldDiskThatTakesNoMark(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	n.AddOption(paths.DataMount, "emergency_ro")
	n.failing("e2label /dev/sda", "Input/output error")
	if moved := n.mustReplace("sdb"); !moved.Unmarked || n.ran("mount -o remount") > 0 {
		t.Errorf("the outcome is %+v, after %q", moved, n.Commands)
	}
	n.reboot()
	slow := n.Pull("sdb")
	n.mustRefuse(reason.DataDiskMissing)

	n.reflash()
	_, err := n.mgr.Mount(t.Context())
	wantCode(t, err, reason.DataDiskSettling)
	n.Plug("sdb", st.USB, slow)
	n.wantData("sdb")

	// It takes writes again after the next power cycle.
	n.Around = nil
	n.reboot()
	n.wantData("sdb")
	n.reflash()
	n.Pull("sdb")
	n.mustRefuse(reason.DataDiskMissing, "was moved to")
}

func TestADiskThatDoesNotMountIsStillMoved(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	n.reboot()
	n.Set("sda", "ro", "1")
	n.mustRefuse(reason.DataDiskReadOnly)
	n.mustReplace("sdb")
}

func TestADiskIsReadWithoutItsJournalOnlyOnceThatIsReplayed(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	n.reboot()
	replays := false
	n.Around = func(command string, do func() error) error {
		switch {
		case strings.HasPrefix(command, "mount -t ext4 -o ro,noatime"):
			return errors.New("structure needs cleaning")
		case strings.Contains(command, "journal_only") && !replays:
			return errors.New("input/output error")
		}
		return do()
	}
	n.wantRefusal("sdb", "cannot be mounted")
	replays = true
	n.mustReplace("sdb")
}

func TestAFailedCopySwitchesNothing(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	wantFailure := func(naming string) {
		t.Helper()
		if _, err := n.replace("sdb"); err == nil || !strings.Contains(err.Error(), naming) {
			t.Errorf("got %v, which does not name %s", err, naming)
		}
		n.Around = nil
		n.wantData("sda")
		if err := n.mgr.Health(); reason.Is(err, reason.DataDiskReadOnly) {
			t.Error(err)
		}
	}
	n.failing("cp", "cp: error reading 'db/wal': Input/output error")
	wantFailure("db/wal")
	n.Around = func(command string, do func() error) error {
		if strings.HasPrefix(command, "sync") {
			n.Write(copyDir+strings.TrimPrefix(nodeFile, paths.DataMount), "pi2")
		}
		return do()
	}
	wantFailure(nodeFile)
	n.reflash()
	n.wantData("sda")
	n.mustReplace("sdb")
}

func TestWhatReplaceRefuses(t *testing.T) {
	t.Parallel()
	n := piWithASpare(t)
	n.wantRefusal("mmcblk0", "running system")
	n.using(st.DiskSize)
	if disks, err := n.mgr.Replacements(t.Context()); err != nil || !strings.Contains(disks[2].Refusal, "too small") {
		t.Errorf("the disks are %+v (%v)", disks, err)
	}
	n.using(0)
	_, err := n.mgr.Replace(t.Context(), "sdb", "another", func() error { return errors.New("it was drained") })
	if err == nil || !strings.Contains(err.Error(), "no longer what was shown") {
		t.Errorf("with another fingerprint: %v", err)
	}
	n.Write("/etc/fstab", "UUID="+n.UUID("sda")+" /srv ext4 defaults\n")
	n.wantRefusal("sdb", "/srv")
	n.Write("/etc/fstab", "")
	n.AddOption("/", "ro")
	n.wantRefusal("sdb", "would not remember")
	n.takeOut()
	n.wantRefusal("sdb", "no data disk to read")
}

func TestReplacingANamedDisk(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"LABEL", "UUID", "path"} {
		n := newPi(t)
		n.AddDisk("sda", st.USB)
		n.AddDisk("sdb", st.USB)
		n.mkfs("sda", "k3s")
		n.configure(config.Storage{
			Data: map[string]string{"LABEL": "LABEL=k3s", "UUID": "UUID=" + n.UUID("sda"), "path": "/dev/sda"}[kind],
		})
		n.mustMount()
		n.Write(nodeFile, "pi1")
		n.mustReplace("sdb")
		n.reflash()
		n.wantData("sdb")
		n.reflash()
		n.Pull("sda")
		n.wantData("sdb")
		if kind == "path" {
			n.reflash()
			n.AddDisk("sda", st.USB)
			n.mkfs("sda", "photos")
			n.wantData("sdb")
			n.reflash()
			n.configure(config.Storage{Data: "/dev/sdc"})
			n.mustRefuse(reason.DataDiskMissing, "storage.data")
		}
	}
}

func TestANodeThatIsFlashedWithoutItsNameFindsItsDisk(t *testing.T) {
	t.Parallel()
	for _, wider := range []string{config.DataAuto, "/dev/sdb"} {
		n := newPi(t)
		n.AddDisk("sda", st.USB)
		n.mkfs("sda", "k3s")
		nameless := config.Storage{Data: wider, NamedData: []string{"LABEL=gone", "/dev/sda", "/dev/mmcblk0p2"}}
		n.configure(nameless)
		if _, err := n.mount(); err == nil {
			t.Errorf("with %s, a machine has taken a disk that no node has used", wider)
		}
		n.configure(config.Storage{Data: "/dev/sda"})
		n.mustMount()
		n.Write(nodeFile, "pi1")
		n.AddDisk("sdb", st.USB)
		n.reflash()
		n.configure(nameless)
		n.wantData("sda")
	}
}

func TestReplacingRoot(t *testing.T) {
	t.Parallel()
	n := pcWithASpare(t)
	n.wantFile(n.mustReplace("sdb").Aside+strings.TrimPrefix(nodeFile, paths.DataMount), "pi1")
	n.reflash()
	n.wantData("sdb")
}

// cutReplace cuts a move at a moment after the node has stopped, before which nothing is written.
func (n *node) cutReplace(moment int) (where string) {
	n.using(0)
	restore := func() string { return "" }
	_, _ = n.mgr.Replace(n.t.Context(), "sdb", n.listed("sdb").Fingerprint, func() error {
		restore = n.cutAt(moment)
		return nil
	})
	return restore()
}

// wantOneDiskAfter checks that the node runs, can finish its move, and then has what it has written meanwhile.
func (n *node) wantOneDiskAfter(where string) (switched bool) {
	n.t.Helper()
	device, err := n.mount()
	err = errors.Join(err, n.guard())
	if health := n.mgr.Health(); err != nil || reason.Is(health, reason.DataDiskReadOnly) {
		n.t.Fatalf("cut %s: %v", where, errors.Join(err, health))
	}
	n.Write(nodeFile+".since", where)
	if device != "/dev/sdb" {
		_, err := n.replace("sdb")
		check(n.t, err)
	}
	n.reflash()
	n.wantData("sdb")
	n.wantFile(nodeFile+".since", where)
	return device == "/dev/sdb"
}

func TestReplaceInterruptedAnywhere(t *testing.T) {
	afters := []func(*node){(*node).reboot, func(n *node) { n.mgr = n.newManager() }, (*node).reflash}
	for name, c := range map[string]struct {
		setUp  func(*testing.T) *node
		afters []func(*node)
	}{"a data disk": {piWithASpare, afters}, "root": {pcWithASpare, afters[:2]}} {
		t.Run(name, func(t *testing.T) {
			switched := map[bool]int{}
			for moment := 0; ; moment++ {
				n := c.setUp(t)
				where := n.cutReplace(moment)
				if where == "" {
					break
				}
				if strings.HasPrefix(where, "before ") && !strings.Contains(where, "mkfs") {
					continue // the disks are as they were a moment earlier
				}
				c.afters[moment%len(c.afters)](n)
				switched[n.wantOneDiskAfter(where)]++
				// Elsewhere the sequels take turns. Around the switch each one counts.
				near := strings.Contains(where, "e2label") || strings.Contains(where, "remount") ||
					strings.HasSuffix(where, recordFile)
				for i := 1; near && i < len(c.afters); i++ {
					n = c.setUp(t)
					n.cutReplace(moment)
					c.afters[(moment+i)%len(c.afters)](n)
					n.wantOneDiskAfter(where)
				}
			}
			if switched[false] == 0 || switched[true] == 0 {
				t.Errorf("the cuts were not on both sides of the switch: %v", switched)
			}
		})
	}
}
