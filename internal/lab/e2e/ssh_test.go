//go:build linux && e2e

package e2e

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/lab/terminal"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const sshFailed = 255

// sshCommand runs the real ssh with the lab's key, and with a directory for temporary files that needs quoting.
func (l laptop) sshCommand(args ...string) *exec.Cmd {
	key, err := lab.SSHKeyFile()
	l.scene.Must(err)
	temp := l.path("100% temp")
	l.scene.Must(os.MkdirAll(temp, 0o700))
	cmd := l.command(slices.Concat([]string{"ssh", "-i", key, "-o", "IdentitiesOnly=yes"}, args)...)
	cmd.Env = append(cmd.Env, "PATH="+os.Getenv("PATH"), "TMPDIR="+temp)
	return cmd
}

// ssh wants this exit status, and returns the standard output and then the standard error.
func (l laptop) ssh(status int, stdin string, args ...string) string {
	l.t.Helper()
	var stdout, stderr strings.Builder
	cmd := l.sshCommand(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	err := cmd.Run()
	left, _ := os.ReadDir(l.path("100% temp"))
	if cmd.ProcessState.ExitCode() != status || len(left) > 0 {
		l.t.Errorf("ssh %q: %v, want status %d; it leaves %v:\n%.2000s%s", args, err, status, left, &stdout, &stderr)
	}
	return stdout.String() + stderr.String()
}

func (l laptop) sshTerminal(args ...string) *terminal.Terminal {
	cmd := l.sshCommand(args...)
	cmd.SysProcAttr = nil // as in terminal
	return terminal.Start(l.t, cmd)
}

// serveSSH gives a node OpenSSH's files, and a server that runs nothing. It repeats the user and the command, and
// for `cat` the input. It fails a command that has the node's serial number.
func serveSSH(t *testing.T, s *scenario.Scene, n *scenario.Native) {
	_, private, err := ed25519.GenerateKey(nil)
	s.Must(err)
	key, err := ssh.NewSignerFromKey(private)
	s.Must(err)
	n.Put("/usr/sbin/sshd", "")
	n.Put("/etc/ssh/ssh_host_ed25519_key.pub", string(ssh.MarshalAuthorizedKey(key.PublicKey())))
	settings := &ssh.ServerConfig{NoClientAuth: true}
	settings.AddHostKey(key)
	var listener net.Listener
	s.Must(n.Do(func() (err error) {
		listener, err = net.Listen("tcp", n.Addr.String()+":22")
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() })
	serve := func(conn net.Conn) {
		defer conn.Close()
		client, channels, requests, err := ssh.NewServerConn(conn, settings)
		if err != nil {
			return
		}
		go ssh.DiscardRequests(requests)
		for offer := range channels {
			session, requests, _ := offer.Accept()
			for request := range requests {
				if _ = request.Reply(true, nil); request.Type != "exec" {
					continue
				}
				command, exit := string(request.Payload[4:]), struct{ Status uint32 }{}
				fmt.Fprintf(session.Stderr(), "%s runs %s", client.User(), command)
				if command == "cat" {
					_, _ = io.Copy(session, session)
				} else if strings.Contains(command, n.Name) {
					exit.Status = 7
				}
				_, _ = session.SendRequest("exit-status", false, ssh.Marshal(exit))
				_ = session.Close()
			}
		}
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
}

func TestHostsWhichBoxIsWhich(t *testing.T) {
	s := newScene(t, "")
	server, worker := s.Native("server", config.RoleInit).Provision(), s.Native("worker", config.RoleAgent).Provision()
	blocked := s.Native("blocked", config.RoleAgent)
	blocked.Put("/disk-foreign", "ext4 photos")
	blocked.Put("/proc/device-tree/model", "Pi\x1b[2J\n4\x00")
	const trigger = "/sys/class/leds/ACT/trigger"
	blocked.Put(trigger, "none [mmc0]")
	server.Start("-speed", "3")
	worker.Start("-speed", "3")
	blocked.Start()
	s.AwaitBlocked(blocked.Addr, reason.DataDiskChoice)
	me := newLaptop(t, s)
	// The config has no entries, so these two have made up their names.
	serverName, workerName := s.AwaitJoined(server.Addr).Name, s.AwaitJoined(worker.Addr).Name

	s.Say("a machine that has not joined")
	wantContains(t, "status --wide", me.run(0, "status", "--wide"), "Pi?[2J?4")
	wantContains(t, "identify", me.run(0, "identify", "blocked"), "has no console, and only blinks its LED ACT")
	wantContains(t, "identify", me.run(1, "identify", workerName), "no LED that it can blink, and no console")
	wantContains(t, "ssh without a PATH", me.run(1, "ssh", "blocked"), "this computer has no ssh")
	wantContains(t, "ssh", me.ssh(1, "", "blocked"), "blocked has no sshd", "openssh-server")
	for _, n := range []*scenario.Native{server, worker, blocked} {
		serveSSH(t, s, n)
	}
	wantContains(t, "ssh", me.ssh(1, "", "blocked"), "gives it no user", "--user")
	wantContains(t, "ssh", me.ssh(7, "", "blocked", "-l", "ada", "--", "-x", "blocked"), "ada runs -x blocked")

	s.Say("one machine, and all")
	if got := me.ssh(0, "a\x00b", workerName, "--", "cat"); !strings.HasPrefix(got, "a\x00b") ||
		!strings.HasSuffix(got, "admin runs cat") {
		t.Errorf("ssh prints %q", got)
	}
	long := strings.Repeat("x", 1<<20)
	out := me.ssh(0, long+"\nlast", "--all", "-l", "ada", "--", "cat")
	for _, name := range []string{serverName, workerName, "blocked"} {
		if !strings.Contains(out, name+": "+long+"\n") || !strings.Contains(out, name+": last\n") ||
			!strings.Contains(out, name+": ada runs cat\n") {
			t.Errorf("ssh --all lacks the lines of %s:\n%s", name, strings.ReplaceAll(out, long, "LONG"))
		}
	}
	wantContains(t, "ssh --all", me.ssh(1, long, "--all", "--", "fail", "worker"), serverName+": admin runs fail",
		"failed on 2 of 3", workerName+": exit status 7", "blocked was installed in place")
	term := me.sshTerminal("--all", "-l", "ada", "--", "cat")
	if term.Await(workerName + ": ada runs cat"); term.Wait() != 0 {
		t.Errorf("on a terminal:\n%s", term.Screen())
	}
	blocked.Put("/etc/ssh/ssh_host_ed25519_key.pub", secondKey)
	wantContains(t, "ssh with another key", me.ssh(sshFailed, "", "blocked", "-l", "ada", "--", "true"),
		"Host key verification failed")

	s.Say("a job waits for the disk, and then the program stops")
	disk := blocked.Path("/disk-foreign")
	s.Must(errors.Join(syscall.Mkfifo(disk+".slow", 0o600), os.Rename(disk+".slow", disk)))
	slow, err := os.OpenFile(disk, os.O_WRONLY, 0) // once the node has begun to read
	s.Must(err)
	me.run(0, "identify", "blocked")
	blocked.Put("/disk-slow", "ext4 photos")
	s.Must(errors.Join(os.Rename(blocked.Path("/disk-slow"), disk), slow.Close()))
	s.Must(blocked.Process.Signal(syscall.SIGTERM))
	s.Must(blocked.Process.Wait(s.Timeout))
	if got := readFile(t, blocked.Path(trigger)); got != "mmc0" {
		t.Errorf("the LED's trigger is %q", got)
	}

	s.Say("pasted entries change no name and no role")
	entries := output(s, "status", "--nodes")
	wantContains(t, "the entries", entries, `match: "server"`, `match: "worker"`)
	s.Configure(entries)
	output(s, "validate")
	output(s, "apply", "--yes")
	wantContains(t, "the entries after that", output(s, "status", "--nodes"), "# "+workerName+" has an entry already")
	for n, want := range map[*scenario.Native]string{server: "server " + serverName, worker: "agent " + workerName} {
		if m := s.AwaitJoined(n.Addr); string(m.Role)+" "+m.Name != want || m.Revision != 1 {
			t.Errorf("the %s is now %+v", want, m)
		}
	}

	s.Say("a member does not answer")
	worker.PowerCut()
	wantContains(t, "ssh --all", me.ssh(1, "", "--all", "--", "true"), serverName+": admin runs true",
		workerName+" does not answer")

	s.Say("no server is up")
	server.PowerCut()
	worker.Start("-speed", "3")
	s.AwaitStatus(worker.Addr, "has read its data disk", func(m protocol.Status) bool { return m.DataDisk != "" })
	wantContains(t, "ssh --all", me.ssh(1, "", "--all", "--", "true"), workerName+": admin runs true",
		"no server lists the members")
	watch := me.terminal("status", "--watch")
	watch.Await(workerName)
	worker.PowerCut()
	watch.Await(workerName + ": silent")
}
