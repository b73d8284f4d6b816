//go:build linux

package lab

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"
)

// DefaultUser is the account that Run logs in to. It needs SSHKey, and sudo without a password.
const DefaultUser = "admin"

const (
	runTimeout = 5 * time.Minute
	// sshTimeout allows for an emulated guest that is busy starting Kubernetes.
	sshTimeout = time.Minute
)

// SSHKey returns the public key that Run logs in with, as a line for prole.yaml's ssh-keys.
func (l *Lab) SSHKey() string {
	l.t.Helper()
	signer, err := sshSigner()
	l.must("load the SSH key", err)
	return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(signer.PublicKey()))) + " lab"
}

// SSHKeyFile returns the path of the private key, for `ssh -i`. The key is kept
// in the cache, so that one image serves many labs.
func SSHKeyFile() (string, error) {
	return cached("ssh-key", func(path string) error {
		_, key, err := ed25519.GenerateKey(nil)
		if err != nil {
			return err
		}
		block, err := ssh.MarshalPrivateKey(key, "lab")
		if err != nil {
			return err
		}
		return os.WriteFile(path, pem.EncodeToMemory(block), 0o600)
	})
}

func sshSigner() (ssh.Signer, error) {
	path, err := SSHKeyFile()
	if err != nil {
		return nil, err
	}
	key, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return ssh.ParsePrivateKey(key)
}

// Run runs a shell command in the guest as root, for at most five minutes, and
// returns its standard output, trimmed. An error includes its standard error,
// and wraps an *ssh.ExitError if the command itself failed.
func (vm *VM) Run(command string) (string, error) {
	return vm.runBounded(command, nil)
}

// Put writes a file in the guest, making its directory if need be.
func (vm *VM) Put(path string, data []byte, mode fs.FileMode) error {
	_, err := vm.runBounded(fmt.Sprintf("install -D -m %o /dev/stdin %s", mode.Perm(), shellQuote(path)),
		bytes.NewReader(data))
	return err
}

func (vm *VM) runBounded(command string, stdin io.Reader) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runTimeout)
	defer cancel()
	return vm.RunContext(ctx, command, stdin)
}

// RunContext is Run with the caller's own deadline, and standard input, which may be nil.
func (vm *VM) RunContext(ctx context.Context, command string, stdin io.Reader) (string, error) {
	out, err := vm.run(ctx, command, stdin)
	if err != nil {
		return out, fmt.Errorf("%s: %s: %w", vm.Name, command, err)
	}
	return out, nil
}

func (vm *VM) run(ctx context.Context, command string, stdin io.Reader) (string, error) {
	if err := vm.ended(); err != nil {
		return "", err
	}
	client, session, err := vm.openSession(ctx)
	if err != nil {
		return "", err
	}
	defer session.Close()
	// Closing only the session would need an answer from the guest.
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()

	if vm.cfg.User != "root" {
		command = "sudo -n sh -c " + shellQuote(command)
	}
	var stdout, stderr bytes.Buffer
	session.Stdin, session.Stdout, session.Stderr = stdin, &stdout, &stderr
	err = session.Run(command)
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return strings.TrimSpace(stdout.String()), withStderr(err, &stderr)
}

// WaitSSH waits until Run works. It fails at once if the machine is off.
func (vm *VM) WaitSSH(timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout+sshTimeout)
	defer cancel()
	return poll(timeout, func() (bool, error) {
		if err := vm.ended(); err != nil {
			return true, err
		}
		if _, err := vm.run(ctx, "true", nil); err != nil {
			return false, fmt.Errorf("no SSH to %s at %s: %w%s", vm.Name, vm.Addr, err, vm.console.tail())
		}
		return true, nil
	})
}

// Reboot asks the guest for an orderly reboot, and waits until its next boot has begun.
func (vm *VM) Reboot(timeout time.Duration) error {
	next := vm.Boots() + 1
	_, err := vm.Run("systemctl reboot")
	// The connection may go down before the command's status arrives.
	if _, lost := errors.AsType[*ssh.ExitMissingError](err); err != nil && !lost {
		return err
	}
	return vm.WaitBoot(next, timeout)
}

// shell keeps a VM's SSH connection, because a login costs an emulated guest seconds.
type shell struct {
	dialing sync.Mutex // so that concurrent commands share one connection
	client  atomic.Pointer[ssh.Client]
}

// hangUp closes the connection, which ends any command that runs on it.
func (s *shell) hangUp() {
	if client := s.client.Swap(nil); client != nil {
		_ = client.Close()
	}
}

// openSession uses the kept connection, or else a new one.
func (vm *VM) openSession(ctx context.Context) (*ssh.Client, *ssh.Session, error) {
	vm.shell.dialing.Lock()
	defer vm.shell.dialing.Unlock()
	if client := vm.shell.client.Load(); client != nil {
		session, err := newSession(ctx, client)
		// A guest that refuses one more session is still running the others.
		if _, refused := errors.AsType[*ssh.OpenChannelError](err); err == nil || refused {
			return client, session, err
		}
		vm.shell.hangUp()
	}
	client, err := vm.dialSSH(ctx)
	if err != nil {
		return nil, nil, err
	}
	vm.shell.client.Store(client)
	session, err := newSession(ctx, client)
	return client, session, err
}

// newSession closes a connection that does not answer.
func newSession(ctx context.Context, client *ssh.Client) (*ssh.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, sshTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()
	return client.NewSession()
}

func (vm *VM) dialSSH(ctx context.Context) (*ssh.Client, error) {
	signer, err := sshSigner()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, sshTimeout)
	defer cancel()
	address := netip.AddrPortFrom(vm.Addr, 22).String()
	// TCP's own retries grow too far apart to notice a guest coming up, or dying.
	dialCtx, cancelDial := context.WithTimeout(ctx, 5*time.Second)
	defer cancelDial()
	conn, err := vm.lan.DialContext(dialCtx, "tcp", address)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	secured, channels, requests, err := ssh.NewClientConn(conn, address, &ssh.ClientConfig{
		User: vm.cfg.User,
		Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)},
		// Every machine makes its own host key, and the lab owns the whole network.
		HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err != nil {
		return nil, err
	}
	return ssh.NewClient(secured, channels, requests), nil
}

func shellQuote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
