package k3s

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

func TestSetAsideClusterLosesNothingWhereverItIsCut(t *testing.T) {
	t.Cleanup(func() { atomicfile.Interrupt = nil })
	moved := map[string]string{
		serverDir + "/db/etcd/member/wal/0": "server/db/etcd/member/wal/0",
		serverDir + "/tls/server-ca.key":    "server/tls/server-ca.key",
		serverDir + "/token":                "server/token",
		agentDir + "/client-kubelet.crt":    "client-kubelet.crt",
		tokenFile:                           "prole-token",
	}
	kept := []string{
		serverDir + "/db/snapshots/last", serverDir + "/manifests/mine.yaml",
		agentDir + "/images/pause.tar", "/var/lib/rancher/k3s/storage/volume",
	}
	kept = append(kept, serverDir+"/psa.yaml", serverDir+"/static/charts/mine.tgz")
	for cut, finished := 1, false; !finished; cut++ {
		i, at := Install{Root: t.TempDir()}, time.Now()
		where := map[string]string{}
		for from, to := range moved {
			where[from] = filepath.Join(i.Aside(at).Dir(), to)
		}
		for _, name := range kept {
			where[name] = i.path(name)
		}
		for name := range where {
			err := os.MkdirAll(filepath.Dir(i.path(name)), 0o700)
			if err := errors.Join(err, os.WriteFile(i.path(name), []byte(name), 0o600)); err != nil {
				t.Fatal(err)
			}
		}
		left := cut
		atomicfile.Interrupt = func(string) error {
			if left--; left == 0 {
				return errors.New("cut")
			}
			return nil
		}
		finished = i.Aside(at).Cluster() == nil
		if err := i.Aside(at).Cluster(); err != nil || i.HasDatastore() || i.Tokens().Read().Token != "" {
			t.Fatalf("cut %d: k3s still has its cluster (%v)", cut, err)
		}
		for name, path := range where {
			if data, err := os.ReadFile(path); string(data) != name {
				t.Errorf("cut %d: %s is not at %s: %v", cut, name, path, err)
			}
		}
	}
}
