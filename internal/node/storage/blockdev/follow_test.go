//go:build linux

package blockdev_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
)

var media = map[blockdev.Medium]string{
	blockdev.Unknown: "unknown", blockdev.Fixed: "fixed", blockdev.SD: "sd", blockdev.Removable: "removable",
	blockdev.Memory: "memory", blockdev.Network: "network", blockdev.Gone: "gone",
}

func TestFollow(t *testing.T) {
	disk := func(name string, bus st.Bus, attribute, value string) func(*st.Machine) {
		return func(m *st.Machine) {
			m.AddDisk(name, bus)
			m.Set(name, attribute, value)
			m.MountDevice("/data", m.AddPartition(name, 1))
		}
	}
	array := func(level string) func(*st.Machine) {
		return func(m *st.Machine) {
			m.AddDisk("sdb", st.SATA)
			m.AddLayer("md0", "sda", "sdb")
			m.Set("md0", "md/level", level)
			m.MountDevice("/data", "md0")
			m.Pull("sdb")
		}
	}
	btrfs := func(source string) func(*st.Machine) {
		return func(m *st.Machine) {
			m.AddBtrfs("u", "sda", "mmcblk0p1")
			m.Mount("/data", "0:40", "/@data", "btrfs "+source+" rw")
		}
	}
	loop := func(m *st.Machine, file string) {
		m.AddLoop("loop0", file)
		m.MountDevice("/data", m.AddPartition("loop0", 1))
	}
	// Each machine has its root on the card mmcblk0, and the SATA disk sda.
	for name, c := range map[string]struct {
		setUp func(*st.Machine)
		want  string
	}{
		"/dev/root":            {func(*st.Machine) {}, "sd mmcblk0"},
		"eMMC":                 {disk("mmcblk1", st.EMMC, "ro", "0"), "fixed mmcblk1"},
		"a combo card":         {disk("mmcblk1", st.SD, "device/type", "SDcombo"), "sd mmcblk1"},
		"an odd MMC type":      {disk("mmcblk1", st.SD, "device/type", ""), "unknown mmcblk1"},
		"a USB stick":          {disk("sdb", st.USB, "removable", "1"), "removable sdb"},
		"a hot-plug SATA bay":  {disk("sdb", st.SATA, "removable", "1"), "fixed sdb"},
		"a dead NVMe disk":     {disk("nvme0n1", st.NVMe, "device/state", "dead"), "gone nvme0n1"},
		"iSCSI":                {disk("sdb", st.ISCSI, "ro", "0"), "network sdb"},
		"zram":                 {disk("zram0", st.Virtual, "ro", "0"), "memory zram0"},
		"an unheard-of driver": {disk("mspblk0", st.Virtio, "ro", "0"), "unknown mspblk0"},
		"dm with no members":   {disk("dm-0", st.Virtual, "ro", "0"), "unknown dm-0"},
		"a mirror less one":    {array("raid1"), "fixed sda md0"},
		"a stripe less one":    {array("raid0"), "gone md0"},
		"btrfs":                {btrfs("/dev/sda"), "sd mmcblk0; fixed sda"},
		"btrfs as /dev/root":   {btrfs("/dev/root"), "sd mmcblk0; fixed sda"},
		"btrfs, a disk pulled": {func(m *st.Machine) { btrfs("/dev/sda")(m); m.Pull("sda") }, "gone /dev/sda"},
		"a loop file on a disk": {func(m *st.Machine) {
			m.MountDevice("/mnt", "sda")
			loop(m, "/mnt/x")
		}, "fixed sda loop0"},
		"a loop on a partition": {func(m *st.Machine) {
			m.Mount("/dev", "0:5", "/", "devtmpfs udev rw")
			loop(m, "/dev/mmcblk0p1")
		}, "sd mmcblk0 loop0"},
		"a loop file in itself": {func(m *st.Machine) { loop(m, "/data/x") }, "unknown /data/x"},
		"a deleted loop file": {func(m *st.Machine) {
			m.MountDevice("/mnt", "sda")
			loop(m, "/mnt/x")
			m.Set("loop0", "loop/backing_file", "/mnt/x (deleted)")
		}, "unknown /mnt/x (deleted) loop0"},
		"LVM on LUKS on md": {func(m *st.Machine) {
			m.AddLayer("md0", "sda", "mmcblk0p1")
			m.AddLayer("dm-0", "md0")
			m.AddLayer("dm-1", "dm-0")
			m.MountDevice("/data", "dm-1")
		}, "sd mmcblk0 dm-1 dm-0 md0; fixed sda dm-1 dm-0 md0"},
		"an overlay": {func(m *st.Machine) {
			m.Mount("/my rw", "0:41", "/", "tmpfs tmpfs rw")
			m.Mount("/data", "0:42", "/", `overlay overlay rw,lowerdir=/usr,upperdir=/my\040rw,workdir=/w`)
		}, "memory tmpfs an overlay"},
		"an overlay with no upper": {func(m *st.Machine) {
			m.Mount("/data", "0:42", "/", "overlay overlay ro,lowerdir=/a:/b")
		}, "unknown overlay"},
		"stacked mounts": {func(m *st.Machine) {
			m.Bind("/srv", "/data")
			m.MountDevice("/data", "sda")
		}, "fixed sda"},
		"a covered mount": {func(m *st.Machine) {
			m.MountDevice("/data/dir", "sda")
			m.Bind("/srv", "/data")
		}, "sd mmcblk0"},
		"a shorter name": {func(m *st.Machine) { m.MountDevice("/dat", "sda") }, "sd mmcblk0"},
		"links, and .. after one": {func(m *st.Machine) {
			m.MountDevice("/mnt/disk", "sda")
			m.Symlink("/mnt/other", "/hop")
			m.Symlink("hop/../disk", "/data")
		}, "fixed sda"},
		"a link on a server is not read": {func(m *st.Machine) {
			m.Mount("/data", "0:43", "/", "nfs4 nas:/x rw")
			m.Symlink("/srv", "/data/dir")
		}, "network nfs4"},
	} {
		t.Run(name, func(t *testing.T) {
			m := st.New(t, "mmcblk0", st.SD)
			m.AddDisk("sda", st.SATA)
			c.setUp(m)
			sys, err := blockdev.Read(m.Root)
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, leaf := range sys.Follow("/data/dir/file") {
				line := fmt.Sprintln(media[leaf.Medium], leaf.Name, strings.Join(leaf.Via, " "))
				got = append(got, strings.TrimSpace(line))
			}
			if got := strings.Join(got, "; "); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}
