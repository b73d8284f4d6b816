//go:build linux

package storage

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestAHealthyNodeIsLeftUntouched(t *testing.T) {
	t.Parallel()
	for name, n := range map[string]*node{"on a disk": runningPi(t), "on root": newNode(t, "sda", st.SATA)} {
		n.configure(config.Storage{Mounts: []config.Mount{{Path: "/mnt/nas", Device: "nas:/export"}}})
		n.mustMount()
		check(t, n.mgr.RememberCluster("c1"))
		before := n.snapshot("/")
		n.Commands = nil
		for range 100 {
			n.mustMount()
			check(t, n.mgr.Health())
			check(t, n.mgr.RememberCluster("c1"))
		}
		if n.snapshot("/") != before || len(n.Commands) > 0 {
			t.Errorf("%s: something was written, or run: %q", name, n.Commands)
		}

		saved := n.snapshot(recordFile)
		n.reboot()
		n.mustMount()
		if n.snapshot(recordFile) != saved {
			t.Errorf("%s: a reboot wrote to the boot disk", name)
		}
	}
}

func TestAPulledDiskComesBackUnderAnotherName(t *testing.T) {
	t.Parallel()
	for _, unmountedBySystemd := range []bool{false, true} {
		n := runningPi(t)
		n.Mount("/var/lib/kubelet/pods/u/volumes/v", "0:50", "/", "tmpfs tmpfs rw")
		disk := n.Pull("sda")
		if unmountedBySystemd {
			n.Unmount(paths.DataMount)
		}
		n.mustRefuse(reason.DataDiskMissing)
		n.Plug("sdb", st.USB, disk)
		n.mustRefuse(reason.DataDiskMissing)

		check(t, n.mgr.Release(t.Context()))
		if got := n.MountPoints(); len(got) != 1 {
			t.Fatalf("still mounted: %q", got)
		}
		n.Commands = nil
		check(t, n.mgr.Release(t.Context()))
		if len(n.Commands) > 0 {
			t.Errorf("a second Release ran %q", n.Commands)
		}
		check(t, os.RemoveAll(n.Path("/var/lib/kubelet/pods"))) // a real bind would have taken these with it
		if data := n.mustMount(); data != "/dev/sdb" {
			t.Errorf("took %s", data)
		}
		n.wantFile(nodeFile, "pi1")
	}
}

func TestADirtyFilesystemIsCheckedFirst(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.reboot()
	n.Tool("debugfs", "-w", "-R", "sif /lost+found links_count 9", n.dev("sda"))
	n.Tool("debugfs", "-w", "-R", "ssv state 0", n.dev("sda"))
	n.Around = func(command string, do func() error) error {
		if strings.HasPrefix(command, "mount") {
			n.Tool("e2fsck", "-fn", n.dev("sda"))
		}
		return do()
	}
	n.mustMount()
}

func TestADamagedFilesystemWaitsForItsOwner(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.reboot()
	n.Tool("debugfs", "-w", "-R", "clri <2>", n.dev("sda"))
	n.Tool("debugfs", "-w", "-R", "ssv state 2", n.dev("sda"))
	n.Commands = nil
	for range 3 {
		_, err := n.mount()
		wantCode(t, err, reason.DataDiskDamaged, "/dev/sda")
	}
	if n.ran("e2fsck") != 1 || n.ran("mount")+n.ran("mkfs") > 0 {
		t.Errorf("ran %q", n.Commands)
	}
	if _, err := n.Run(t.Context(), "e2fsck", "-fy", n.dev("sda")); exitStatus(err) != 1 {
		t.Fatalf("the repair gave %v", err)
	}
	n.mustMount()
}

func TestANewerReleasesDiskIsPutBack(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.Write(paths.DataMarker, `{"version":2}`)
	n.reboot()
	n.Commands = nil
	for range 2 {
		_, err := n.mount()
		wantCode(t, err, reason.StateFromNewerNode)
	}
	if n.ran("mount") != 1 || len(n.MountPoints()) != 1 {
		t.Errorf("ran %q, and left %q", n.Commands, n.MountPoints())
	}
}

func TestFilesOnRootAreNotHidden(t *testing.T) {
	t.Parallel()
	for _, file := range []string{datastoreDir + "/state.db", paths.DataMount + "/notes"} {
		n := newPi(t)
		n.AddDisk("sda", st.USB)
		n.Write(file, "old")
		_, err := n.mount()
		wantCode(t, err, reason.DataInTheWay, file)
		n.wantFile(file, "old")
		check(t, os.Remove(n.Path(file)))
		n.mustMount()
	}
}

func TestAnImagesSettingsReachTheDiskAndTheDiskWins(t *testing.T) {
	t.Parallel()
	const onDisk = paths.DataDir + "/etc-rancher/k3s/"
	old := runningPi(t)
	old.Write(onDisk+"a.yaml", "the disk's")
	n := newPi(t)
	n.Write(settingsDir+"/k3s/a.yaml", "the boot disk's")
	n.Write(settingsDir+"/k3s/b.yaml", "new")
	n.Plug("sda", st.USB, old.takeOut())
	n.mustMount()
	n.wantFile(onDisk+"a.yaml", "the disk's")
	n.wantFile(onDisk+"b.yaml", "new")

	check(t, os.Remove(n.Path(onDisk+"b.yaml")))
	n.reboot()
	n.mustMount()
	if _, err := os.Stat(n.Path(onDisk + "b.yaml")); err == nil {
		t.Error("a deleted setting came back")
	}
}

func TestRequiredMounts(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.configure(config.Storage{Mounts: []config.Mount{
		{Path: "/mnt/media/nas", Device: "//nas/share", Options: "password=hunter2"},
		{Path: "/mnt/media", Device: "LABEL=media"},
		{Path: "/srv/by fstab"},
	}})
	n.mustRefuse(reason.MountMissing, "LABEL=media", "/mnt/media")

	n.AddDisk("sdb", st.USB)
	n.mkfs("sdb", "media")
	n.Set("sdb", "removable", "1")
	n.mustRefuse(reason.DataOnRemovable, "/mnt/media")

	n.Set("sdb", "removable", "0")
	n.Around = func(command string, do func() error) error {
		if strings.HasPrefix(command, "mount -t cifs") {
			return fmt.Errorf("%s: no route to host", command)
		}
		return do()
	}
	_, err := n.mount()
	wantCode(t, err, reason.MountMissing, "no route to host")
	if strings.Contains(err.Error(), "hunter2") {
		t.Errorf("%q gives the password away", err)
	}

	n.Around = nil
	n.mustRefuse(reason.MountMissing, "/srv/by fstab")
	if n.ran(`start srv-by\x20fstab.mount`) == 0 {
		t.Errorf("systemd was not asked: %q", n.Commands)
	}
	n.Mount("/srv/by fstab", "0:70", "/", "nfs4 nas:/x rw")
	n.mustMount()

	n.Plug("sdc", st.USB, n.Pull("sdb"))
	wantCode(t, n.guard(), reason.MountMissing, "/mnt/media")
	n.mustMount()
}

func TestSwapOffCard(t *testing.T) {
	t.Parallel()
	n := mountedPi(t)
	n.AddDisk("zram0", st.Virtual)
	n.AddLoop("loop0", "/var/loopswap")
	n.Write("/var/my swap", "")
	n.Write(paths.DataMount+"/swap", "")
	n.Write("/proc/swaps", "Filename\tType\tSize\tUsed\tPriority\n"+
		"/var/my\\040swap file 1 0 -2\n/dev/zram0 partition 1 0 100\n/dev/mmcblk0p1 partition 1 0 -3\n"+
		"/dev/loop0 partition 1 0 -4\n"+paths.DataMount+"/swap file 1 0 -5\n")
	check(t, n.mgr.SwapOffCard(t.Context()))
	want := []string{"swapoff /var/my swap", "swapoff /dev/mmcblk0p1", "swapoff /dev/loop0"}
	if !slices.Equal(n.Commands, want) {
		t.Errorf("ran %q", n.Commands)
	}
}

func TestRememberingTheClusterDuringAFormatLosesNothing(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	remembered := make(chan error)
	n.Around = func(command string, do func() error) error {
		if strings.HasPrefix(command, "mkfs") {
			go func() { remembered <- n.mgr.RememberCluster("c1") }()
			wantCode(t, n.mgr.Guard(), reason.DataOnSD) // and does not wait for the format
		}
		return do()
	}
	n.mustMount()
	check(t, <-remembered)
	n.wantRecord(BootRecord{Version: 1, ClusterID: "c1", DataUUID: n.UUID("sda")})
}

// The boot disk's and the disk's records are spelled out as version 1 has them, and must never be edited.
func TestRecordsOfVersionOneOpen(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	uuid, err := n.mgr.MountedUUID()
	check(t, err)
	n.Write("/var/lib/prole/card.json", `{"version":1,"clusterID":"ours","dataUUID":"`+uuid+`"}`)
	n.Write("/var/lib/prole/data/prole/disk.json", `{"version":1,"key":"`+n.key+`","uuid":"`+uuid+`"}`)
	n.reboot()
	n.AddDisk("sdb", st.USB)
	n.mustMount()
	n.wantFile(nodeFile, "pi1")
	check(t, n.guard())
	n.wantRecord(BootRecord{Version: stateVersion, ClusterID: "ours", DataUUID: uuid})
}

func TestRequiredMountsAreLookedForWithoutMounting(t *testing.T) {
	t.Parallel()
	n := runningPi(t)
	n.configure(config.Storage{Mounts: []config.Mount{
		{Path: "/mnt/nas", Device: "nas:/share"}, {Path: "/mnt/media", Device: "LABEL=media"}, {Path: "/srv/by fstab"},
	}})
	wantLacking := func(what string) {
		t.Helper()
		if err := n.mgr.FindRequired(t.Context()); err == nil || !strings.Contains(err.Error(), what) {
			t.Errorf("without %s: %v", what, err)
		}
	}
	n.Commands = nil
	wantLacking("LABEL=media")
	n.AddDisk("sdb", st.USB)
	n.mkfs("sdb", "media")
	n.Write("/etc/fstab", "#nas:/x /srv/by\\040fstab nfs\n")
	wantLacking("/srv/by fstab")
	n.Write("/etc/fstab", "nas:/x /srv/by\\040fstab/ nfs\n")
	if err := n.mgr.FindRequired(t.Context()); err != nil || n.ran("mount") > 0 {
		t.Errorf("with all there: %v, after %q", err, n.Commands)
	}
}
