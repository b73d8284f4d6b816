//go:build linux

package storage

import (
	"strings"
	"testing"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestClaimErasesOnlyTheDiskShown(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.Tool("sgdisk", "-n", "1::", n.dev("sda"))
	n.mkfs(n.AddPartition("sda", 1), "photos")
	n.Write("/sys/class/block/sda/device/vpd_pg80", "\x00\x80\x00\x06  S123")
	n.Symlink("../../sda", "/dev/disk/by-id/usb-Acme_S123")
	n.AddDisk("sdb", st.USB)
	n.mkfs("sdb", "music")
	music := n.checksum("sdb")

	shown := n.listed("sda")
	want := protocol.Disk{Name: "sda", Path: "/dev/disk/by-id/usb-Acme_S123", Model: "Acme Disk",
		Serial: "S123", Size: st.DiskSize,
		Contents: "ext4 labelled photos with 1 file, 1.5 kB: a.jpg", Fingerprint: shown.Fingerprint}
	if shown != want {
		t.Errorf("got %+v, want %+v", shown, want)
	}
	check(t, n.mgr.Claim(t.Context(), shown.Path, shown.Fingerprint))
	if data := n.mustMount(); data != "/dev/sda" || n.checksum("sdb") != music {
		t.Errorf("got %+v after %q", data, n.Commands)
	}
	if got := n.Tool("wipefs", "--noheadings", "--output", "TYPE", n.dev("sda")); got != "ext4" {
		t.Errorf("the disk's signatures are %q", got)
	}
}

func TestClaimRefuses(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		after     func(*node)
		disk, why string
	}{
		"root's disk":  {func(*node) {}, "mmcblk0", "running system"},
		"a partition":  {func(*node) {}, "mmcblk0p1", "no such disk"},
		"a typo":       {func(*node) {}, "/dev/sdx", "no such disk"},
		"new contents": {func(n *node) { n.mkfs("sda", "photos") }, "sda", "no longer"},
		"a file more": {func(n *node) { n.Tool("debugfs", "-w", "-R", "symlink b a.jpg", n.dev("sda")) },
			"sda", "no longer"},
		"its twin": {func(n *node) { n.Pull("sda"); n.AddDisk("sda", st.USB) }, "sda", "no longer"},
		"mounted": {func(n *node) {
			n.MountDevice("/mnt", n.AddPartition("sda", 1))
		}, "sda", "sda1 is mounted at /mnt"},
		"in LVM": {func(n *node) { n.AddLayer("dm-0", "sda") }, "sda", "part of dm-0"},
		"in a mounted btrfs": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			n.AddBtrfs("u", "sda", "sdb")
			n.Mount("/mnt", "0:40", "/", "btrfs /dev/sdb rw")
		}, "sda", "mounted at /mnt"},
		"not the named one": {func(n *node) {
			n.configure(config.Storage{Data: "UUID=1"})
		}, "sda", "storage.data names"},
		"while data is mounted": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			check(n.t, n.claim("sdb"))
			n.mustMount()
		}, "sda", "data is mounted"},
		"while data is at hand": {func(n *node) {
			n.AddDisk("sdb", st.USB)
			check(n.t, n.claim("sdb"))
		}, "sda", "sdb is attached"},
		"while data is on root": {func(n *node) { n.Write(recordFile, `{"version":1,"onRoot":true}`) },
			"sda", "root filesystem"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newPi(t)
			n.AddDisk("sda", st.USB)
			n.mkfs("sda", "music")
			shown := n.listed("sda")
			c.after(n)
			before := n.snapshot("/")
			err := n.mgr.Claim(t.Context(), c.disk, shown.Fingerprint)
			if err == nil || !strings.Contains(err.Error(), c.why) {
				t.Errorf("got %v, want %q", err, c.why)
			}
			if n.snapshot("/") != before {
				t.Error("something was written")
			}
		})
	}
}

func TestClaimReplacesAMissingDisk(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	check(t, n.mgr.RememberCluster("c1"))
	n.takeOut()
	n.AddDisk("sda", st.USB)
	n.mustRefuse(reason.DataDiskMissing)
	check(t, n.claim("sda"))
	n.mustMount()
	n.wantRecord(BootRecord{Version: 1, ClusterID: "c1", DataUUID: n.UUID("sda")})
}

func TestAClaimedDiskGetsTheConfiguredLabel(t *testing.T) {
	t.Parallel()
	cfg := config.Storage{Data: "LABEL=k3s"}
	n := newPi(t)
	n.configure(cfg)
	n.AddDisk("sda", st.USB)
	check(t, n.claim("sda"))
	n.mustMount()

	reflashed := newPi(t)
	reflashed.configure(cfg)
	reflashed.Plug("sda", st.USB, n.takeOut())
	reflashed.mustMount()
}
