//go:build linux

package update

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path"
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/drain"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// askEvery is the pause between two calls about the turn, and between two renewals of the lock.
const askEvery = 30 * time.Second

// Window does by itself what `prole-image update` does: a look, an install, and a reboot if
// that needs one. Each begins only inside the config's window, and the last two only in this node's turn.
type Window struct {
	*Updates
	// ended is true once the turn is known not to be left over from an earlier boot or process.
	ended bool
	// called is when a server was last asked, and healthy since when the node has been so with no install under way.
	called, healthy time.Time
	// unusable says why the window cannot be told, and refused why the node has not gone on in the last one.
	unusable, refused error
	isOpen            bool
}

func newUpdate(install bool) protocol.Update {
	return protocol.Update{ID: rand.Text(), Install: install}
}

// Follow is the last step of a pass, so the node has joined. own is from that pass. A failure is only a finding.
func (w *Window) Follow(ctx context.Context) error {
	if w.State.Manifest.Updates == nil {
		return nil
	}
	_, own := w.API.Own()
	healthy := !w.installing() && w.Loop.Settled() && own != nil && drain.Back(own, w.Host.BootID())
	if !healthy || w.healthy.IsZero() {
		w.healthy = w.Host.Monotonic()
	}
	var open string
	open, w.unusable = w.open()
	w.isOpen = open != ""
	last, due := w.last, w.Host.Due(w.called, askEvery)
	inThis := open != "" && last.Window == open
	switch {
	case w.installing() && (w.asked.Window != "" || last.Installing && last.Window != "") && due:
		w.called = w.Host.Monotonic()
		_ = w.Lock.Take(ctx, "an update") // dpkg cannot be stopped for a refusal
	case w.busy() || w.revisions.OnTrial() || w.Loop.Rebooting() || !due:
	case open != "" && !inThis,
		inThis && last.Failure != nil && last.Damage == nil && w.Host.Due(w.launched, retryAfter):
		w.ended = false // a restored backup may name this node
		w.called, w.refused = w.Host.Monotonic(), w.begin(ctx, request{newUpdate(false), open})
	case inThis && last.Failure == nil && !last.Install && last.Needed():
		w.inTurn(ctx, func() error { return w.begin(ctx, request{newUpdate(true), open}) })
	// After the reboot, the install is one of an earlier boot. So a kernel that does not get picked costs only one.
	case inThis && last.Failure == nil && last.Reboot != "" && last.Boot == w.Host.BootID():
		w.inTurn(ctx, func() error {
			w.Host.Log.Info("rebooting for an update", "as", last.Reboot)
			w.Loop.End()
			w.Loop.Reboot(ctx)
			return nil
		})
	default:
		w.endTurn(ctx)
	}
	return nil
}

// open returns the date of the window that is open now, or "".
func (w *Window) open() (string, error) {
	settings, zone := w.State.Manifest.Updates, time.UTC
	window, err := config.ParseWindow(settings.Window)
	if err != nil {
		return "", fmt.Errorf("the window %w", err)
	}
	if !w.Clock.Kept() {
		return "", errors.New("neither NTP nor an RTC keeps its clock, or that of a server")
	}
	if name := settings.Timezone; name != "" && name != "UTC" {
		data, err := os.ReadFile(w.Host.Path(path.Join("/usr/share/zoneinfo", name)))
		if err == nil {
			zone, err = time.LoadLocationFromTZData(name, data)
		}
		if err != nil {
			return "", fmt.Errorf("it does not know the time zone %s; add tzdata to packages", name)
		}
	}
	return window.Open(w.Host.Now().In(zone)), nil
}

// inTurn runs do if this node has the turn and, as a server, the lock on stops.
func (w *Window) inTurn(ctx context.Context, do func() error) {
	w.called, w.ended = w.Host.Monotonic(), false // an answer may be lost
	w.refused = w.call(ctx, protocol.TakeTurn, admit.TakeTurn)
	if w.refused == nil {
		w.refused = w.Lock.Take(ctx, "an update")
	}
	if w.refused == nil {
		w.refused = do()
	}
	// A server that etcd cannot do without is no reason for the agents to wait.
	if w.refused != nil {
		w.endTurn(ctx)
	}
}

// endTurn lets the next node go, once this one has been healthy for a while. A failed install holds them all up.
func (w *Window) endTurn(ctx context.Context) {
	if !w.ended && w.last.Damage == nil && !w.last.Installing && w.Host.Due(w.healthy, calmAfter) {
		w.called, w.ended = w.Host.Monotonic(), w.call(ctx, protocol.EndTurn, admit.EndTurn) == nil
	}
}

// call asks a server, which may be this one.
func (w *Window) call(ctx context.Context, call protocol.Endpoint[protocol.None, protocol.None],
	own func(context.Context, *admit.Server, trust.Holder) error,
) error {
	self := w.State.Credential()
	if server := w.API.Admit(); server != nil {
		return own(ctx, server, self.Holder)
	}
	server, err := w.Uplink.Peers().FindServer(ctx)
	if err == nil {
		_, err = call.Call(ctx, self, server, protocol.None{})
	}
	return err
}

// waiting says why the node has missed its window. While that is open, waiting for others is normal.
func (w *Window) waiting() error {
	if w.unusable != nil || w.isOpen || w.last.Window == "" {
		return w.unusable
	}
	return w.refused
}
