//go:build linux

package lab

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// group is a process group whose leader kills it when a pipe from this process
// closes, as it does however this process ends. Unlike Pdeathsig, that reaches
// grandchildren and does not depend on the life of one Go thread.
type group struct {
	leader *exec.Cmd
	pipe   io.Closer
	once   sync.Once
}

// newGroup starts a group that, on ending, also deletes the given directories.
func newGroup(dirs ...string) (*group, error) {
	// A group with a stopped member is sent SIGHUP when its parent dies.
	const script = `trap '' HUP; read -r _; [ $# = 0 ] || rm -rf --one-file-system -- "$@"; kill -KILL 0`
	leader := exec.Command("sh", append([]string{"-c", script, "lab-group"}, dirs...)...)
	leader.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := leader.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := leader.Start(); err != nil {
		return nil, err
	}
	return &group{leader: leader, pipe: pipe}, nil
}

// add makes cmd join the group when it starts.
func (g *group) add(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	cmd.SysProcAttr.Pgid = g.leader.Process.Pid
}

// end kills every member. The group's id cannot be another's: its leader is not yet reaped.
func (g *group) end() {
	g.once.Do(func() {
		_ = syscall.Kill(-g.leader.Process.Pid, syscall.SIGKILL)
		_ = g.leader.Wait()
		_ = g.pipe.Close()
	})
}

// Process is a background program. Its children end with it, unless they have
// left its process group.
type Process struct {
	name  string
	cmd   *exec.Cmd
	group *group
	log   *logFile
	done  chan struct{}
	err   error // set before done is closed
}

// Start runs cmd in the background until it exits or the lab ends, with its
// output in a log file of the given name.
func (l *Lab) Start(name string, cmd *exec.Cmd) *Process {
	l.t.Helper()
	p, err := l.start(name, cmd)
	l.must("start "+name, err)
	return p
}

func (l *Lab) start(name string, cmd *exec.Cmd) (*Process, error) {
	log := &logFile{path: filepath.Join(l.logs, l.unique(name)+".log")}
	out, err := os.Create(log.path)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	if cmd.Stdout == nil {
		cmd.Stdout = out
	}
	if cmd.Stderr == nil {
		cmd.Stderr = out
	}
	// A child that holds a pipe open must not hold up Wait.
	cmd.WaitDelay = time.Second
	g, err := newGroup()
	if err != nil {
		return nil, err
	}
	g.add(cmd)
	if err := cmd.Start(); err != nil {
		g.end()
		return nil, err
	}
	p := &Process{name: name, cmd: cmd, group: g, log: log, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		g.end()
		close(p.done)
	}()
	l.onClose(p.Kill)
	return p, nil
}

// Signal sends a signal to the program alone.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Kill ends the program and its children at once, and waits for the program.
func (p *Process) Kill() {
	p.group.end()
	_ = p.cmd.Process.Kill() // in case it has left the group
	<-p.done
}

// Stop sends SIGTERM and returns as Wait does, killing a program that outlasts timeout.
func (p *Process) Stop(timeout time.Duration) error {
	defer p.Kill()
	_ = p.Signal(syscall.SIGTERM) // fails only if it has ended, which Wait reports
	return p.Wait(timeout)
}

// Wait returns nil if the program exits with status 0 within timeout.
func (p *Process) Wait(timeout time.Duration) error {
	select {
	case <-p.done:
		if p.err != nil {
			return p.ended()
		}
		return nil
	case <-time.After(timeout):
		return fmt.Errorf("%s is still running after %v", p.name, timeout)
	}
}

// Running reports whether the program has yet to exit.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Log returns what the program has printed so far.
func (p *Process) Log() string { return p.log.text(0) }

// WaitLog waits until the program's output matches a regular expression, and
// returns the match and its groups. It fails at once if the program exits.
func (p *Process) WaitLog(pattern string, timeout time.Duration) ([]string, error) {
	return p.log.wait(0, pattern, timeout, p.ended)
}

// ended describes the program's end, or returns nil while it runs.
func (p *Process) ended() error {
	if p.Running() {
		return nil
	}
	if p.err == nil {
		return fmt.Errorf("%s has exited%s", p.name, p.log.tail())
	}
	return fmt.Errorf("%s: %w%s", p.name, p.err, p.log.tail())
}

// lookPath also looks in the sbin directories, which sudo's PATH may lack.
func lookPath(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err == nil || strings.Contains(name, "/") {
		return path, err
	}
	for _, dir := range []string{"/usr/sbin/", "/sbin/"} {
		if path, err := exec.LookPath(dir + name); err == nil {
			return path, nil
		}
	}
	return "", err
}

// output runs cmd and returns its trimmed standard output; an error includes its standard error.
func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	return strings.TrimSpace(stdout.String()), withStderr(err, &stderr)
}

func withStderr(err error, stderr *bytes.Buffer) error {
	if text := strings.TrimSpace(stderr.String()); err != nil && text != "" {
		return fmt.Errorf("%w: %s", err, text)
	}
	return err
}

// runTool runs a program that works on files, outside any namespace.
func runTool(name string, args ...string) (string, error) {
	out, err := output(exec.Command(name, args...))
	if err != nil {
		return out, fmt.Errorf("%s %s: %w", name, strings.Join(args, " "), err)
	}
	return out, nil
}
