//go:build linux

package update

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/node/apply"
	"github.com/prole-image/prole-image/internal/node/apt"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

const (
	// relaunchAfter is far longer than a unit takes to start, since a second launch would restart it.
	relaunchAfter = 30 * time.Second
	// retryAfter is the pause after a failure that may pass.
	retryAfter = 15 * time.Minute
	// calmAfter is for the request to reboot after an install, and for any harm of that to show.
	calmAfter = time.Minute
)

// Updates starts the unit, and knows what it has done.
type Updates struct {
	*service.K3s
	Window    *Window
	revisions *apply.Revisions
	pending   pending

	asked request
	last  record
	// launched is when the unit was last started, and installed when an install was last seen under way.
	launched, installed time.Time
}

// New reads nothing yet.
func New(k *service.K3s, revisions *apply.Revisions) *Updates {
	u := &Updates{K3s: k, revisions: revisions}
	u.Window = &Window{Updates: u}
	return u
}

func (u *Updates) apt() apt.System { return system.Apt(u.Host, u.State.Manifest.Packages) }

// busy is true while the unit has work, whether or not it runs.
func (u *Updates) busy() bool {
	return u.asked.ID != "" && u.asked.ID != u.last.ID || u.last.Installing && !u.last.Done
}

func (u *Updates) installing() bool { return u.busy() && (u.asked.Install || u.last.Installing) }

// Watch keeps the unit running while it has work, as it has after a power cut inside dpkg.
// It comes early in a pass, since the node may not get far until that work is done.
func (u *Updates) Watch(ctx context.Context) error {
	u.asked, u.last = read(u.Host)
	if u.installing() {
		u.installed = u.Host.Monotonic()
	}
	var err error
	switch {
	case u.busy() && u.Host.Due(u.launched, relaunchAfter):
		err = u.launch(ctx)
	// An install that was cut short, and could not be taken up again, as with the boot partition missing.
	case u.last.Installing && u.Host.Due(u.launched, retryAfter):
		err = u.begin(ctx, request{Update: newUpdate(true)})
	case !u.busy():
		u.pending.look(ctx, u)
	}
	if err != nil {
		u.Host.Log.Warn("cannot go on with the update", "error", err)
	}
	return nil
}

func (u *Updates) launch(ctx context.Context) error {
	u.launched = u.Host.Monotonic()
	unit, err := u.Host.Services.State(ctx, units.Update)
	if err != nil || !unit.Stopped() {
		return err
	}
	return u.Host.Services.Launch(ctx, units.Update)
}

func (u *Updates) begin(ctx context.Context, r request) error {
	if err := write(u.Host, r, requestFile); err != nil {
		return err
	}
	if err := u.launch(ctx); err != nil {
		return errors.Join(err, write(u.Host, u.asked, requestFile))
	}
	u.asked = r
	return nil
}

// Ask is protocol.UpdateOS.
func (u *Updates) Ask(ctx context.Context, update protocol.Update, operator string,
) (none protocol.UpdateResult, _ error) {
	u.asked, u.last = read(u.Host)
	switch {
	case update.ID == "":
		return none, errors.New("the update has no ID")
	case u.last.ID == update.ID && u.last.Done:
		result := u.last.UpdateResult
		if u.last.Install && u.last.Boot != u.Host.BootID() {
			result.Reboot = u.apt().WhyReboot(nil)
		}
		return result, nil
	case u.busy():
		return none, nil
	case update.Install && u.revisions.OnTrial():
		return none, apply.ErrOnTrial
	}
	u.Host.Log.Info("an operator asks for updates", "operator", operator, "install", update.Install)
	if err := u.begin(ctx, request{Update: update}); err != nil {
		return none, fmt.Errorf("%w; `prole-image apply` gives a node the units of this release", err)
	}
	return none, nil
}

// After holds a step back during an install, and for a moment after it. The lock on stops is kept meanwhile,
// since a package may restart what k3s depends on.
func (u *Updates) After(step loop.Func) loop.Func {
	return func(ctx context.Context) error {
		if u.installing() || !u.Host.Due(u.installed, calmAfter) {
			u.Lock.Keep()
			return nil
		}
		return step(ctx)
	}
}

// CheckIdle fails while dpkg changes the system's files.
func (u *Updates) CheckIdle(context.Context) error {
	if u.installing() {
		return errors.New("the node is installing updates; try again when that has ended")
	}
	return nil
}

// NotDuring refuses a request that changes or copies the system's files while dpkg does.
func (u *Updates) NotDuring(f loop.Func) loop.Func {
	return func(ctx context.Context) error {
		if err := u.CheckIdle(ctx); err != nil {
			return err
		}
		return f(ctx)
	}
}
