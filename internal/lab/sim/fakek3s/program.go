package fakek3s

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

const binaryFormat = "k3s version %s (fake)\n"

// Binary is the content of a k3s of that version. No other file runs.
func Binary(version string) []byte { return fmt.Appendf(nil, binaryFormat, version) }

func versionOf(path string) (version string, _ error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	if _, err := fmt.Sscanf(string(text), binaryFormat, &version); err != nil {
		return "", fmt.Errorf("fork/exec %s: exec format error", path)
	}
	return version, nil
}

// Exec runs the k3s at path, with --version or with server --cluster-reset.
func (m *Machine) Exec(ctx context.Context, path string, args ...string) ([]byte, error) {
	version, err := versionOf(path)
	switch {
	case err != nil:
		return nil, err
	case slices.Equal(args, []string{"--version"}):
		return Binary(version), nil
	case len(args) < 2 || args[0] != "server" || !slices.Contains(args, "--cluster-reset"):
		return nil, fmt.Errorf("the fake has no `k3s %s`", strings.Join(args, " "))
	}
	var snapshot string
	for _, arg := range args {
		if file, ok := strings.CutPrefix(arg, "--cluster-reset-restore-path="); ok {
			snapshot = file
		}
	}
	p := m.newProcess(ctx, true)
	defer p.cancel()
	defer m.World.lock()()
	return nil, inOrder(p.pause(5*time.Second), p.readConfig, p.readPasswords, p.step("reset"),
		func() error { return p.reset(snapshot) })
}

// reset makes this machine the one member of a new etcd, which has a snapshot or else what its own has.
func (p *process) reset(snapshot string) error {
	switch {
	case p.running() != nil:
		return errors.New("listen tcp :6443: bind: address already in use")
	case p.url != "":
		return errors.New("cannot perform cluster-reset while server URL is set")
	case p.key("token") == "" && !exists(p.data(tokenFile)):
		return errors.New(tokenFile + " does not exist, please pass --token to complete the restoration")
	case exists(p.data(resetFlag)):
		return errors.New("cluster-reset was successfully performed, please remove the cluster-reset flag")
	}
	from := p.World.imageIn(p.path(snapshot))
	if m, err := p.ownMember(); err == nil && snapshot == "" {
		from = &image{cluster: m.cluster}
	}
	switch {
	case from == nil:
		return errors.New("there is neither a snapshot nor an etcd to reset")
	case from.content().password != p.password:
		return errOtherToken
	case exists(p.data(etcdDir)):
		if err := p.setEtcdAside(); err != nil {
			return err
		}
	}
	name, err := p.memberName()
	if err != nil {
		return err
	}
	p.cluster = p.newCluster(from.content().clone(), from.cluster)
	return errors.Join(p.becomeMember(p.cluster.addMember(p.address, false), name), p.write(p.data(resetFlag), "\n"))
}
