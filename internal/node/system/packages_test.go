//go:build linux

package system

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
)

func TestPackagesWaitForTheNetworkAndAreInstalledOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, names, commands := nodetest.New(t), []string{"open-iscsi", "nfs-common"}, make(chan string, 100)
		addressAt, mirrorAt := time.Now().Add(time.Hour+time.Second), time.Now().Add(2*time.Hour)
		online := func() bool { return time.Now().After(addressAt) }
		m.Run = func(_ context.Context, name string, args ...string) ([]byte, error) {
			commands <- strings.Join(args, " ")
			if name == "apt-get" && time.Now().Before(mirrorAt) {
				return nil, errors.New("no route")
			}
			return nil, nil
		}
		var p Packages
		go p.Install(t.Context(), m.Host, names, online)
		time.Sleep(time.Hour)
		if len(commands) > 0 {
			t.Errorf("without an address it ran %s", <-commands)
		}
		time.Sleep(time.Minute)
		if p.Warning() == nil {
			t.Error("the failure does not show")
		}
		time.Sleep(2 * time.Hour)
		var last string
		for len(commands) > 0 {
			last = <-commands
		}
		if !strings.HasSuffix(last, "-- open-iscsi nfs-common") || p.Warning() != nil {
			t.Errorf("the last command was %q", last)
		}
		for _, next := range [][]string{names, nil} {
			p.Install(t.Context(), m.Host, next, online)
			if len(commands) > 0 {
				t.Errorf("the next boot, with %q, ran %s", next, <-commands)
			}
		}
	})
}
