package k3s

import (
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/atomicfile"
)

// SetAsideAgent moves an agent's certificates and saved server list out of
// k3s's way, so that it fetches new ones. Images, containers and the node
// password stay where they are, and nothing is deleted.
func (i Install) SetAsideAgent(now time.Time) error {
	// A rename cannot cross a bind mount, so both ends are spelled by way of the same one.
	aside := i.path(filepath.Dir(agentDir), "prole-set-aside", now.UTC().Format("20060102T150405Z"))
	for _, pattern := range []string{"*.crt", "*.key", "*.kubeconfig", "etc/k3s-agent-load-balancer.json"} {
		matches, _ := filepath.Glob(i.path(agentDir, pattern)) // the patterns are valid
		for _, path := range matches {
			if err := atomicfile.MkdirAll(aside, 0o700); err != nil {
				return err
			}
			if err := atomicfile.Rename(path, filepath.Join(aside, filepath.Base(path))); err != nil {
				return err
			}
		}
	}
	return nil
}
