//go:build linux

package firstboot

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestPackagesWaitForTheNetworkAndAreInstalledOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := testNode(t, new(time.Now()))
		n.manifest.Packages = []string{"open-iscsi", "nfs-common"}
		commands := make(chan string, 100)
		reachable := time.Now().Add(2 * time.Hour)
		n.Run = func(_ context.Context, name string, args ...string) ([]byte, error) {
			commands <- strings.Join(args, " ")
			if name == "apt-get" && time.Now().Before(reachable) {
				return nil, errors.New("no route")
			}
			return nil, nil
		}
		n.view.Store(&view{})
		go n.installPackages(t.Context())
		if time.Sleep(time.Hour); len(commands) > 0 {
			t.Errorf("without an address it ran %s", <-commands)
		}
		n.view.Store(&view{status: protocol.Status{Address: "192.0.2.7"}})
		if time.Sleep(time.Minute); n.packagesErr.Load() == nil {
			t.Error("the failure does not show")
		}
		time.Sleep(2 * time.Hour)
		var last string
		for len(commands) > 0 {
			last = <-commands
		}
		if !strings.HasSuffix(last, "-- open-iscsi nfs-common") || n.packagesErr.Load() != nil {
			t.Errorf("the last command was %q", last)
		}
		if n.installPackages(t.Context()); len(commands) > 0 {
			t.Errorf("the next boot ran %s", <-commands)
		}
		n.manifest.Packages = nil
		if n.installPackages(t.Context()); len(commands) > 0 {
			t.Errorf("an emptied list ran %s", <-commands)
		}
	})
}
