//go:build linux

package storage

import (
	"syscall"
	"testing"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// mountedPi is runningPi's mounts and files alone, which is all that the guard looks at.
func mountedPi(t *testing.T) *node {
	n := newPi(t)
	n.AddDisk("sda", st.USB)
	n.MountDevice(paths.DataMount, "sda")
	n.Write(recordFile, `{"version":1,"dataUUID":"u1"}`)
	n.Write(paths.DataMarker, `{"version":1,"key":"`+ourKey+`","uuid":"u1"}`)
	for _, b := range paths.Binds {
		n.Bind(b.Source, b.Target)
	}
	check(t, n.guard())
	return n
}

func TestGuardFollowsEveryDetour(t *testing.T) {
	t.Parallel()
	detours := map[string]struct {
		setUp  func(n *node, at string)
		code   reason.Code
		detail string
	}{
		"a bind from root": {func(n *node, at string) { n.Bind("/srv/x", at) }, reason.DataOnSD, "SD card mmcblk0"},
		"LVM on the SD card": {func(n *node, at string) {
			n.AddLayer("dm-0", n.AddPartition("mmcblk0", 3))
			n.MountDevice(at, "dm-0")
		}, reason.DataOnSD, "mmcblk0, through dm-0"},
		"a loop file on the SD card": {func(n *node, at string) {
			n.AddLoop("loop0", "/srv/x.img")
			n.MountDevice(at, "loop0")
		}, reason.DataOnSD, "mmcblk0, through loop0"},
		"a card in a reader": {func(n *node, at string) {
			n.AddDisk("sdb", st.USB)
			n.Set("sdb", "removable", "1")
			n.MountDevice(at, "sdb")
		}, reason.DataOnRemovable, "sdb"},
		"tmpfs": {func(n *node, at string) {
			n.Mount(at, "0:50", "/", "tmpfs tmpfs rw")
		}, reason.DataNotDurable, "tmpfs"},
		"zfs": {func(n *node, at string) {
			n.Mount(at, "0:50", "/", "zfs tank rw")
		}, reason.DataUnknownDevice, "zfs"},
		"unlisted NFS": {func(n *node, at string) {
			n.Mount(at, "0:50", "/", "nfs4 nas:/x rw")
		}, reason.DataUnknownDevice, "storage.mounts"},
	}
	for name, c := range detours {
		t.Run(name, func(t *testing.T) {
			n := mountedPi(t)
			c.setUp(n, "/mnt")
			for _, at := range []string{
				"/var/lib/rancher", k3sDir, datastoreDir, k3sDir + "/storage/pvc-1", k3sDir + "/agent/containerd",
				"/var/lib/kubelet/pods", "/etc/rancher/node", "/var/log/pods", paths.NodeDir,
			} {
				n.Bind("/mnt", at)
				n.cfg.AllowSD = false
				wantCode(t, n.guard(), c.code, at, c.detail)
				n.cfg.AllowSD = true
				if overridden := c.code == reason.DataOnSD || c.code == reason.DataOnRemovable; !overridden {
					wantCode(t, n.guard(), c.code)
				} else if at == datastoreDir {
					check(t, n.guard())
				}
				n.Unmount(at)
			}
		})
	}
}

func TestGuard(t *testing.T) {
	t.Parallel()
	secondDisk := func(n *node, at string) {
		n.AddDisk("sdb", st.SATA)
		n.MountDevice(at, "sdb")
	}
	require := func(n *node, path string) { n.cfg.Mounts = []config.Mount{{Path: path}} }
	marker := func(content string) func(*node) { return func(n *node) { n.Write(paths.DataMarker, content) } }
	for name, c := range map[string]struct {
		setUp func(*node)
		code  reason.Code
	}{
		"pulled":              {func(n *node) { n.Pull("sda") }, reason.DataDiskMissing},
		"pulled, name reused": {func(n *node) { n.Pull("sda"); n.AddDisk("sda", st.USB) }, reason.DataDiskMissing},
		"offline":             {func(n *node) { n.Set("sda", "device/state", "offline") }, reason.DataDiskMissing},
		"unmounted":           {func(n *node) { n.Unmount(paths.DataMount) }, reason.DataDiskMissing},
		"another node's disk": {marker(`{"version":1,"key":"` + ourKey + `","uuid":"u2"}`), reason.DataDiskMissing},
		"another cluster's disk": {marker(`{"version":1,"key":"` + theirKey + `","uuid":"u1"}`),
			reason.DataDiskForeign},
		"a newer disk":          {marker(`{"version":2}`), reason.StateFromNewerNode},
		"a garbled marker":      {marker("\x00"), reason.DataDiskDamaged},
		"the disk is removable": {func(n *node) { n.Set("sda", "removable", "1") }, reason.DataOnRemovable},
		"a bind is gone":        {func(n *node) { n.Unmount("/var/lib/kubelet") }, reason.MountMissing},
		"a bind is covered":     {func(n *node) { n.Bind("/srv", "/var/log") }, reason.MountMissing},
		"the wrong directory":   {func(n *node) { n.Bind(paths.NodeDir, "/etc/rancher") }, reason.MountMissing},
		"the wrong disk": {func(n *node) {
			secondDisk(n, "/mnt")
			n.Bind("/mnt/prole/rancher", "/var/lib/rancher")
		}, reason.MountMissing},

		"a link to the SD card": {func(n *node) {
			n.Write("/srv/k3s/x", "")
			n.Symlink("/srv/k3s", k3sDir)
		}, reason.DataOnSD},
		"a relative, dangling link": {func(n *node) {
			n.Symlink("../../../../srv/pv", k3sDir+"/storage")
		}, reason.DataOnSD},
		"a linked database file": {func(n *node) {
			n.Write("/srv/db", "")
			n.Symlink("/srv/db", datastoreDir+"/state.db")
		}, reason.DataOnSD},
		"a link in a circle": {func(n *node) { n.Symlink("x", k3sDir+"/x") }, reason.DataUnknownDevice},
		"a linked setting": {func(n *node) {
			n.Write("/srv/x.yaml", "")
			n.Symlink("/srv/x.yaml", "/etc/rancher/x.yaml")
		}, ""},
		"a link that a pod made": {func(n *node) { n.Symlink("/etc", k3sDir+"/storage/pvc-1/x") }, ""},
		"a link to another disk": {func(n *node) { secondDisk(n, "/mnt"); n.Symlink("/mnt", k3sDir) }, ""},
		"the SD card behind that link": {func(n *node) {
			secondDisk(n, "/mnt")
			n.Symlink("/mnt", k3sDir)
			n.Bind("/srv", "/mnt/server/db")
		}, reason.DataOnSD},
		"a like-named neighbour": {func(n *node) { n.Bind("/srv", "/var/lib/rancher2") }, ""},
		"pods' own mounts": {func(n *node) {
			n.Mount("/var/lib/kubelet/pods/u/volumes/kubernetes.io~projected/t", "0:50", "/", "tmpfs tmpfs rw")
			n.Mount(paths.DataDir+"/kubelet/pods/u/volumes/kubernetes.io~projected/t", "0:50", "/", "tmpfs tmpfs rw")
			n.Mount("/var/lib/kubelet/plugins/kubernetes.io/csi/x/globalmount", "0:51", "/", "nfs4 nas:/x rw")
			n.Mount(k3sDir+"/agent/containerd/tmpmounts/containerd-mount1", "0:52", "/",
				"overlay overlay ro,lowerdir=/a:/b")
			n.Bind("/etc/hosts.d", "/var/lib/kubelet/pods/u/volume-subpaths/v/c/0")
		}, ""},

		"required, absent":  {func(n *node) { require(n, "/mnt") }, reason.MountMissing},
		"required, present": {func(n *node) { require(n, "/mnt/my media"); secondDisk(n, "/mnt/my media") }, ""},
		"required, pulled": {func(n *node) {
			require(n, "/mnt")
			secondDisk(n, "/mnt")
			n.Pull("sdb")
		}, reason.MountMissing},
		"required, on the SD card": {func(n *node) { require(n, "/mnt"); n.Bind("/srv", "/mnt") }, reason.DataOnSD},
		"required, not fired": {func(n *node) {
			require(n, "/mnt")
			n.Mount("/mnt", "0:50", "/", "autofs systemd-1 rw")
		}, reason.MountMissing},
		// The link stands for anything on the server: the guard would refuse it if it looked.
		"required, on a server that is not asked": {func(n *node) {
			require(n, k3sDir+"/storage")
			n.Mount(k3sDir+"/storage", "0:50", "/", "nfs4 nas:/x rw")
			n.Mount(paths.DataDir+"/rancher/k3s/storage", "0:50", "/", "nfs4 nas:/x rw")
			n.Symlink("/srv", k3sDir+"/storage/trap")
			n.Symlink("storage/trap", k3sDir+"/via")
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			n := mountedPi(t)
			c.setUp(n)
			wantCode(t, n.guard(), c.code)
		})
	}
}

func TestGuardBeforeAnyChoice(t *testing.T) {
	t.Parallel()
	wantCode(t, newPi(t).guard(), reason.DataOnSD, "SD card mmcblk0")
	wantCode(t, newNode(t, "sda", st.SATA).guard(), reason.DataDiskMissing)
}

func TestHealth(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		option string
		free   syscall.Statfs_t
		code   reason.Code
	}{
		"healthy":      {"errors=remount-ro", syscall.Statfs_t{Bavail: 1e4, Files: 1e5, Ffree: 1e4}, ""},
		"btrfs":        {"ssd", syscall.Statfs_t{Bavail: 1e4}, ""},
		"ro":           {"ro", syscall.Statfs_t{Bavail: 1e4}, reason.DataDiskReadOnly},
		"emergency_ro": {"emergency_ro", syscall.Statfs_t{Bavail: 1e4}, reason.DataDiskReadOnly},
		"shutdown":     {"shutdown", syscall.Statfs_t{Bavail: 1e4}, reason.DataDiskReadOnly},
		"no blocks":    {"noatime", syscall.Statfs_t{Bavail: 10, Files: 1e5, Ffree: 1e4}, reason.DataDiskFull},
		"no inodes":    {"noatime", syscall.Statfs_t{Bavail: 1e4, Files: 1e5}, reason.DataDiskFull},
	} {
		t.Run(name, func(t *testing.T) {
			n := mountedPi(t)
			n.AddOption(paths.DataMount, c.option)
			n.mgr.host.statfs = func(_ string, fs *syscall.Statfs_t) error {
				*fs = c.free
				fs.Bsize, fs.Blocks = 4096, 1e6
				return nil
			}
			wantCode(t, n.mgr.Health(), c.code, "/dev/sda")
		})
	}
}
