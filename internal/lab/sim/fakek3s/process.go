package fakek3s

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// The paths are k3s's, and spelled again here so that a wrong one in the node is noticed.
const (
	configFile       = "/etc/rancher/k3s/config.yaml"
	adminKubeconfig  = "/etc/rancher/k3s/k3s.yaml"
	nodePasswordFile = "/etc/rancher/node/password"
	defaultDataDir   = "/var/lib/rancher/k3s"
)

const (
	unpackTime = 2 * time.Second
	retryEvery = 2 * time.Second
)

// A process is one run of k3s. Its goroutine holds the world's mutex, except in sleep and step.
type process struct {
	*Machine
	ctx    context.Context
	cancel context.CancelFunc
	// fatal is why it has ended by itself.
	fatal error
	hung  Part
	ready bool

	server                    bool
	keys                      config.K3sKeys
	node, version, token, url string
	address                   netip.Addr
	ca                        *authority
	cluster                   *Cluster

	// These are a server's. Its supervisor listens before etcd has a quorum, and etcd serves clients only after.
	password, agentPassword  string
	member                   *member
	listening, etcdUp, apiUp bool

	// servers is an agent's load balancer.
	servers []netip.Addr
	// certifiedUntil is zero until the kubelet has its certificate.
	certifiedUntil time.Time
	registered     bool
	bootID         string
}

func (m *Machine) newProcess(ctx context.Context, server bool) *process {
	p := &process{Machine: m, server: server}
	p.ctx, p.cancel = context.WithCancel(ctx)
	return p
}

// Run is the k3s process. It returns nil when ctx ends, from which instant it does nothing more,
// or the error with which k3s exits by itself.
func (m *Machine) Run(ctx context.Context, role config.Role) error {
	w, p := m.World, m.newProcess(ctx, role == config.RoleServer)
	defer p.cancel()
	defer w.lock()()
	if m.running() != nil {
		return errors.New("listen tcp 127.0.0.1:6444: bind: address already in use")
	}
	m.process, w.processes = p, append(w.processes, p)

	start := p.startAgent
	if p.server {
		start = p.startServer
	}
	if err := inOrder(p.pause(unpackTime), p.readConfig, start); err != nil {
		p.exit(err)
	}
	w.mu.Unlock()
	<-p.ctx.Done()
	w.mu.Lock()
	w.processes = slices.DeleteFunc(w.processes, func(other *process) bool { return other == p })
	w.changed()
	w.advance()
	return p.fatal
}

// JournalLine is what k3s logs when it exits with err.
func JournalLine(err error) string {
	return fmt.Sprintf("time=%q level=fatal msg=%q", time.Now().UTC().Format(time.RFC3339), err)
}

func inOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (p *process) alive() bool { return p != nil && p.ctx.Err() == nil }

func (p *process) exit(err error) {
	if p.alive() {
		p.logf("exits: %v", err)
		p.fatal = err
		p.cancel()
	}
}

func (p *process) logf(format string, args ...any) {
	if p.World.Log != nil {
		p.World.Log(p.Machine, fmt.Sprintf(format, args...))
	}
}

// sleep fails if the process has ended meanwhile. One that hangs sleeps on.
func (p *process) sleep(d time.Duration) error {
	for {
		p.World.mu.Unlock()
		select {
		case <-p.ctx.Done():
		case <-time.After(d):
		}
		p.World.mu.Lock()
		p.World.advance()
		if p.hung != All || !p.alive() {
			return p.ctx.Err()
		}
		d = retryEvery
	}
}

func (p *process) pause(d time.Duration) func() error { return func() error { return p.sleep(d) } }

// step is a point between two writes, at which the power may go.
func (p *process) step(name string) func() error {
	return func() error {
		if p.Before != nil {
			p.World.mu.Unlock()
			p.Before(name)
			p.World.mu.Lock()
		}
		if err := p.sleep(200 * time.Millisecond); err != nil {
			return err
		}
		return p.diskErr()
	}
}

// A fatalError ends retry.
type fatalError struct{ error }

// retry is for the faults that k3s waits out, however long they last.
func (p *process) retry(try func() error) error {
	for last := ""; ; {
		err := try()
		if _, fatal := errors.AsType[fatalError](err); fatal || err == nil {
			return err
		}
		if err.Error() != last {
			last = err.Error()
			p.logf("waits: %s", last)
		}
		if err := p.sleep(retryEvery); err != nil {
			return err
		}
	}
}

func (p *process) diskErr() error {
	if p.DiskErr == nil {
		return nil
	}
	return p.DiskErr()
}

// checkDisk ends a server whose datastore cannot be written.
func (p *process) checkDisk() {
	if err := p.diskErr(); err != nil {
		p.exit(fmt.Errorf("failed to commit to the datastore: %w", err))
	}
}

func (p *process) key(name string) string { return strings.Join(p.keys[name].Items, ",") }

func (p *process) readConfig() (err error) {
	if p.version, err = versionOf(p.path(paths.K3sBinary)); err != nil {
		return err
	}
	dropIns, _ := filepath.Glob(p.path(configFile) + ".d/*.yaml") // the pattern is valid
	p.keys = config.K3sKeys{}
	for _, file := range append([]string{p.path(configFile)}, dropIns...) {
		var layer config.K3sKeys
		if err := yaml.Unmarshal([]byte(read(file)), &layer); err != nil {
			return fmt.Errorf("%s: %w", filepath.Base(file), err)
		}
		for key, value := range layer {
			if plain, ok := strings.CutSuffix(key, "+"); ok {
				key, value = plain, config.List(slices.Concat(p.keys[plain].Items, value.Items)...)
			}
			p.keys[key] = value
		}
	}
	p.node, p.url = cmp.Or(p.key("node-name"), p.Name), p.key("server")
	first, _, _ := strings.Cut(p.key("node-ip"), ",")
	if p.address, err = netip.ParseAddr(first); err != nil {
		return fmt.Errorf("invalid node-ip: %w", err)
	}
	if p.token, err = p.secret("token"); err != nil || p.Check == nil {
		return err
	}
	return p.Check(p.keys)
}

// secret reads a key that a file can take the place of.
func (p *process) secret(key string) (string, error) {
	file := p.key(key + "-file")
	if file == "" {
		return p.key(key), nil
	}
	for began := time.Now(); !exists(p.path(file)); {
		if time.Since(began) > 4*time.Minute {
			return "", errors.New("timeout while trying to read the file " + file)
		}
		if err := p.sleep(retryEvery); err != nil {
			return "", err
		}
	}
	return strings.TrimSpace(read(p.path(file))), nil
}

// serverAddress is the address in the key `server`.
func (p *process) serverAddress() netip.Addr {
	at, _ := netip.ParseAddrPort(strings.TrimPrefix(p.url, "https://")) // nobody answers at the zero address
	return at.Addr()
}

// supervisorAt returns the server that answers this machine at an address, or nil.
func (p *process) supervisorAt(at netip.Addr) *process {
	if !at.IsValid() {
		return nil
	}
	if s := p.reach(at).running(); s != nil && s.listening && s.hung&API == 0 {
		return s
	}
	return nil
}

func (p *process) path(name string) string { return filepath.Join(p.Root, name) }

func (p *process) data(name string) string {
	return filepath.Join(p.Root, cmp.Or(p.key("data-dir"), defaultDataDir), name)
}

// read is empty for a file that cannot be read.
func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// writeSynced is how etcd and SQLite write.
func (p *process) writeSynced(path, content string) error {
	if err := cmp.Or(p.diskErr(), os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o600)
}

// write is how k3s does.
func (p *process) write(path, content string) error {
	if read(path) == content {
		return nil
	}
	if p.written == nil {
		p.written = map[string]time.Time{}
	}
	p.written[path] = time.Now()
	return p.writeSynced(path, content)
}

// readOrCreate trusts any file that exists, as k3s does.
func (p *process) readOrCreate(path, content string) (string, error) {
	if exists(path) {
		return strings.TrimSpace(read(path)), nil
	}
	return content, p.write(path, content+"\n")
}
