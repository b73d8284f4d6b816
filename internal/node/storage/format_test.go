//go:build linux

package storage

import (
	"errors"
	"path"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

var errPowerCut = errors.New("power cut")

// cutAt lets the given number of moments pass, one before and one after each
// write and each command, and makes everything fail from then on. The function
// that it returns restores the power, and says where it was cut, if it was.
func (n *node) cutAt(moments int) (restore func() string) {
	var where string
	moment := func(what string) error {
		if moments--; moments == -1 {
			where = what
		}
		if moments < 0 {
			return errPowerCut
		}
		return nil
	}
	atomicfile.Interrupt = moment
	n.t.Cleanup(func() { atomicfile.Interrupt = nil })
	n.Around = func(command string, do func() error) error {
		if err := moment("before " + command); err != nil {
			return err
		}
		err := do()
		if strings.HasPrefix(command, "blkid") || strings.HasPrefix(command, "debugfs") {
			return err // it changes nothing, so after is as good as before
		}
		if strings.HasPrefix(command, "mkfs") && moment("during "+command) != nil {
			args := strings.Fields(command)
			n.pokeDisk(path.Base(args[len(args)-2]), 1024, make([]byte, 1024)) // the superblock is written last
		}
		if cut := moment("after " + command); cut != nil {
			return cut
		}
		return err
	}
	return func() string {
		atomicfile.Interrupt, n.Around = nil, nil
		return where
	}
}

func TestInterruptedAnywhere(t *testing.T) {
	mount := func(n *node) error {
		_, err := n.mount()
		return err
	}
	for name, c := range map[string]struct {
		setUp func(*testing.T) *node
		act   func(*node) error
		// holdsState is set where the disk has nodeFile, and so must not be formatted.
		holdsState bool
	}{
		"a blank disk": {setUp: func(t *testing.T) *node {
			n := newPi(t)
			n.AddDisk("sda", st.USB)
			n.Write(settingsDir+"/k3s/x.yaml", "")
			return n
		}, act: mount},
		"an empty partition": {setUp: func(t *testing.T) *node {
			n := newPi(t)
			n.AddDisk("sda", st.USB)
			n.poke(446, append([]byte{0, 0, 0, 0, 0x0c, 0, 0, 0, 0, 8, 0, 0, 0, 0xf8, 1}, make([]byte, 49)...))
			n.poke(510, []byte{0x55, 0xaa})
			n.Tool("mkfs.vfat", n.dev(n.AddPartition("sda", 1)))
			return n
		}, act: mount},
		"root": {setUp: func(t *testing.T) *node { return newNode(t, "sda", st.SATA) }, act: mount},
		"a claim": {setUp: func(t *testing.T) *node {
			n := newPi(t)
			n.AddDisk("sda", st.USB)
			n.mkfs("sda", "photos")
			return n
		}, act: func(n *node) error {
			if _, err := n.mgr.Mount(n.t.Context()); !reason.Is(err, reason.DataDiskChoice) {
				return err
			}
			disks, err := n.mgr.Disks(n.t.Context())
			if err == nil {
				err = n.mgr.Claim(n.t.Context(), "sda", disks[1].Fingerprint)
			}
			return err
		}},
		"a reflashed node and a named disk": {setUp: func(t *testing.T) *node {
			n := newPi(t)
			n.configure(config.Storage{Data: "LABEL=k3s"})
			n.AddDisk("sda", st.USB)
			n.mkfs("sda", "k3s")
			n.mustMount()
			n.Write(nodeFile, "pi1")
			n.reboot()
			n.Write(recordFile, `{"version":1}`)
			return n
		}, act: mount, holdsState: true},
		"a pulled disk": {setUp: func(t *testing.T) *node {
			n := runningPi(t)
			n.Plug("sda", st.USB, n.Pull("sda"))
			return n
		}, act: func(n *node) error { return n.mgr.Release(n.t.Context()) }, holdsState: true},
	} {
		t.Run(name, func(t *testing.T) {
			for moments := 0; ; moments++ {
				n := c.setUp(t)
				restore := n.cutAt(moments)
				_ = c.act(n) // what counts is how the next try ends
				where := restore()
				if where == "" {
					t.Logf("cut at %d moments", moments)
					if moments == 0 {
						t.Error("nothing was interrupted")
					}
					return
				}
				// A failure leaves the mounts in place and a power cut does not. Neighbouring
				// moments leave the disks alike, so taking turns tries each state both ways.
				if moments%2 == 0 {
					n.reboot()
				}
				if err := errors.Join(c.act(n), mount(n), n.guard()); err != nil {
					t.Fatalf("cut %s: %v", where, err)
				}
				if c.holdsState {
					n.wantFile(nodeFile, "pi1")
				}
				if saved, err := n.mgr.BootRecord(); err != nil || saved.Format != nil {
					t.Fatalf("cut %s: the boot disk holds %+v (%v)", where, saved, err)
				} else if !saved.OnRoot {
					n.Tool("e2fsck", "-fn", n.dev("sda"))
				}
			}
		})
	}
}

// cutAfterMkfs returns a machine that lost power just as mkfs ended on sda.
func cutAfterMkfs(t *testing.T) *node {
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.Around = func(command string, do func() error) error {
		if err := do(); err != nil || !strings.HasPrefix(command, "mkfs") {
			return err
		}
		return errPowerCut
	}
	_, err := n.mount()
	wantCode(t, err, reason.DataDiskUnusable)
	n.Around, n.Commands = nil, nil
	n.reboot()
	return n
}

func TestOnlyTheRecordedFormatIsRedone(t *testing.T) {
	t.Run("unfinished, beside a blank twin", func(t *testing.T) {
		n := cutAfterMkfs(t)
		n.poke(1024, make([]byte, 1024))
		n.Plug("sdb", st.USB, n.Pull("sda"))
		n.AddDisk("sda", st.USB)
		if data := n.mustMount(); data != "/dev/sdb" {
			t.Errorf("took %s", data)
		}
	})
	t.Run("formatted by its owner since", func(t *testing.T) {
		n := cutAfterMkfs(t)
		n.mkfs("sda", "photos", "32M") // the stamp survives
		n.mustRefuse(reason.DataDiskChoice, "photos")
	})
	t.Run("swapped for an encrypted twin", func(t *testing.T) {
		n := cutAfterMkfs(t)
		n.Pull("sda")
		n.AddDisk("sda", st.USB)
		n.poke(0, []byte("no signature"))
		n.mustRefuse(reason.DataDiskChoice, "unknown kind")
	})
	t.Run("used by another node since", func(t *testing.T) {
		n := cutAfterMkfs(t)
		n.Tool("debugfs", "-w", "-R", "ssv mtime 20300101", n.dev("sda"))
		n.mustMount()
		if n.ran("mkfs")+n.ran("wipefs") > 0 {
			t.Errorf("ran %q", n.Commands)
		}
	})
	t.Run("finished, and its superblock lost later", func(t *testing.T) {
		n := cutAfterMkfs(t)
		n.mustMount()
		n.reboot()
		n.poke(1024, make([]byte, 1024))
		n.mustRefuse(reason.DataDiskMissing)
	})
}

func TestADiskSwappedAfterTheSurveyIsNotFormatted(t *testing.T) {
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	blank := n.checksum("sda")
	atomicfile.Interrupt = func(string) error {
		n.Set("sda", "diskseq", "99")
		return nil
	}
	defer func() { atomicfile.Interrupt = nil }()
	_, err := n.mount()
	wantCode(t, err, reason.DataDiskUnusable, "another disk")
	if n.checksum("sda") != blank {
		t.Error("the disk was written to")
	}
}
