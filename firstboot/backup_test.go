//go:build linux

package firstboot

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/trust"
	"github.com/prole-image/prole-image/units"
)

// unitLog is a service manager that notes what it is asked.
type unitLog struct {
	host.Services
	calls *[]string
}

func (u unitLog) Stop(_ context.Context, unit string) error {
	*u.calls = append(*u.calls, "stop "+unit)
	return nil
}

func (u unitLog) Launch(_ context.Context, unit string) error {
	*u.calls = append(*u.calls, "start "+unit)
	return nil
}

// No pass runs here, as none reaches k3s on a node that is blocked at an earlier step.
func TestSQLiteBackupStartsK3sAgain(t *testing.T) {
	key, err := trust.NewClusterKey()
	if err != nil {
		t.Fatal(err)
	}
	cred, err := key.ImageCredential(config.RoleServer, 1)
	if err != nil {
		t.Fatal(err)
	}
	for _, readable := range []bool{true, false} {
		n, calls := testNode(t, new(time.Now())), new([]string)
		n.Services, n.image, n.cred, n.digest = unitLog{calls: calls}, cred, cred, "a config"
		if readable {
			if _, err := atomicfile.Write(n.path("/var/lib/rancher/k3s/server/db/state.db"), nil, 0o600); err != nil {
				t.Fatal(err)
			}
		}
		err := n.copySQLite(t.Context(), n.k3s.Scratch("backup"))
		if want := []string{"stop " + units.K3sServer, "start " + units.K3sServer}; (err == nil) != readable || !slices.Equal(*calls, want) {
			t.Errorf("with readable %t: %v, after %q", readable, err, *calls)
		}
	}
}
