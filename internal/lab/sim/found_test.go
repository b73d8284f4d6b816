//go:build linux

package sim

import (
	"net/netip"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// These are cases that the seeded histories have come upon.

// sealed begins `token rotate`, and returns once the first server has sealed the datastore with the new token.
func sealed(w *World, first *Machine) {
	w.Go(w.Owner.RotateToken)
	for count(w, first, "seals the datastore") == 0 {
		w.Sleep(500 * time.Millisecond)
	}
}

func TestNoBackupHasATokenThatCannotOpenIt(t *testing.T) {
	joined(t, 3, 0, func(w *World, all []*Machine) {
		sealed(w, all[0])
		all[0].PowerCut() // so that it tells no other
		_, err := w.Second.Backup()
		refused(w, err, "the server token is being changed")
	})
}

func TestAPowerCutOfAllServersDuringARotationLosesNoCluster(t *testing.T) {
	// The first server has not yet, and has, recorded that the new token is the one.
	for _, after := range []time.Duration{0, 5 * time.Second} {
		t.Run(after.String(), func(t *testing.T) {
			joined(t, 3, 0, func(w *World, all []*Machine) {
				sealed(w, all[0])
				w.Sleep(after)
				each(all, (*Machine).PowerCut)
				each(all, (*Machine).PowerOn)
				w.AwaitJoined(all...)
			})
		})
	}
}

func TestARemovedServerGetsNoNewTokenDuringAnOutage(t *testing.T) {
	joined(t, 5, 0, func(w *World, all []*Machine) {
		gone, left := all[4], all[:4]
		removed := gone.get().listener.Credential()
		gone.PowerCut()
		w.Must(w.Owner.Remove(gone))
		w.Must(w.Owner.RotateToken())
		each(left[1:], (*Machine).PowerCut)
		w.AwaitBlocked(left[0], reason.NoQuorum)
		at := netip.AddrPortFrom(left[0].Addr, protocol.Port)
		server, err := protocol.Greet(w.ctx, port{w: w}, removed, at)
		w.Must(err)
		_, err = protocol.GetToken.Call(w.ctx, removed, server, protocol.None{})
		refused(w, err, "not one of its servers")
	})
}

func TestNoCommandGoesToAServerThatARestoreHasReplaced(t *testing.T) {
	t.Parallel()
	Run(t, Setup{Config: Config{Servers: 1}}, func(w *World) {
		all := w.Start(auto, auto)
		w.AwaitJoined(all...)
		saved, err := w.Owner.Backup()
		w.Must(err)
		w.Must(w.Owner.Restore(saved, all[1]))
		expect(w, all[0].Joined() == nil, "the former server has not yet heard of it")
		refused(w, w.Owner.Remove(all[1]), "last server")
		w.Settle()
	})
}
