//go:build linux

package main

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	toolsDisk  = "/dev/disk/by-id/virtio-standin-tools"
	toolsMount = "/run/standin/tools"

	adminKubeconfig  = "/etc/rancher/k3s/k3s.yaml"
	containerdSocket = "/run/k3s/containerd/containerd.sock"
)

// A host is where the stand-in runs: a guest, or a directory in native mode.
type host struct {
	root     string
	toolsDir string
}

func newHost() (host, error) {
	root, tools := os.Getenv("STANDIN_ROOT"), os.Getenv("STANDIN_TOOLS")
	if root == "" && tools != "" {
		return host{}, errors.New("STANDIN_TOOLS needs STANDIN_ROOT")
	}
	if root != "" && !filepath.IsAbs(root) {
		return host{}, fmt.Errorf("STANDIN_ROOT %q is not an absolute path", root)
	}
	return host{root: root, toolsDir: tools}, nil
}

func (h host) native() bool { return h.root != "" }

// path places an absolute path under the root, which ".." cannot leave.
func (h host) path(elem ...string) string {
	return filepath.Join(h.root, filepath.Join("/", filepath.Join(elem...)))
}

// findTools returns the directory of the real programs, or "" if there is none.
func (h host) findTools() (string, error) {
	if h.native() {
		return h.toolsDir, nil
	}
	if exists(toolsMount + "/bin") {
		return toolsMount, nil
	}
	if !exists(toolsDisk) {
		return "", nil
	}
	if err := os.MkdirAll(toolsMount, 0o755); err != nil {
		return "", err
	}
	err := syscall.Mount(toolsDisk, toolsMount, "squashfs", syscall.MS_RDONLY, "")
	if err != nil && !exists(toolsMount+"/bin") {
		return "", fmt.Errorf("mount %s: %w", toolsDisk, err)
	}
	return toolsMount, nil
}

// execTool becomes kubectl or ctr, with the defaults that k3s gives them.
func (h host) execTool(name string, args []string) error {
	tools, err := h.findTools()
	if err != nil {
		return err
	}
	if tools == "" {
		return fmt.Errorf("the stand-in has no %s without its tools", name)
	}
	env := os.Environ()
	for key, value := range map[string]string{
		"KUBECONFIG":           h.path(adminKubeconfig),
		"KUBECACHEDIR":         h.path("/run/standin/kubectl"),
		"CONTAINERD_ADDRESS":   h.path(containerdSocket),
		"CONTAINERD_NAMESPACE": "k8s.io",
	} {
		if _, set := os.LookupEnv(key); !set {
			env = append(env, key+"="+value)
		}
	}
	program := filepath.Join(tools, "bin", name)
	return fmt.Errorf("run %s: %w", program, syscall.Exec(program, append([]string{name}, args...), env))
}

func checkClock(now time.Time) error {
	if now.UTC().Year() < 1980 {
		return fmt.Errorf("server time isn't set properly: %v", now)
	}
	return nil
}

// checkCgroups looks at the controllers, never at the kernel command line.
func (h host) checkCgroups() error {
	if v2, err := os.ReadFile(h.path("/sys/fs/cgroup/cgroup.controllers")); err == nil {
		for _, name := range []string{"cpu", "cpuset", "memory"} {
			if !slices.Contains(strings.Fields(string(v2)), name) {
				return fmt.Errorf("failed to find %s cgroup (v2)", name)
			}
		}
		return nil
	}
	v1, err := os.ReadFile(h.path("/proc/self/cgroup"))
	if err != nil {
		return err
	}
	if !strings.Contains(string(v1), "memory") {
		return errors.New("failed to find memory cgroup")
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// writeFile is as careless as k3s: it writes in place, and syncs nothing.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, data, mode)
}

// writeDurably is for what k3s keeps in its datastore, which a power cut does not tear.
func writeDurably(path string, data []byte) error {
	if err := writeFile(path+".new", data, 0o600); err != nil {
		return err
	}
	f, err := os.Open(path + ".new")
	if err != nil {
		return err
	}
	if err := errors.Join(f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

// readOrCreate returns a file's trimmed text, first writing fresh if it is absent.
func readOrCreate(path, fresh string) (string, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return strings.TrimSpace(fresh), writeFile(path, []byte(fresh), 0o600)
	}
	return strings.TrimSpace(string(data)), err
}

func randomHex(bytes int) string {
	b := make([]byte, bytes)
	rand.Read(b)
	return hex.EncodeToString(b)
}
