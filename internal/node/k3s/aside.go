package k3s

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

func (a Aside) Dir() string {
	// A rename cannot cross a bind mount, so both ends are spelled by way of the same one.
	return a.in.path(filepath.Dir(agentDir), "prole-set-aside", a.at.UTC().Format("20060102T150405Z"))
}

// Agent makes k3s fetch new certificates and a new list of servers.
// Images, containers and the node password stay where they are.
func (a Aside) Agent() error {
	return a.move(agentDir, "", []string{"*.crt", "*.key", "*.kubeconfig", "etc/k3s-agent*-load-balancer.json"})
}

// Etcd makes a server that etcd has removed join as a new member.
func (a Aside) Etcd() error {
	return a.move(serverDir, "server", []string{"db/etcd"})
}

// Snapshots saves an earlier cluster's snapshots from a new server's k3s, which would prune them as its own.
func (a Aside) Snapshots() error {
	return a.move(serverDir, "server", []string{"db/snapshots"})
}

// Cluster moves away all that ties k3s to its cluster. Volumes, snapshots and the user's files, such as
// manifests or an audit policy, stay. After an interruption it is called again with the same time.
func (a Aside) Cluster() error {
	state := []string{"db/*", "tls", "tls-[0-9]*", "cred", "etc", "*-token", "token"}
	if err := a.move(serverDir, "server", state, "db/snapshots"); err != nil {
		return err
	}
	if err := a.Agent(); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(a.Dir(), 0o700); err != nil {
		return err
	}
	for _, file := range []string{configFile, adminConfig, tokenFile, agentTokenFile, rotationFile} {
		if err := atomicfile.Move(a.in.path(file), filepath.Join(a.Dir(), filepath.Base(file))); err != nil {
			return err
		}
	}
	return nil
}

func (a Aside) move(from, to string, patterns []string, except ...string) error {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(a.in.path(from)), pattern) // the patterns are valid
		for _, name := range matches {
			if slices.Contains(except, name) {
				continue
			}
			target := filepath.Join(a.Dir(), to, name)
			err := errors.Join(atomicfile.MkdirAll(a.Dir(), 0o700), atomicfile.MkdirAll(filepath.Dir(target), 0o700))
			if err != nil {
				return err
			}
			if err := atomicfile.Rename(a.in.path(from, name), target); err != nil {
				return err
			}
		}
	}
	return nil
}
