//go:build linux

package reset

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/units"
)

// outerNamespace names, to the copy of the tests that runs in namespaces of its own, the network that it left.
const outerNamespace = "PROLE_RESET_OUTER_NAMESPACE"

var isolated bool

func TestMain(m *testing.M) {
	network, _ := os.Readlink("/proc/self/ns/net")
	if outer := os.Getenv(outerNamespace); outer != "" {
		isolated = network != "" && network != outer
	} else if network != "" {
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env = append(os.Environ(), outerNamespace+"="+network)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET}
		if cmd.Start() == nil {
			if cmd.Wait() != nil {
				os.Exit(1)
			}
			return
		}
	}
	systemDirs = nil // only the tests of the firewall need iptables
	m.Run()
}

const (
	k3sDir   = "/var/lib/rancher/k3s"
	podDir   = "/var/lib/kubelet/pods/1"
	firstDay = asideDir + "/2031-05-04"
	keyFile  = paths.NodeDir + "/node.key"
	walFile  = k3sDir + "/server/db/etcd/member/wal/0.wal"
	dropIn   = "/etc/rancher/k3s/config.yaml.d/image.yaml"
)

// The files of a server, by what becomes of them. Each holds its own path.
var (
	state = []string{
		k3sDir + "/agent/client-kubelet.key", k3sDir + "/agent/containerd/blobs/1",
		k3sDir + "/agent/images/.cache.json",
		k3sDir + "/data/0a1b/bin/containerd", podDir + "/volumes/empty/scratch", "/var/lib/kubelet/cpu_manager_state",
		"/var/log/pods/web/0.log", "/run/k3s/containerd/state", "/run/flannel/subnet.env", paths.RunDir + "/k3s-config",
		"/var/lib/cni/networks/cbr0/10.42.0.2", "/var/lib/cni/results/cbr0-1-eth0", "/var/lib/cni/flannel/1",
	}
	identity = []string{
		memberFile, keyFile, walFile, k3sDir + "/server/db/state.db",
		k3sDir + "/server/db/state.db-wal", k3sDir + "/server/token",
		k3sDir + "/server/tls/server-ca.key", "/etc/rancher/k3s/prole-token", "/etc/rancher/k3s/config.yaml",
		"/etc/rancher/k3s/config.yaml.d/by-hand.yaml", "/etc/rancher/node/password",
	}
	data = []string{
		k3sDir + "/storage/pvc-1/table", k3sDir + "/server/db/snapshots/daily",
		k3sDir + "/prole-set-aside/1/client.key",
		asideDir + "/2030-01-01/node/member.json",
	}
	installed = []string{
		paths.K3sBinary, paths.NodeBinary, paths.Credential, paths.StagedImages + "/a.tar",
		k3sDir + "/agent/images/a.tar",
		paths.NodeDir + "/k3s", paths.NodeDir + "/k3s.sha256", paths.NodeDir + "/clock",
		paths.BootDiskDir + "/packages",
	}
	foreign = []string{
		"/var/lib/rancher/rke2/token", "/etc/rancher/rke2/config.yaml", "/var/lib/docker/a", "/var/lib/containerd/a",
		"/run/containerd/a", "/var/lib/tailscale/a", "/etc/cni/net.d/podman.conflist", "/opt/cni/bin/bridge",
		"/var/lib/cni/networks/podman/10.88.0.2", "/var/lib/cni/results/podman-1-eth0", "/var/log/containers/other.log",
		"/run/netns/vpn", "/usr/local/bin/ctr", "/etc/systemd/system/prole-wifi@.service",
		"/etc/ssh/sshd_config.d/00-prole.conf",
		"/etc/systemd/system/k3s.service.d/mine.conf", paths.DataMount + "/photos/1.jpg",
	}
)

// machine is a server that has just been stopped, with a boot disk and a data disk that are each a tmpfs.
type machine struct {
	*testing.T
	Machine
	bootRecord string
	reloads    int
}

func newMachine(t *testing.T) *machine {
	m := newFlashed(t)
	m.mountPoint(paths.DataMount)
	m.tmpfs(paths.DataMount)
	return m.enrol(`{"version":1,"key":"k","uuid":"d15c"}`, `{"version":1,"clusterID":"c1","dataUUID":"d15c"}`)
}

func (m *machine) enrol(marker, bootRecord string) *machine {
	m.bootRecord = bootRecord
	m.write(dropIn)
	m.put(paths.DataMarker, marker)
	m.put(paths.BootDiskDir+"/card.json", bootRecord)
	for _, b := range paths.Binds {
		m.mountPoint(b.Target)
		m.bind(b.Source, b.Target)
		m.must(unix.Mount("", m.path(b.Target), "", unix.MS_PRIVATE, ""))
		m.must(unix.Mount("", m.path(b.Target), "", unix.MS_SHARED, ""))
	}
	m.write(slices.Concat(state, identity, data, installed, foreign, []string{dropIn})...)
	return m
}

// newFlashed is a machine that has not met a data disk.
func newFlashed(t *testing.T) *machine {
	if !isolated {
		labtest.Lacking(t, "mount and network namespaces")
	}
	m := &machine{T: t}
	now := func() time.Time { return time.Date(2031, 5, 4, 3, 2, 1, 0, time.UTC) }
	m.Machine = Machine{Root: t.TempDir(), Run: m.run, Now: now}
	m.tmpfs("/")
	t.Cleanup(func() { m.must(unix.Unmount(m.Root, unix.MNT_DETACH)) })
	m.must(unix.Mount("", m.Root, "", unix.MS_SHARED, "")) // as under systemd
	m.put(paths.Manifest, "version: 1")
	m.mkdir("/run/systemd/system")
	for _, change := range units.Changes(time.Minute) {
		if change.Op == plan.OpSymlink {
			m.link(change.Path, change.Target)
		} else {
			m.write(change.Path)
		}
	}
	m.link("/usr/local/bin/kubectl", "k3s")
	m.link("/usr/local/bin/crictl", "/opt/crictl")
	m.link("/var/log/containers/web.log", "/var/log/pods/web/0.log")
	return m
}

func (m *machine) run(ctx context.Context, name string, args ...string) ([]byte, error) {
	if name == "systemctl" {
		m.reloads++
		return nil, nil
	}
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Env = append(os.Environ(), "XTABLES_LOCKFILE="+m.path("/run/xtables.lock"))
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s %q: %w: %s", name, args, err, exit.Stderr)
	}
	return out, err
}

func (m *machine) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

func (m *machine) reset(opts Options) {
	m.Helper()
	m.must(m.Apply(m.Context(), opts))
}

func (m *machine) path(name string) string { return filepath.Join(m.Root, name) }

func (m *machine) mkdir(dir string) { m.must(os.MkdirAll(m.path(dir), 0o755)) }

func (m *machine) put(name, content string) {
	m.mkdir(filepath.Dir(name))
	m.must(os.WriteFile(m.path(name), []byte(content), 0o600))
}

func (m *machine) write(names ...string) {
	for _, name := range names {
		m.put(name, name)
	}
}

func (m *machine) link(name, target string) {
	m.mkdir(filepath.Dir(name))
	m.must(os.Symlink(target, m.path(name)))
}

func (m *machine) tmpfs(dir string) {
	m.mkdir(dir)
	m.must(unix.Mount("test", m.path(dir), "tmpfs", 0, ""))
}

func (m *machine) bind(from, to string) {
	if info, err := os.Stat(m.path(from)); err == nil && !info.IsDir() {
		m.put(to, "")
	} else {
		m.mkdir(from)
		m.mkdir(to)
	}
	m.must(unix.Mount(m.path(from), m.path(to), "", unix.MS_BIND|unix.MS_REC, ""))
}

// mountPoint makes an immutable directory.
func (m *machine) mountPoint(dir string) {
	m.mkdir(dir)
	d, err := os.Open(m.path(dir))
	m.must(err)
	defer d.Close()
	if unix.IoctlSetPointerInt(int(d.Fd()), unix.FS_IOC_SETFLAGS, immutableFlag) != nil {
		labtest.Lacking(m, "a tmpfs with the immutable flag")
	}
}

func (m *machine) mounted(dir string) bool {
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(m.path(dir)))
	m.must(err)
	return len(mounts) > 0
}

func (m *machine) has(name string) bool {
	_, err := os.Lstat(m.path(name))
	return err == nil
}

func (m *machine) holds(name, want string) {
	m.Helper()
	if got, err := os.ReadFile(m.path(name)); err != nil || string(got) != want {
		m.Errorf("%s holds %q, %v; want %q", name, got, err, want)
	}
}

// onDisk spells a path without the binds.
func onDisk(name string) string {
	for _, b := range paths.Binds {
		if rest, ok := strings.CutPrefix(name, b.Target); ok {
			return b.Source + rest
		}
	}
	return name
}

// asideIn spells a path as it is once set aside.
func asideIn(dir, name string) string { return dir + strings.TrimPrefix(onDisk(name), paths.DataDir) }

func (m *machine) intact(names ...string) {
	m.Helper()
	for _, name := range names {
		m.holds(name, name)
	}
}

func (m *machine) gone(names ...string) {
	m.Helper()
	for _, name := range names {
		if m.has(name) || m.has(onDisk(name)) {
			m.Errorf("%s is still there", name)
		}
	}
}

// files maps every path to its type and content.
func (m *machine) files() map[string]string {
	all := map[string]string{}
	m.must(filepath.WalkDir(m.Root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		var content []byte
		if entry.Type().IsRegular() {
			content, err = os.ReadFile(path)
		}
		all[strings.TrimPrefix(path, m.Root)] = entry.Type().String() + string(content)
		return err
	}))
	return all
}

func (m *machine) sameFiles(want map[string]string) {
	m.Helper()
	got := m.files()
	all := maps.Clone(got)
	maps.Copy(all, want)
	for name := range all {
		if got[name] != want[name] {
			m.Errorf("%s is %q, want %q", name, got[name], want[name])
		}
	}
}

// cut is a context that ends once it has been asked a number of times. A reset asks before each change.
type cut struct {
	context.Context
	left int
}

func (c *cut) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

// interrupt stops a reset before its nth change, and reports whether it had that many.
func (m *machine) interrupt(opts Options, n int) bool {
	m.Helper()
	err := m.Apply(&cut{context.Background(), n}, opts)
	if !errors.Is(err, context.Canceled) {
		m.must(err)
	}
	return err != nil
}
