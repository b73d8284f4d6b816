//go:build linux

package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const (
	k3sDir       = "/var/lib/rancher/k3s"
	datastoreDir = k3sDir + "/server/db"
)

// linkDirs are searched for links, as are the bind targets. Deeper down are
// images and volumes: too many files to read every few seconds, and a link
// that a pod makes must not be able to stop the node.
var linkDirs = []string{
	k3sDir, k3sDir + "/agent", k3sDir + "/agent/containerd", k3sDir + "/storage", k3sDir + "/server",
	datastoreDir, datastoreDir + "/etcd", datastoreDir + "/etcd/member", paths.DataDir, paths.NodeDir,
}

// workload matches the places at and under which the kubelet and containerd make their own mounts.
var workload = regexp.MustCompile(`^(/var/lib/kubelet/(pods/[^/]+|plugins)|` +
	k3sDir + `/agent/containerd/(tmpmounts|[^/]+/[^/]+))/[^/]`)

// checkDetours applies the device check to the mounts and links that lead data away from the data disk.
func (g guard) checkDetours(sys *blockdev.System) error {
	var dirs []string
	for _, b := range paths.Binds {
		dirs = append(dirs, b.Target)
	}
	for _, dir := range append(dirs, linkDirs...) {
		resolved, err := sys.Resolve(dir)
		if err != nil {
			return err
		}
		for _, point := range sys.MountPointsUnder(resolved) {
			path := asK3sSeesIt(dir + strings.TrimPrefix(point, resolved))
			if workload.MatchString(path) {
				continue
			}
			if err := g.checkPath(sys, path); err != nil {
				return err
			}
		}
		if !sys.Holding(resolved).MayHang() {
			if err := g.checkLinks(sys, dir, resolved); err != nil {
				return err
			}
		}
	}
	return nil
}

// asK3sSeesIt maps a path under a bind's source to its target. A shared bind lists each mount under both.
func asK3sSeesIt(path string) string {
	for _, b := range paths.Binds {
		if blockdev.Within(path, b.Source) {
			return b.Target + strings.TrimPrefix(path, b.Source)
		}
	}
	return path
}

func (g guard) checkLinks(sys *blockdev.System, dir, resolved string) error {
	entries, err := os.ReadDir(g.host.path(resolved))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("look for links in %s: %w", dir, err)
	}
	for _, e := range entries {
		if e.Type() != fs.ModeSymlink {
			continue
		}
		link := filepath.Join(dir, e.Name())
		// Outside the datastore, a link to a single file is a setting and not a place for data.
		if err := g.checkPath(sys, link); err != nil && (blockdev.Within(dir, datastoreDir) || !g.isFile(sys, link)) {
			return err
		}
	}
	return nil
}

func (g guard) isFile(sys *blockdev.System, path string) bool {
	resolved, err := sys.Resolve(path)
	if err != nil || sys.Holding(resolved).MayHang() {
		return false
	}
	info, err := os.Lstat(g.host.path(resolved))
	return err == nil && !info.IsDir()
}
