//go:build linux

package reset

import (
	"errors"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestLifecycleResetLeavesMountedVolumesIntact(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		const sameDisk, csi = paths.DataMount + "/volume", "/var/lib/kubelet/plugins/csi/global mount"
		m.tmpfs("/mnt/disk")
		m.tmpfs("/mnt/disk/nested")
		files := []string{sameDisk + "/a/b", "/mnt/disk/c", "/mnt/disk/nested/d", "/srv/file"}
		m.write(files...)

		// The pods' are unmounted.
		m.bind(sameDisk, podDir+"/volumes/local")
		m.bind("/mnt/disk", csi)
		m.bind(csi, podDir+"/volumes/csi")
		m.bind("/srv/file", podDir+"/volume-subpaths/0")
		m.tmpfs(podDir + "/volumes/covered/deep")
		m.tmpfs(podDir + "/volumes/covered")
		m.tmpfs(podDir + "/volumes/covered")
		m.tmpfs("/run/k3s/containerd/1/rootfs")
		m.bind("/run/netns", "/run/netns")
		m.put("/run/netns/cni-1", "")
		m.must(unix.Mount("/proc/self/ns/net", m.path("/run/netns/cni-1"), "", unix.MS_BIND, ""))
		// Others are not.
		m.bind(sameDisk, "/var/lib/kubelet/mine/bound")
		m.bind("/srv/file", "/var/lib/kubelet/mine/file")
		m.tmpfs("/var/lib/kubelet/mine/memory")
		m.write("/var/lib/kubelet/mine/memory/e", "/var/lib/kubelet/mine/stray")

		m.reset(opts)
		m.wasReset(opts)
		m.intact(append(files, "/var/lib/kubelet/mine/memory/e")...)
		m.holds("/var/lib/kubelet/mine/bound/a/b", sameDisk+"/a/b")
		m.holds("/var/lib/kubelet/mine/file", "/srv/file")
		m.gone("/var/lib/kubelet/pods", "/var/lib/kubelet/plugins", "/var/lib/kubelet/mine/stray",
			"/run/k3s", "/run/netns/cni-1")
	})
}

func TestLifecycleResetReportsABusyMountAndLeavesItWhole(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		const volume, subPath = podDir + "/volumes/busy", podDir + "/volume-subpaths/0"
		const source = podDir + "/volumes/shared/dir"
		m.tmpfs(volume)
		m.bind(source, subPath)
		var held []*os.File
		for _, name := range []string{volume + "/file", subPath + "/file"} {
			m.write(name)
			f, err := os.Open(m.path(name))
			m.must(err)
			held = append(held, f)
		}

		err := m.Apply(t.Context(), opts)
		busy, ok := errors.AsType[*BusyError](err)
		if !ok || !slices.Equal(slices.Sorted(slices.Values(busy.Mounts)), []string{subPath, volume}) ||
			hint.Next(err) == "" {
			t.Fatalf("got %v, next %q", err, hint.Next(err))
		}
		m.intact(volume+"/file", subPath+"/file")
		m.wasReset(opts)

		for _, f := range held {
			m.must(f.Close())
		}
		m.reset(opts)
		m.gone(podDir)
	})
}

func TestLifecycleResetLeavesRequiredMounts(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		dirs := []string{"/var/lib/kubelet/plugins/nas", k3sDir + "/storage", k3sDir + "/server/db/snapshots"}
		m.put(paths.Manifest,
			"{version: 1, storage: {mounts: [{path: "+dirs[0]+", device: a}, "+
				"{path: "+dirs[1]+"}, {path: "+dirs[2]+"}]}}")
		m.mountPoint(dirs[0])
		for _, dir := range dirs {
			m.tmpfs(dir)
			m.write(dir + "/file")
		}
		m.reset(opts)
		for _, dir := range dirs {
			m.intact(dir + "/file")
		}
		m.gone(identity...)
	})
}

func TestLifecycleResetFollowsNoLink(t *testing.T) {
	m := newMachine(t)
	m.tmpfs("/home/mount")
	files := []string{"/home/file", "/home/mount/file", "/home/cbr0/file"}
	m.write(files...)
	links := []string{
		podDir + "/out", "/var/lib/kubelet/plugins", k3sDir + "/storage", k3sDir + "/agent/images",
		k3sDir + "/server/tls", "/run/flannel",
	}
	for _, name := range append(links, "/var/lib/cni/networks") {
		m.must(os.RemoveAll(m.path(name)))
		m.link(name, m.path("/home"))
	}
	m.link("/var/lib/kubelet/relative", "../../../home")
	// The table has a mount at a path that now leads out.
	m.tmpfs(podDir + "/volumes/v/link/mount")
	m.tmpfs(podDir + "/volumes/v")
	m.link(podDir+"/volumes/v/link", m.path("/home"))
	m.write("/home/.cache.json")

	m.reset(Options{EraseData: true})
	m.intact(append(files, "/home/.cache.json")...)
	m.gone(podDir, "/var/lib/kubelet/plugins", "/var/lib/kubelet/relative",
		k3sDir+"/storage", k3sDir+"/server", "/run/flannel")
}
