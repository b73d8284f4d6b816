//go:build linux

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/lab/terminal"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// laptop is an operator who has a home directory, and in it only prole.yaml and prole.key.
type laptop struct {
	t     *testing.T
	scene *scenario.Scene
	home  string
}

func newLaptop(t *testing.T, s *scenario.Scene) laptop {
	l := laptop{t, s, s.Lab.Dir()}
	const secret = "wifi: {ssid: attic, password: {env: NOT_SET_HERE}, country: GB}\n"
	s.Must(os.WriteFile(l.path(project.DefaultConfig), []byte(readFile(t, s.Config)+secret), 0o644))
	s.Must(os.WriteFile(l.path(project.KeyFile),
		[]byte(readFile(t, filepath.Join(filepath.Dir(s.Config), project.KeyFile))), 0o600))
	return l
}

func (l laptop) path(name string) string { return filepath.Join(l.home, name) }

func (l laptop) command(args ...string) *exec.Cmd {
	cmd := l.scene.Laptop.Command(l.scene.Binary("./cmd/prole-image", "amd64"), args...)
	cmd.Dir, cmd.Env = l.home, []string{"HOME=" + l.home}
	return cmd
}

// run wants this exit status, and returns the standard output, followed for a failure by the standard error.
func (l laptop) run(status int, args ...string) string {
	l.t.Helper()
	var stdout, stderr strings.Builder
	cmd := l.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	all := stdout.String() + stderr.String()
	if cmd.ProcessState.ExitCode() != status || strings.Contains(all, "\x1b") ||
		status != 0 && !strings.Contains(all, "\nnext: ") {
		l.t.Fatalf("prole-image %s: %v, want status %d, a next step after an error, and no escapes:\n%s",
			strings.Join(args, " "), err, status, all)
	}
	if status != 0 {
		return all
	}
	return stdout.String()
}

func (l laptop) report(args ...string) (r operator.Report) {
	l.t.Helper()
	l.scene.Must(json.Unmarshal([]byte(l.run(0, append([]string{"status", "--json"}, args...)...)), &r))
	return r
}

func (l laptop) terminal(args ...string) *terminal.Terminal {
	cmd := l.command(args...)
	// A terminal makes a session, whose leader cannot be in the lab's process group.
	cmd.SysProcAttr = nil
	return terminal.Start(l.t, cmd)
}

func (l laptop) kubectl(args ...string) (string, error) {
	return l.scene.Laptop.Kubectl(l.path(".kube/config"), args...)
}

func (l laptop) wantKubectl(want string, args ...string) {
	l.t.Helper()
	if got, err := l.kubectl(args...); err != nil || got != want {
		l.t.Errorf("kubectl %s printed %q, want %q (%v)", strings.Join(args, " "), got, want, err)
	}
}

// follow runs logs -f, and returns once its first line is there.
func (l laptop) follow(args ...string) *lab.Process {
	l.t.Helper()
	p := l.scene.Lab.Start("logs", l.command(append([]string{"logs", "-f", "-n", "1"}, args...)...))
	l.await(p, `\n`)
	return p
}

func (l laptop) await(p *lab.Process, pattern string) {
	l.t.Helper()
	_, err := p.WaitLog(pattern, l.scene.Timeout)
	l.scene.Must(err)
}

func (l laptop) interrupt(p *lab.Process) {
	l.t.Helper()
	l.scene.Must(p.Signal(os.Interrupt))
	l.scene.Must(p.Wait(l.scene.Timeout))
}

func TestOperateFromABlockedNodeToKubectl(t *testing.T) {
	s := newScene(t, "")
	server := s.Native("server", config.RoleInit)
	server.Put("/disk-foreign", "ext4 photos\x1b[2J")
	server.Start(fast...)
	s.AwaitBlocked(server.Addr, reason.DataDiskChoice)
	me, stranger := newLaptop(t, s), newLaptop(t, scenario.On(t, s.Lab, s.LAN, ""))
	wantShutOut := func(args ...string) {
		t.Helper()
		wantContains(t, "another key's "+args[0], stranger.run(1, append(args, "--peer", server.Addr.String())...),
			"no machine of this cluster key answers")
	}

	s.Say("the node is blocked")
	wantContains(t, "status", me.run(0, "status"), server.Addr.String(), "blocked: storage", "photos",
		"prole-image claim server DISK")
	wantContains(t, "logs", me.run(0, "logs", "server"), string(reason.DataDiskChoice))
	wantContains(t, "kubeconfig", me.run(1, "kubeconfig"), "no server is up")
	wantShutOut("claim", "server", "sda", "--yes")
	wantContains(t, "the disk", readFile(t, server.Path("/disk-foreign")), "photos")

	s.Say("claim frees it")
	follow := me.follow("server")
	me.run(0, "claim", "server", "sda", "--yes")
	me.await(follow, "an operator claims a disk")
	me.interrupt(follow)
	if r := me.report("--wait", "1"); r.Joined != 1 {
		t.Errorf("after the wait: %+v", r)
	}

	s.Say("kubeconfig makes kubectl work")
	wantContains(t, "kubeconfig", me.run(0, "kubeconfig"), "context lab", me.path(".kube/config"))
	me.wantKubectl("node/server", "get", "nodes", "-o", "name")
	me.wantKubectl(`prole:operator:owner ["system:authenticated"]`, "auth", "whoami",
		"-o", "jsonpath={.status.userInfo.username} {.status.userInfo.groups}")
	me.wantKubectl(`clusterrolebinding.rbac.authorization.k8s.io/prole:operator:owner`, "delete", "clusterrolebinding",
		"prole:operator:owner", "--wait=false", "-o", "name")
	s.Must(lab.Eventually(s.Timeout, func() error {
		if _, err := me.kubectl("get", "nodes"); err == nil || !strings.Contains(err.Error(), "Forbidden") {
			return fmt.Errorf("without the binding, kubectl gives %w", err)
		}
		return nil
	}))
	printed := filepath.Join(s.Lab.Dir(), "printed")
	s.Must(os.WriteFile(printed, []byte(me.run(0, "kubeconfig", "--print")), 0o600))
	_, err := s.Laptop.Kubectl(printed, "get", "nodes")
	s.Must(err)

	s.Say("another key gets nothing")
	wantShutOut("status")
	wantShutOut("logs", "server")
	wantShutOut("kubeconfig")
	wantContains(t, "the lock", readFile(t, me.path("prole.lock")), "cluster-id: ")
	wantContains(t, "the .gitignore of a project that had none", readFile(t, me.path(".gitignore")), "prole.key")
	for _, path := range []string{stranger.path(".kube"), stranger.path("prole.lock")} {
		if _, err := os.Stat(path); err == nil {
			t.Errorf("%s was written", path)
		}
	}
}

func TestOperateInitInATerminal(t *testing.T) {
	program, err := lab.GoBuild("./cmd/prole-image", "amd64")
	if err != nil {
		t.Fatal(err)
	}
	home := t.TempDir()
	command := func(args ...string) *exec.Cmd {
		cmd := exec.Command(program, args...)
		cmd.Dir, cmd.Env = home, []string{"HOME=" + home}
		return cmd
	}
	const key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB ada@laptop"
	if err := os.WriteFile(filepath.Join(home, "ada.pub"), []byte(key), 0o644); err != nil {
		t.Fatal(err)
	}

	for _, end := range []string{terminal.CtrlC, terminal.CtrlD} {
		term := terminal.Start(t, command("init"))
		term.Await("Name of the cluster?")
		term.Type(end)
		status := term.Wait()
		if left, _ := os.ReadDir(home); status != 1 || len(left) != 1 {
			t.Errorf("%q leaves %v:\n%s", end, left, term.Screen())
		}
	}

	term := terminal.Start(t, command("init"))
	for _, turn := range [][2]string{
		{"Name of the cluster? [prole]", "My Attic"}, {`"My Attic"`, "attic"},
		{"Servers:", "2"}, {"is not 1, 3 or 5", "3"},
		{"Name to log in with? [admin]", ""},
		{"Paste a public key", "lost.pub"}, {"no such file", "~/ada.pub"},
	} {
		term.Await(turn[0])
		term.Type(turn[1] + terminal.Enter)
	}
	screen := term.Await("next: run `prole-image build --board rpi4`")
	t.Logf("the screen:\n%s", screen)
	if term.Wait() != 0 {
		t.Errorf("init fails:\n%s", screen)
	}
	for row := range strings.SplitSeq(screen, "\n") {
		if len(row) == terminal.Columns {
			t.Errorf("this runs into the edge: %s", row)
		}
	}
	cfg, err := config.Load(filepath.Join(home, project.DefaultConfig))
	if err != nil || cfg.Cluster != "attic" || cfg.Servers != 3 || cfg.User.Name != "admin" ||
		strings.Join(cfg.User.SSHKeys, "") != key {
		t.Errorf("the config is %+v, %v", cfg, err)
	}

	// The emulator shows no colours, so this reads the terminal's bytes.
	for env, wantColor := range map[string]bool{"TERM=xterm": true, "NO_COLOR=1": false, "TERM=dumb": false} {
		cmd := command("init")
		cmd.Env = append(cmd.Env, env)
		master, err := pty.Start(cmd)
		if err != nil {
			t.Fatal(err)
		}
		raw, _ := io.ReadAll(master) // it ends with an error when the program has gone
		_, _ = cmd.Wait(), master.Close()
		if !strings.Contains(string(raw), "exists already") || strings.Contains(string(raw), "\x1b") != wantColor {
			t.Errorf("with %s: %q", env, raw)
		}
	}
}
