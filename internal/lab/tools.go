//go:build linux

package lab

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"

	"github.com/gofrs/flock"
)

// Where the stand-in's programs are, below the cache directory.
var (
	standinPrograms = []string{
		"tools/bin/kube-apiserver", "tools/bin/kube-controller-manager", "tools/bin/kube-scheduler",
		"tools/bin/kubelet", "tools/bin/kubectl",
		"guest/usr/bin/etcd", "guest/usr/bin/etcdctl", "guest/usr/bin/containerd",
		"guest/usr/bin/containerd-shim-runc-v2", "guest/usr/bin/ctr", "guest/usr/bin/runc", "guest/usr/bin/busybox",
	}
	cniPlugins = "guest/usr/lib/cni"
)

// CacheDir returns the directory of the lab's tools and what it makes from them:
// $PROLE_LAB, or prole-lab in the user's cache directory.
func CacheDir() (string, error) {
	dir := os.Getenv("PROLE_LAB")
	if dir == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		dir = filepath.Join(cache, "prole-lab")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	return filepath.Abs(dir)
}

// cachedTool returns the real path of an installed file.
func cachedTool(name string) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(filepath.Join(cache, name))
	if err != nil {
		return "", fmt.Errorf("the lab's tools are not installed (`make e2e` installs them): %w", err)
	}
	return resolved, nil
}

// cached returns the path of a file or directory in the cache, calling create
// first if it is not there. It appears whole or not at all, and is made only once
// however many processes ask.
func cached(name string, create func(path string) error) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	final := filepath.Join(cache, "made", name)
	unlock, err := lockBeside(final)
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(final); err == nil {
		return final, nil
	}
	partial := final + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	if err := create(partial); err != nil {
		_ = os.RemoveAll(partial)
		return "", fmt.Errorf("make %s: %w", final, err)
	}
	return final, os.Rename(partial, final)
}

// lockBeside makes the directory of path and waits for the sole right to write path.
func lockBeside(path string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(path + ".lock")
	return func() { _ = lock.Unlock() }, lock.Lock()
}

// ToolsDir returns a directory with the programs that the k3s stand-in runs, in
// bin/ and cni/. The stand-in takes it as $STANDIN_TOOLS.
func ToolsDir() (string, error) {
	cni, err := cachedTool(cniPlugins)
	if err != nil {
		return "", err
	}
	plugins, err := os.ReadDir(cni)
	if err != nil {
		return "", err
	}
	type link struct{ name, target string }
	var links []link
	for _, program := range standinPrograms {
		links = append(links, link{"bin/" + path.Base(program), program})
	}
	for _, plugin := range plugins {
		links = append(links, link{"cni/" + plugin.Name(), cniPlugins + "/" + plugin.Name()})
	}

	// The name changes with the tools, so that an upgrade is never missed.
	version := sha256.New()
	for i := range links {
		if links[i].target, err = cachedTool(links[i].target); err != nil {
			return "", err
		}
		info, err := os.Stat(links[i].target)
		if err != nil {
			return "", err
		}
		fmt.Fprintln(version, links[i].name, info.Size(), info.ModTime().Unix())
	}
	return cached(fmt.Sprintf("standin-tools-%.6x", version.Sum(nil)), func(dir string) error {
		for _, l := range links {
			name := filepath.Join(dir, l.name)
			if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
				return err
			}
			// A hard link, so that ToolsDisk packs the file and not a pointer to it.
			if err := os.Link(l.target, name); err != nil {
				return err
			}
		}
		return nil
	})
}

// ToolsDisk returns ToolsDir as a squashfs image. It is not compressed, because
// an emulated CPU would have to undo that.
func ToolsDisk() (string, error) {
	dir, err := ToolsDir()
	if err != nil {
		return "", err
	}
	return cached(filepath.Base(dir)+".squashfs", func(image string) error {
		_, err := runTool("mksquashfs", dir, image, "-noI", "-noD", "-noF", "-noX", "-no-duplicates", "-all-root", "-quiet", "-no-progress")
		return err
	})
}

// builds maps "arch pkg" to a func() (string, error) that builds it once.
var builds sync.Map

// GoBuild compiles a main package of this repository, such as ./cmd/prole-image,
// for Linux on a GOARCH, and returns the binary. It does so once per process.
func GoBuild(pkg, arch string) (string, error) {
	build, _ := builds.LoadOrStore(arch+" "+pkg, sync.OnceValues(func() (string, error) { return goBuild(pkg, arch) }))
	return build.(func() (string, error))()
}

func goBuild(pkg, arch string) (string, error) {
	root, err := repoRoot()
	if err != nil {
		return "", err
	}
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	// The path is the same in every run, so go skips the link when nothing has changed.
	binary := filepath.Join(cache, "made", fmt.Sprintf("go-%s-%.6x", arch, sha256.Sum256([]byte(root+" "+pkg))), path.Base(pkg))
	unlock, err := lockBeside(binary)
	if err != nil {
		return "", err
	}
	defer unlock()
	cmd := exec.Command("go", "build", "-ldflags=-s -w", "-o", binary, pkg)
	cmd.Dir = root
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+arch)
	if _, err := output(cmd); err != nil {
		return "", fmt.Errorf("build %s for %s: %w", pkg, arch, err)
	}
	return binary, nil
}
