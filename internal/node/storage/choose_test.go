//go:build linux

package storage

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestTheOneBlankDiskIsFormatted(t *testing.T) {
	t.Parallel()
	for name, bus := range map[string]st.Bus{"sda": st.USB, "vda": st.Virtio, "nvme0n1": st.NVMe, "mmcblk1": st.EMMC} {
		t.Run(name, func(t *testing.T) {
			n := newPi(t)
			n.AddDisk(name, bus)
			n.AddDisk("sdz", st.SATA)
			n.mkfs("sdz", "photos")
			photos := n.checksum("sdz")

			data := n.mustMount()
			if want := "/dev/" + name; data != want {
				t.Errorf("got %+v, want %+v", data, want)
			}
			n.Tool("e2fsck", "-fn", n.dev(name))
			n.wantRecord(BootRecord{Version: 1, DataUUID: n.UUID(name)})
			if info, err := os.Stat(n.Path(paths.NodeDir)); err != nil || info.Mode().Perm() != 0o700 {
				t.Errorf("the node's directory is %v (%v)", info, err)
			}
			if got := n.ran("chattr +i"); got != 1+len(paths.Binds)+len(paths.VolumeDirs) {
				t.Errorf("%d mount points were made immutable", got)
			}
			if n.checksum("sdz") != photos {
				t.Error("the other disk was changed")
			}
		})
	}
}

func TestNothingIsFormattedInDoubt(t *testing.T) {
	t.Parallel()
	dataAt := func(offset int64) func(*node) { return func(n *node) { n.poke(offset, []byte{1}) } }
	set := func(attribute, value string) func(*node) { return func(n *node) { n.Set("sda", attribute, value) } }
	for name, c := range map[string]struct {
		setUp  func(*node)
		code   reason.Code
		detail string
	}{
		"two blank disks": {func(n *node) { n.AddDisk("sdb", st.USB) }, reason.DataDiskChoice,
			"sda (Acme Disk, 0.1 GB, blank); sdb ("},
		"someone's files": {func(n *node) { n.mkfs("sda", "my photos") },
			reason.DataDiskChoice, "ext4 labelled my photos"},
		"a hostile label": {func(n *node) { n.mkfs("sda", "\x1b[2J") }, reason.DataDiskChoice, `labelled \x1b[2J`},
		"a deleted partition": {func(n *node) {
			n.Tool("sgdisk", "-o", n.dev("sda"))
			n.poke(1<<20+1080, []byte{0x53, 0xef})
		}, reason.DataDiskChoice, "a gpt partition table"},
		"a partition":        {func(n *node) { n.AddPartition("sda", 1) }, reason.DataDiskChoice, "a partition"},
		"data at the start":  {dataAt(3 << 20), reason.DataDiskChoice, "unknown kind"},
		"data in the middle": {dataAt(42 << 20), reason.DataDiskChoice, "unknown kind"},
		"data at the end":    {dataAt(st.DiskSize - 1), reason.DataDiskChoice, "unknown kind"},
		"another cluster's":  {func(n *node) { n.mkfs("sda", "prole-0123456789") }, reason.DataDiskForeign, "sda"},
		"a card in a reader": {set("removable", "1"), reason.DataOnRemovable, "sda"},
		"a reader that lies": {set("device/model", "SD/MMC"), reason.DataOnRemovable, "sda"},
		"read-only":          {set("ro", "1"), reason.DataOnSD, "SD card mmcblk0"},
		"an empty slot":      {set("size", "0"), reason.DataOnSD, "SD card mmcblk0"},
		"tiny":               {set("size", "2048"), reason.DataOnSD, "SD card mmcblk0"},
		"offline":            {set("device/state", "offline"), reason.DataOnSD, "SD card mmcblk0"},
		"mounted":            {func(n *node) { n.MountDevice("/mnt", "sda") }, reason.DataOnSD, "no other disk"},
		"under plain dm":     {func(n *node) { n.AddLayer("dm-0", "sda") }, reason.DataOnSD, "no other disk"},
		"swap": {func(n *node) {
			n.Write("/proc/swaps", "Filename\n/dev/sda partition 1 0 -2\n")
		}, reason.DataOnSD, "no other disk"},
		"wanted for a mount": {func(n *node) {
			n.configure(config.Storage{Mounts: []config.Mount{{Path: "/mnt", Device: "/dev/sda"}}})
		}, reason.DataOnSD, "no other disk"},
		"beside an unreadable disk": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			check(n.t, os.Truncate(n.dev("sdb"), 0))
		}, reason.DataDiskUnusable, "sdb"},
		"blkid fails": {func(n *node) {
			n.Around = func(string, func() error) error { return errors.New("killed") }
		}, reason.DataDiskUnusable, "killed"},
		"two disks of this cluster": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			n.mkfs("sda", n.mgr.host.label())
			n.mkfs("sdb", n.mgr.host.label())
		}, reason.DataDiskChoice, "sda and sdb"},
		"beside our write-protected disk": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			n.mkfs("sdb", n.mgr.host.label())
			n.Set("sdb", "ro", "1")
		}, reason.DataDiskReadOnly, "sdb"},
		"named in the config": {func(n *node) {
			n.configure(config.Storage{Data: "/dev/sda"})
		}, reason.DataDiskUnusable, "/dev/sda"},
		"the named one is late": {func(n *node) {
			n.configure(config.Storage{Data: "LABEL=k3s"})
		}, reason.DataDiskMissing, "LABEL=k3s"},
		"a boot record from a newer release": {func(n *node) {
			n.Write(recordFile, `{"version":2,"dataUUID":["a","b"]}`)
		}, reason.StateFromNewerNode, recordFile},
		"a garbled boot record": {func(n *node) { n.Write(recordFile, "{}") }, reason.StepFailed, recordFile},
	} {
		t.Run(name, func(t *testing.T) {
			n := newPi(t)
			n.AddDisk("sda", st.USB)
			c.setUp(n)
			n.mustRefuse(c.code, c.detail)
		})
	}
}

func TestWhatIsNoDiskIsNoCandidate(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	for name, bus := range map[string]st.Bus{
		"mmcblk1boot0": st.EMMC, "mmcblk1rpmb": st.EMMC, "mmcblk2": st.SD, "zram0": st.Virtual, "ram0": st.Virtual,
		"sr0": st.SATA, "nvme0c0n1": st.NVMe, "sdi": st.ISCSI, "vda": st.Virtio,
	} {
		n.AddDisk(name, bus)
	}
	n.AddLoop("loop0", "/var/file")
	n.Set("vda", "ro", "1")
	n.mustRefuse(reason.DataOnSD, "SD card mmcblk0")

	n.AddDisk("sda", st.USB)
	if data := n.mustMount(); data != "/dev/sda" {
		t.Errorf("took %s", data)
	}
}

func TestRootIsUsedWhereItPasses(t *testing.T) {
	t.Parallel()
	for name, bus := range map[string]st.Bus{"nvme0n1": st.NVMe, "mmcblk0": st.EMMC, "mmcblk1": st.SD} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, name, bus)
			n.configure(config.Storage{AllowSD: bus == st.SD})
			n.AddDisk("sda", st.USB)
			if bus == st.SD {
				n.mkfs("sda", "photos")
			}
			want := "/dev/" + name + "p2"
			if data := n.mustMount(); data != want || n.ran("mkfs") > 0 {
				t.Errorf("got %+v after %q", data, n.Commands)
			}
			// A data disk that turns up later does not take the node over.
			n.mkfs("sda", n.mgr.host.label())
			n.reboot()
			if data := n.mustMount(); data != want {
				t.Errorf("after a reboot, got %+v", data)
			}
		})
	}
}

func TestAReflashedNodeFindsItsSlowDisk(t *testing.T) {
	t.Parallel()
	for name, bus := range map[string]st.Bus{"before a blank disk": st.SD, "before root": st.EMMC} {
		t.Run(name, func(t *testing.T) {
			old := runningPi(t).takeOut()
			n := newNode(t, "mmcblk0", bus)
			wait := func(d time.Duration) {
				t.Helper()
				n.Clock = n.Clock.Add(d)
				_, err := n.mgr.Mount(t.Context())
				wantCode(t, err, reason.DataDiskSettling)
			}
			n.AddDisk("sda", st.USB)
			wait(0)
			wait(settleTime - time.Second)
			n.AddDisk("sdc", st.USB) // each change starts the wait again
			n.mkfs("sdc", "photos")
			wait(2 * time.Second)
			n.Write("/sys/class/scsi_disk/9:0:0:0/device/state", "running\n")
			wait(0)
			wait(3 * settleTime)

			n.Write("/sys/class/scsi_disk/9:0:0:0/device/block/sdb/dev", "")
			n.Plug("sdb", st.USB, old)
			if data := n.mustMount(); data != "/dev/sdb" || n.ran("mkfs") > 0 {
				t.Errorf("got %+v after %q", data, n.Commands)
			}
			n.wantFile(nodeFile, "pi1")
		})
	}
}

func TestTheDiskWaitBeginsAtTheKernelsLastNewsOfADisk(t *testing.T) {
	t.Parallel()
	const (
		card = "6,1,2000000,-;mmcblk0: mmc0:aaaa SC32G 29.7 GiB\n SUBSYSTEM=mmc\n"
		link = "6,2,19000000,-;bcmgenet fd580000.ethernet eth0: Link is Up\n"
	)
	for name, tc := range map[string]struct {
		log, uptime, busy string
		want              time.Duration
	}{
		"long ago":            {card + link, "20", "", 0},
		"lately":              {card, "6", "", 6 * time.Second},
		"a disk on its way":   {card + "6,3,19000000,-;usb 2-1: new USB device\n", "20", "", 9 * time.Second},
		"one that was lost":   {card + "6,3,17000000,-;usb 2-1: USB disconnect\n", "20", "", 7 * time.Second},
		"a slow SATA link":    {card + "4,3,18000000,-;ata1: link is slow to respond\n", "20", "", 8 * time.Second},
		"a SAS controller":    {card + "6,3,18000000,-;mpt3sas_cm0: port enable\n", "20", "", 8 * time.Second},
		"drivers yet to load": {card, "20", "/run/udev/queue", settleTime},
		"one spinning up":     {card, "20", "/sys/class/scsi_disk/9:0:0:0/device/state", spinUpTime},
		"a log without disks": {link, "20", "", settleTime},
		"an old boot":         {card, "90000", "", settleTime},
	} {
		n := newNode(t, "mmcblk0", st.EMMC)
		n.Write("/dev/kmsg", tc.log)
		n.Write("/proc/uptime", tc.uptime+".00 1.00\n")
		if tc.busy != "" {
			n.Write(tc.busy, "")
		}
		_, err := n.mgr.Mount(t.Context())
		if got, waits := errors.AsType[Settling](err); got.Left != tc.want || !waits && err != nil {
			t.Errorf("%s: %v is left, want %v: %v", name, got.Left, tc.want, err)
		}
	}
}

func TestARememberedDiskIsWaitedFor(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	check(t, n.mgr.RememberCluster("c1"))
	uuid := n.UUID("sda")
	own := n.takeOut()
	n.AddDisk("sda", st.USB)
	n.Plug("sdb", st.USB, runningPi(t).takeOut())
	n.mustRefuse(reason.DataDiskMissing, uuid)
	if saved, err := n.mgr.BootRecord(); err != nil || saved.ClusterID != "c1" {
		t.Errorf("the boot disk holds %+v (%v)", saved, err)
	}

	n.Plug("sdc", st.USB, own)
	n.AddDisk("sdd", st.USB)
	n.Tool("mkfs.ext4", "-q", "-U", uuid, n.dev("sdd"))
	n.mustRefuse(reason.DataDiskChoice, "sdc and sdd")

	n.Pull("sdd")
	if data := n.mustMount(); data != "/dev/sdc" {
		t.Errorf("took %s", data)
	}
}

func TestANamedDiskIsMountedAsItIs(t *testing.T) {
	t.Parallel()
	const uuid = "0b0e7d5e-1111-4222-8333-444444444444"
	for _, spec := range []string{"LABEL=my disk", "UUID=" + strings.ToUpper(uuid), "/dev/disk/by-id/usb-Acme-part1"} {
		t.Run(spec, func(t *testing.T) {
			n := newPi(t)
			n.configure(config.Storage{Data: spec})
			n.AddDisk("sda", st.USB)
			n.AddDisk("sdb", st.USB)
			n.Tool("mkfs.ext4", "-q", "-L", "my disk", "-U", uuid, n.dev(n.AddPartition("sdb", 1)))
			n.Symlink("../../sdb1", "/dev/disk/by-id/usb-Acme-part1")
			data := n.mustMount()
			if data != "/dev/sdb1" || n.UUID("sdb1") != uuid || n.ran("mkfs")+n.ran("wipefs") > 0 {
				t.Errorf("got %+v after %q", data, n.Commands)
			}
		})
	}
}

func TestAnotherClustersDiskIsLeftAloneEvenIfNamed(t *testing.T) {
	t.Parallel()
	for name, label := range map[string]string{"formatted by its node": "", "formatted by its owner": "k3s"} {
		t.Run(name, func(t *testing.T) {
			theirs := newPi(t)
			theirs.key = theirKey
			theirs.configure(config.Storage{})
			theirs.AddDisk("sda", st.USB)
			if label != "" {
				theirs.mkfs("sda", label)
				theirs.configure(config.Storage{Data: "LABEL=" + label})
			}
			theirs.mustMount()

			n := newPi(t)
			n.configure(config.Storage{Data: "/dev/sda"})
			n.Plug("sda", st.USB, theirs.takeOut())
			n.mustRefuse(reason.DataDiskForeign, "/dev/sda")
			if n.ran("e2fsck") > 0 || n.ran("mount") != n.ran("mount -t ext4 -o ro,loop,noload ") ||
				n.ran("mount") > 1 || len(n.MountPoints()) > 1 {
				t.Errorf("ran %q, and left %q", n.Commands, n.MountPoints())
			}
		})
	}
}

func TestARunningMachinesBlankDiskIsNotFormatted(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.mgr.host.inPlace = true
	n.mustRefuse(reason.DataDiskChoice, "sda")
}
