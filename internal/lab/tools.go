//go:build linux

package lab

import (
	"crypto/sha256"
	"errors"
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
	xtables    = "guest/usr/sbin/xtables-nft-multi"
	guestLibs  = "guest/usr/lib/x86_64-linux-gnu"
	// xtablesLibs are below guestLibs: the loader, and what iptables and its extensions link.
	xtablesLibs = []string{
		"ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6", "libxtables.so.12", "libmnl.so.0", "libnftnl.so.11",
	}
)

// embeddedModule has the programs made of the libraries that k3s embeds.
const embeddedModule = "internal/lab/standin/embedded"

// embeddedPrograms names each of them by its place among the tools.
var embeddedPrograms = []string{"bin/kine", "bin/flanneld", "cni/flannel"}

// iptablesScript runs the bundled iptables under the script's name, on a system that has none of its libraries.
const iptablesScript = `#!/bin/sh
lib=${0%/*}/../lib
export XTABLES_LIBDIR="$lib/xtables"
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$lib/xtables-nft-multi" "${0##*/}" "$@"
`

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
// bin/, cni/ and aux/. The stand-in takes it as $STANDIN_TOOLS.
func ToolsDir() (string, error) {
	links, err := toolLinks()
	if err != nil {
		return "", err
	}

	// The name changes with the tools, so that an upgrade is never missed.
	version := sha256.New()
	for i := range links {
		links[i].target, err = cachedTool(links[i].target)
		if err != nil {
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
		err := os.Mkdir(filepath.Join(dir, "aux"), 0o755)
		for _, name := range []string{"iptables", "iptables-restore", "ip6tables", "ip6tables-restore"} {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, "aux", name), []byte(iptablesScript), 0o755))
		}
		return err
	})
}

// A toolLink is a name in ToolsDir, and the file below the cache directory that it is.
type toolLink struct{ name, target string }

func toolLinks() ([]toolLink, error) {
	links := []toolLink{{"lib/" + path.Base(xtables), xtables}}
	for _, program := range standinPrograms {
		links = append(links, toolLink{"bin/" + path.Base(program), program})
	}
	for _, lib := range xtablesLibs {
		links = append(links, toolLink{"lib/" + lib, guestLibs + "/" + lib})
	}
	for _, whole := range []toolLink{{"cni", cniPlugins}, {"lib/xtables", guestLibs + "/xtables"}} {
		dir, err := cachedTool(whole.target)
		if err != nil {
			return nil, err
		}
		files, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			links = append(links, toolLink{whole.name + "/" + file.Name(), whole.target + "/" + file.Name()})
		}
	}
	built, err := buildEmbedded()
	for _, program := range embeddedPrograms {
		links = append(links, toolLink{program, path.Join("made", filepath.Base(built), path.Base(program))})
	}
	return links, err
}

// buildEmbedded returns the directory of embeddedPrograms. The first call compiles them, which takes some minutes.
func buildEmbedded() (string, error) {
	root, err := repoRoot()
	if err != nil {
		return "", err
	}
	module := filepath.Join(root, embeddedModule)
	sources, _ := filepath.Glob(filepath.Join(module, "*/*.go"))
	version := sha256.New()
	for _, name := range append(sources, filepath.Join(module, "go.mod")) {
		data, err := os.ReadFile(name)
		if err != nil {
			return "", err
		}
		version.Write(data)
	}
	return cached(fmt.Sprintf("standin-embedded-%.6x", version.Sum(nil)), func(dir string) error {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir+"/")
		for _, program := range embeddedPrograms {
			cmd.Args = append(cmd.Args, "./"+path.Base(program))
		}
		cmd.Dir, cmd.Env = module, append(os.Environ(), "CGO_ENABLED=0")
		_, err := output(cmd)
		return err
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
		_, err := runTool("mksquashfs", dir, image,
			"-noI", "-noD", "-noF", "-noX", "-no-duplicates", "-all-root", "-quiet", "-no-progress")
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
	binary := filepath.Join(cache, "made",
		fmt.Sprintf("go-%s-%.6x", arch, sha256.Sum256([]byte(root+" "+pkg))), path.Base(pkg))
	unlock, err := lockBeside(binary)
	if err != nil {
		return "", err
	}
	defer unlock()
	// With -trimpath it shares the compiled packages of `make build`, and of other checkouts.
	cmd := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", binary, pkg)
	cmd.Dir = root
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+arch)
	if _, err := output(cmd); err != nil {
		return "", fmt.Errorf("build %s for %s: %w", pkg, arch, err)
	}
	return binary, nil
}
