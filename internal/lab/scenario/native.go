//go:build linux

package scenario

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// StandIn is the package of the program that takes the place of k3s.
const StandIn = "./internal/lab/standin"

// LabNode is the package of the program that takes the place of prole-firstboot on a Native.
const LabNode = "./internal/lab/labnode"

// Native is a node whose boot sequence, network and control plane are real, in
// a namespace, with a directory for its disks and no kubelet.
type Native struct {
	*lab.Host
	// Process is the node's program, and under it k3s's stand-in.
	Process *lab.Process
	scene   *Scene
	root    string
	role    config.Role
}

// Native adds a freshly flashed node, with its power off. Its serial number and its name are name.
func (s *Scene) Native(name string, role config.Role) *Native { return s.NativeOn(s.LAN, name, role) }

// NativeOn is Native on another LAN than the scene's.
func (s *Scene) NativeOn(lan *lab.LAN, name string, role config.Role) *Native {
	n := &Native{Host: lan.Host(name), scene: s, role: role}
	n.Wipe()
	return n
}

// Path returns where a file of the node is.
func (n *Native) Path(name string) string { return filepath.Join(n.root, name) }

// Put writes a file of the node.
func (n *Native) Put(name, content string) {
	_, err := atomicfile.Write(n.Path(name), []byte(content), 0o600)
	n.scene.Must(err)
}

// Wipe gives a node that is off a fresh boot disk and a blank data disk.
func (n *Native) Wipe() {
	s := n.scene
	n.root = s.Lab.Dir()
	p, err := project.Open(s.Config)
	s.Must(err)
	cred, err := p.Key.ImageCredential(n.role, p.Lock.Generation)
	s.Must(err)
	cfg := p.Config
	nodes := slices.Clone(cfg.Nodes)
	if !slices.ContainsFunc(nodes, func(c config.Node) bool { return c.Matches(n.Name) }) {
		nodes = append(nodes, config.Node{Match: n.Name, Name: n.Name})
	}
	text, err := (&manifest.Manifest{
		Version: manifest.Version, Cluster: cfg.Cluster, ClusterID: p.Lock.ClusterID, Role: n.role,
		Servers: cfg.Servers, Join: cfg.Join, Peers: cfg.Peers,
		Arch: "amd64", Storage: cfg.Storage, K3s: manifest.K3s{K3sSettings: cfg.K3s.K3sSettings},
		Updates:    cfg.Updates,
		Registries: cfg.Registries, Drain: cfg.Drain, Nodes: nodes, Tailscale: n.flashTailscale(cfg.Tailscale),
		Backups: cfg.Backups,
	}).Marshal()
	s.Must(err)
	n.Put(paths.Manifest, string(text))
	n.Put(paths.Credential, string(cred.PEM()))
	n.Put("/etc/group", manifest.KubeconfigGroup+":x:0:\n")
	n.Put("/proc/device-tree/serial-number", n.Name)
	n.Put("/proc/self/mountinfo", "1 1 0:1 / / rw - directory none rw\n")
	n.Put("/dev/kmsg", "")
	n.Put("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory")
	s.Must(os.MkdirAll(n.Path("/sys/class/net"), 0o755))

	binary, err := os.Open(s.Binary(StandIn, "amd64"))
	s.Must(err)
	defer binary.Close()
	s.Must(atomicfile.Copy(n.Path(paths.K3sBinary), binary, 0o755))
	s.Must(os.Chtimes(n.Path(paths.K3sBinary), time.Time{}, time.Now().Add(-time.Hour)))
}

// Reflash gives a node that is off a fresh boot disk, and leaves it its data disk.
func (n *Native) Reflash() {
	old := n.root
	n.Wipe()
	kept := []string{paths.DataDir}
	for _, b := range paths.Binds {
		kept = append(kept, b.Target)
	}
	for _, dir := range kept {
		n.scene.Must(os.MkdirAll(filepath.Dir(n.Path(dir)), 0o755))
		if err := os.Rename(filepath.Join(old, dir), n.Path(dir)); !os.IsNotExist(err) {
			n.scene.Must(err)
		}
	}
	// k3s's files name the root.
	n.scene.Must(os.RemoveAll(old))
	n.scene.Must(os.Rename(n.root, old))
	n.root = old
}

// StandInAs returns the stand-in's program, made to give another version.
func (s *Scene) StandInAs(version string) []byte {
	program, err := os.ReadFile(s.Binary(StandIn, "amd64"))
	s.Must(err)
	return append(program, "\nstand-in version "+version...)
}

// Carry makes the stand-in on the node's boot disk give another version.
func (n *Native) Carry(version string) {
	n.scene.Must(atomicfile.Copy(n.Path(paths.K3sBinary), bytes.NewReader(n.scene.StandInAs(version)), 0o755))
	n.scene.Must(os.Chtimes(n.Path(paths.K3sBinary), time.Time{}, time.Now().Add(-time.Minute)))
}

// Start boots the node. flags are labnode's.
func (n *Native) Start(flags ...string) {
	n.newBoot()
	n.Process = n.run(n.Name, flags...)
}

func (n *Native) newBoot() {
	n.scene.Must(os.RemoveAll(n.Path("/run")))
	n.Put("/proc/sys/kernel/random/boot_id", rand.Text())
	n.Put("/run/passes", "")
}

// Drain does what the drain unit does at shutdown.
func (n *Native) Drain() error { return n.run(n.Name+"-drain", "drain").Wait(Timeout) }

// Reset does what `prole-firstboot reset --yes` does, but for stopping the node's services.
// Its error has what was said.
func (n *Native) Reset() error {
	_, err := n.Firstboot("reset")
	return err
}

// Firstboot runs a command of the node's program to its end, and returns what it printed.
func (n *Native) Firstboot(args ...string) (string, error) {
	p := n.run(n.Name+"-"+args[0], args...)
	if err := p.Wait(Timeout); err != nil {
		return "", fmt.Errorf("%w: %s", err, p.Log())
	}
	return p.Log(), nil
}

func (n *Native) run(log string, args ...string) *lab.Process {
	return n.start(log, n.scene.Binary(LabNode, "amd64"), append([]string{"-root", n.root}, args...)...)
}

func (n *Native) start(log, program string, args ...string) *lab.Process {
	tools, err := lab.ToolsDir()
	n.scene.Must(err)
	cmd := n.Command(program, args...)
	cmd.Env = append(os.Environ(), "STANDIN_TOOLS="+tools, "STANDIN_ROOT="+n.root)
	return n.scene.Lab.Start(log, cmd)
}

// PowerCut ends the node and its k3s at once.
func (n *Native) PowerCut() { n.Process.Kill() }

// Passes counts the passes of the boot sequence since Start.
func (n *Native) Passes() int64 {
	info, err := os.Stat(n.Path("/run/passes"))
	n.scene.Must(err)
	return info.Size()
}

// SignalK3s sends a signal to the node's k3s.
func (n *Native) SignalK3s(sig syscall.Signal) { n.Signal("k3s", sig) }

// Signal sends a signal to the node's k3s or tailscaled.
func (n *Native) Signal(program string, sig syscall.Signal) {
	text, err := os.ReadFile(n.Path("/run/" + program + ".pid"))
	n.scene.Must(err)
	pid, err := strconv.Atoi(string(text))
	n.scene.Must(err)
	n.scene.Must(syscall.Kill(pid, sig))
}

// Move gives a node that is off another address.
func (n *Native) Move(addr netip.Addr) {
	_, err := n.Output("sh", "-ec",
		fmt.Sprintf("ip -4 address flush dev eth0; ip address add %s/24 dev eth0; ip route replace default via %s",
			addr, n.scene.LAN.Addr))
	n.scene.Must(err)
	n.Addr = addr
}
