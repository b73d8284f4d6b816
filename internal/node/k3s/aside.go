package k3s

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// Aside is the directory for what is moved out of k3s's way at one time. Nothing in it is ever deleted.
func (i Install) Aside(at time.Time) string {
	// A rename cannot cross a bind mount, so both ends are spelled by way of the same one.
	return i.path(filepath.Dir(agentDir), "prole-set-aside", at.UTC().Format("20060102T150405Z"))
}

// SetAsideAgent makes k3s fetch new certificates and a new list of servers.
// Images, containers and the node password stay where they are.
func (i Install) SetAsideAgent(at time.Time) error {
	return i.setAside(at, agentDir, "", []string{"*.crt", "*.key", "*.kubeconfig", "etc/k3s-agent*-load-balancer.json"})
}

// SetAsideEtcd makes a server that etcd has removed join as a new member.
func (i Install) SetAsideEtcd(at time.Time) error {
	return i.setAside(at, serverDir, "server", []string{"db/etcd"})
}

// SetAsideSnapshots saves an earlier cluster's snapshots from a new server's k3s, which would prune them as its own.
func (i Install) SetAsideSnapshots(at time.Time) error {
	return i.setAside(at, serverDir, "server", []string{"db/snapshots"})
}

// SetAsideCluster moves away all that ties k3s to its cluster. Volumes, snapshots and the user's files, such as
// manifests or an audit policy, stay. After an interruption it is called again with the same time.
func (i Install) SetAsideCluster(at time.Time) error {
	state := []string{"db/*", "tls", "tls-[0-9]*", "cred", "etc", "*-token", "token"}
	if err := i.setAside(at, serverDir, "server", state, "db/snapshots"); err != nil {
		return err
	}
	if err := i.SetAsideAgent(at); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(i.Aside(at), 0o700); err != nil {
		return err
	}
	for _, file := range []string{configFile, adminConfig, tokenFile, agentTokenFile, rotationFile} {
		if err := atomicfile.Move(i.path(file), filepath.Join(i.Aside(at), filepath.Base(file))); err != nil {
			return err
		}
	}
	return nil
}

func (i Install) setAside(at time.Time, from, to string, patterns []string, except ...string) error {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(i.path(from)), pattern) // the patterns are valid
		for _, name := range matches {
			if slices.Contains(except, name) {
				continue
			}
			target := filepath.Join(i.Aside(at), to, name)
			if err := errors.Join(atomicfile.MkdirAll(i.Aside(at), 0o700), atomicfile.MkdirAll(filepath.Dir(target), 0o700)); err != nil {
				return err
			}
			if err := atomicfile.Rename(i.path(from, name), target); err != nil {
				return err
			}
		}
	}
	return nil
}
