//go:build linux

// Package scenario sets the scene for an end-to-end run: a LAN, an operator's
// laptop with a project, images built by the real CLI, and nodes that are
// either VMs or the real boot sequence in a namespace.
package scenario

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Timeout bounds any one wait. An emulated server takes minutes to come up.
const Timeout = 15 * time.Minute

// K3sEnv names a real amd64 k3s to put into the images in place of the stand-in.
const K3sEnv = "K3S_BINARY"

// BaseEnv names a base for the x86 images in place of our Debian.
const BaseEnv = "PROLE_BASE"

// Scene is one project on one LAN.
type Scene struct {
	T      lab.T
	Lab    *lab.Lab
	LAN    *lab.LAN
	Laptop *lab.Host
	// Config is the path of prole.yaml.
	Config string
	// BuildEnv is added to the environment of Build.
	BuildEnv []string
	// NodeBinary, if set, is what `apply` gives to nodes in place of the real one.
	NodeBinary string
	// Timeout bounds each Await.
	Timeout time.Duration
	// kubectl runs the real kubectl as the administrator, once a server is known.
	kubectl func(args ...string) (string, error)
	start   time.Time
	// boots holds the machines of ExpectBoots.
	boots map[*lab.VM]int
}

// New makes a LAN with DHCP and a router, and a project. settings is the rest of prole.yaml.
func New(t lab.T, settings string) *Scene {
	l := lab.New(t)
	return On(t, l, l.LAN(lab.LANConfig{DHCP: true, Router: true}), settings)
}

// On is New on a LAN that exists. Each call makes another cluster key.
func On(t lab.T, l *lab.Lab, lan *lab.LAN, settings string) *Scene {
	dir := l.Dir()
	s := &Scene{
		T: t, Lab: l, LAN: lan, Laptop: lan.Host("laptop-" + filepath.Base(dir)),
		Config: filepath.Join(dir, project.DefaultConfig), Timeout: Timeout, start: time.Now(),
	}
	s.Configure(settings)
	p, err := project.Start(s.Config, nil)
	s.Must(err)
	s.Must(p.Save(new(strings.Builder)))
	return s
}

// Configure replaces prole.yaml, for the images and nodes that are made from now on.
func (s *Scene) Configure(settings string) {
	text := fmt.Sprintf("version: 1\ncluster: lab\nuser: {name: %s, ssh-keys: [%q]}\n%s\n",
		lab.DefaultUser, s.Lab.SSHKey(), settings)
	s.Must(os.WriteFile(s.Config, []byte(text), 0o644))
}

// Must ends the run on an error.
func (s *Scene) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatalf("%v", err)
	}
}

// Say logs a line with the time since the scene began.
func (s *Scene) Say(format string, args ...any) {
	s.T.Helper()
	s.T.Logf("[%4.0f s] %s", time.Since(s.start).Seconds(), fmt.Sprintf(format, args...))
}

// Await waits until check passes, and ends the run if it never does.
func (s *Scene) Await(what string, check func() error) {
	s.T.Helper()
	for deadline := time.Now().Add(s.Timeout); ; {
		err := lab.Eventually(time.Minute, check)
		if err != nil {
			s.Must(s.checkBoots())
		}
		switch {
		case err == nil:
			s.Say("%s", what)
			return
		case time.Now().After(deadline):
			s.T.Fatalf("waiting until %s: %v", what, err)
		}
		s.Say("still waiting until %s: %s", what, strings.Join(strings.Fields(errors.Unwrap(err).Error()), " "))
	}
}

// Binary compiles a program of this repository.
func (s *Scene) Binary(pkg, arch string) string {
	s.T.Helper()
	path, err := lab.GoBuild(pkg, arch)
	s.Must(err)
	return path
}

// Build runs the real CLI on the Debian base, with the stand-in for k3s, and
// returns the image. Later flags win, so args may name another base.
func (s *Scene) Build(board string, role config.Role, args ...string) string {
	s.T.Helper()
	dir, arch := s.Lab.Dir(), archOf(board)
	s.Must(os.Symlink(s.Binary("./cmd/prole-image", "amd64"), filepath.Join(dir, "prole-image")))
	s.Must(os.Symlink(s.Binary("./cmd/prole-firstboot", arch), filepath.Join(dir, "prole-firstboot-"+arch)))
	return s.buildWith(dir, board, role, args...)
}

// BuildFirstRelease is Build for x86 with the programs of the first release.
func (s *Scene) BuildFirstRelease(role config.Role) string {
	s.T.Helper()
	dir, err := lab.FirstRelease()
	s.Must(err)
	return s.buildWith(dir, "x86", role)
}

func archOf(board string) string {
	if board == "x86" {
		return "amd64"
	}
	return "arm64"
}

// buildWith builds with the CLI and the node binary that are in the directory programs.
func (s *Scene) buildWith(programs, board string, role config.Role, args ...string) string {
	s.T.Helper()
	arch, k3s, base := archOf(board), "", ""
	if board == "x86" {
		k3s, base = os.Getenv(K3sEnv), os.Getenv(BaseEnv)
	}
	image := filepath.Join(s.Lab.Dir(), fmt.Sprintf("%s-%s.img", board, role))
	// Outside the LAN, since the first build of a base needs Debian's archive.
	cmd := exec.Command(filepath.Join(programs, "prole-image"), append([]string{
		"build", "--config", s.Config, "--board", board, "--role", string(role), "--base", cmp.Or(base, "debian"),
		"--k3s", cmp.Or(k3s, s.Binary(StandIn, arch)), "-o", image,
	}, args...)...)
	cmd.Env = slices.Concat(os.Environ(), s.BuildEnv, []string{"PROLE_NODE_BINARIES=" + programs})
	if out, err := cmd.CombinedOutput(); err != nil {
		s.T.Fatalf("prole-image build: %v\n%s", err, out)
	}
	s.Say("built %s", filepath.Base(image))
	return image
}

// CLI runs the real prole-image on the laptop, and returns its standard output.
func (s *Scene) CLI(args ...string) (string, error) {
	return s.CLIWith(s.Config, args...)
}

// CLIWith is CLI for another copy of the project.
func (s *Scene) CLIWith(config string, args ...string) (string, error) {
	command := slices.Concat([]string{s.Binary("./cmd/prole-image", "amd64")}, args, []string{"--config", config})
	if args[0] == "apply" || args[0] == "bundle" {
		dir := s.Lab.Dir()
		s.Must(os.Symlink(cmp.Or(s.NodeBinary, s.Binary("./cmd/prole-firstboot", "amd64")),
			filepath.Join(dir, "prole-firstboot-amd64")))
		command = slices.Concat([]string{"env", "PROLE_NODE_BINARIES=" + dir}, command)
	}
	return s.Laptop.Output(command[0], command[1:]...)
}

// Machines is what `prole-image status` shows.
func (s *Scene) Machines() ([]protocol.Status, error) {
	out, err := s.CLI("status", "--json")
	if err != nil {
		return nil, err
	}
	var report struct{ Machines []protocol.Status }
	return report.Machines, json.Unmarshal([]byte(out), &report)
}

// AwaitStatus waits until the machine at an address tells the laptop something that want accepts.
func (s *Scene) AwaitStatus(addr fmt.Stringer, what string, want func(protocol.Status) bool) (found protocol.Status) {
	s.T.Helper()
	s.Await(fmt.Sprintf("%s %s", addr, what), func() error {
		machines, err := s.Machines()
		for _, found = range machines {
			if found.Address == addr.String() {
				if want(found) {
					return nil
				}
				return fmt.Errorf("its status is:\n%s", found)
			}
		}
		return cmp.Or(err, fmt.Errorf("it is not among the %d machines that answer", len(machines)))
	})
	return found
}

// AwaitJoined waits until the machine at an address has joined.
func (s *Scene) AwaitJoined(addr fmt.Stringer) protocol.Status {
	s.T.Helper()
	return s.AwaitStatus(addr, "has joined", func(m protocol.Status) bool { return m.State == protocol.StateJoined })
}

// AwaitBlocked waits until the machine at an address is blocked for this reason.
func (s *Scene) AwaitBlocked(addr fmt.Stringer, code reason.Code) protocol.Status {
	s.T.Helper()
	return s.AwaitStatus(addr, "is blocked by "+string(code), func(m protocol.Status) bool {
		return m.State == protocol.StateBlocked && m.Reason.Code == code
	})
}

// Server starts the cluster's first server and waits for it. It runs natively,
// except with a real k3s, which cannot be kept inside a directory.
func (s *Scene) Server() {
	s.T.Helper()
	if os.Getenv(K3sEnv) == "" {
		node := s.Native("server", config.RoleInit)
		node.Start("-pause", "5s")
		s.AwaitJoined(node.Addr)
		s.UseNative(node)
		return
	}
	vm := s.Boot(lab.VMConfig{Name: "server", Image: s.Build("x86", config.RoleInit), CardBus: lab.Virtio})
	s.AwaitJoined(vm.Addr)
	s.UseVM(vm)
}

// UseVM makes Kubectl talk to a server that is a VM, with the kubeconfig that its user may read.
func (s *Scene) UseVM(vm *lab.VM) {
	s.T.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	text, err := vm.RunContext(ctx, "runuser -u "+lab.DefaultUser+" -- cat /etc/rancher/k3s/k3s.yaml", nil)
	s.Must(err)
	path := filepath.Join(s.Lab.Dir(), "kubeconfig")
	s.Must(os.WriteFile(path, []byte(strings.ReplaceAll(text, "127.0.0.1", vm.Addr.String())), 0o600))
	s.kubectl = func(args ...string) (string, error) { return s.Laptop.Kubectl(path, args...) }
}

// UseNative makes Kubectl talk to a native server.
func (s *Scene) UseNative(n *Native) {
	s.kubectl = func(args ...string) (string, error) { return n.Kubectl(n.Path("/etc/rancher/k3s/k3s.yaml"), args...) }
}

// Kubectl runs the real kubectl as the cluster's administrator.
func (s *Scene) Kubectl(args ...string) (string, error) { return s.kubectl(args...) }

// MustKubectl is Kubectl that ends the run on an error.
func (s *Scene) MustKubectl(args ...string) string {
	s.T.Helper()
	out, err := s.Kubectl(args...)
	s.Must(err)
	return out
}

// AwaitKubectl waits until kubectl prints exactly want.
func (s *Scene) AwaitKubectl(what, want string, args ...string) {
	s.T.Helper()
	s.Await(what, func() error {
		got, err := s.Kubectl(args...)
		if err == nil && got != want {
			return fmt.Errorf("kubectl %s printed %q, want %q", strings.Join(args, " "), got, want)
		}
		return err
	})
}

// AwaitReady waits until a Node is Ready and schedulable.
func (s *Scene) AwaitReady(name string) {
	s.T.Helper()
	s.AwaitKubectl("Node "+name+" is Ready and schedulable", "True", "get", "node", name, "-o",
		`jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.unschedulable}`)
}
