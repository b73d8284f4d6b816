//go:build linux

package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// namespace is an anonymous network namespace, alive while its file is open.
type namespace struct {
	lab  *Lab
	name string
	file *os.File
}

func (l *Lab) newNamespace(name string) (*namespace, error) {
	ns := &namespace{lab: l, name: name}
	err := visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		ns.file, err = os.Open(threadNamespace)
		if err != nil {
			return err
		}
		l.onClose(func() { _ = ns.file.Close() })
		for _, setting := range []string{
			"ipv4/ip_forward",
			// Link-local addresses are usable at once, and 200 hosts do not chatter.
			"ipv6/conf/default/accept_dad",
			"ipv6/conf/default/router_solicitations",
		} {
			if err := os.WriteFile("/proc/sys/net/"+setting, []byte("0"), 0); err != nil {
				return err
			}
		}
		return setLink("lo", true)
	})
	return ns, err
}

// visit runs f on this thread after enter has moved it to another namespace,
// and moves it back however f ends.
func visit(enter, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := enter(); err != nil {
		return fmt.Errorf("enter a network namespace: %w", err)
	}
	defer func() {
		if err := setns(home); err != nil {
			// Any goroutine could be the next to run on this thread.
			panic(fmt.Sprintf("lab: leave a network namespace: %v", err))
		}
	}()
	return f()
}

func setns(ns *os.File) error {
	raw, err := ns.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }); closed != nil {
		return closed
	}
	return err
}

// Do runs f inside the namespace, on the calling goroutine. Sockets that f opens
// stay inside for good. Goroutines that it starts are NOT inside: code that opens
// sockets on its own goroutines must be given DialContext, or be run by Start.
func (ns *namespace) Do(f func() error) error {
	return visit(func() error { return setns(ns.file) }, f)
}

// DialContext dials from inside the namespace. It takes IP addresses only, since
// Go would resolve a name outside.
func (ns *namespace) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("dial %s from %s: want an IP address and port: %w", address, ns.name, err)
	}
	err = ns.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Command returns a command that runs inside the namespace, sharing this
// machine's files. Once started, it ends with the lab at the latest.
func (ns *namespace) Command(name string, args ...string) *exec.Cmd {
	path, err := lookPath(name)
	// The descriptor's number may be in use again once the lab has ended.
	if _, closed := ns.file.Stat(); closed != nil {
		err = closed
	}
	enter := fmt.Sprintf("--net=/proc/%d/fd/%d", os.Getpid(), ns.file.Fd())
	cmd := exec.Command("nsenter", append([]string{enter, "--", path}, args...)...)
	if err != nil {
		cmd.Err = err
	}
	ns.lab.group.add(cmd)
	return cmd
}

// Output runs a program inside the namespace and returns its standard output,
// trimmed. An error includes its standard error.
func (ns *namespace) Output(name string, args ...string) (string, error) {
	out, err := output(ns.Command(name, args...))
	if err != nil {
		return out, fmt.Errorf("%s: %s %s: %w", ns.name, name, strings.Join(args, " "), err)
	}
	return out, nil
}

// Start runs a program in the background inside the namespace.
// To set its environment, use Lab.Start with Command.
func (ns *namespace) Start(name string, args ...string) *Process {
	ns.lab.t.Helper()
	return ns.lab.Start(ns.name+"-"+name[strings.LastIndex(name, "/")+1:], ns.Command(name, args...))
}

// Kubectl runs the real kubectl inside the namespace, as Output does.
func (ns *namespace) Kubectl(kubeconfig string, args ...string) (string, error) {
	kubectl, err := cachedTool("tools/bin/kubectl")
	if err != nil {
		return "", err
	}
	cmd := ns.Command(kubectl, append([]string{
		"--kubeconfig", kubeconfig, "--cache-dir", ns.lab.scratch + "/kubectl", "--request-timeout", "30s",
	}, args...)...)
	// No proxy that this machine uses can be reached from the lab.
	cmd.Env = append(os.Environ(), "NO_PROXY=*", "no_proxy=*")
	out, err := output(cmd)
	if err != nil {
		return out, fmt.Errorf("kubectl %s: %w", strings.Join(args, " "), err)
	}
	return out, nil
}

// setLink raises or lowers an interface of the calling thread's namespace.
func setLink(name string, up bool) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return fmt.Errorf("find %s: %w", name, err)
	}
	if up {
		return netlink.LinkSetUp(link)
	}
	return netlink.LinkSetDown(link)
}
