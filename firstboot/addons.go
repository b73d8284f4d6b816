//go:build linux

package firstboot

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// The pause between looks at the add-ons.
const (
	pauseAddonsBusy = 2 * time.Second
	pauseAddonsIdle = 30 * time.Second
)

// addonsView is the add-ons as this server last saw them. It is never changed once published.
type addonsView struct {
	addons.Report
	// warning is a fault that no add-on's state tells of.
	warning error
}

// installAddons runs beside the steps, for as long as this is a server whose API answers.
func (n *node) installAddons(ctx context.Context) {
	var (
		installer *addons.Installer
		cluster   string
	)
	for pause := time.Duration(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		pause = pauseAddonsBusy
		v := n.view.Load()
		if v.desk == nil {
			n.addons.Store(nil)
			continue
		}
		if id := v.desk.Identity.ID(); id != cluster {
			cluster, installer = id, &addons.Installer{Bundle: n.path(addonfile.Path), Log: n.Log, Now: n.Now}
		}
		report, err := installer.Advance(ctx, addons.Server{Client: v.desk.Client, Name: v.cred.Name, Address: v.desk.Address})
		seen := addonsView{Report: report}
		switch {
		case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
			continue // another server has got on
		case err != nil:
			seen = addonsView{n.viewAddons().Report, reason.AddonsUnreadable.Errorf("%.300v", err)}
		case report.Differs:
			seen.warning = &reason.Blocked{Code: reason.AddonsDiffer}
		}
		n.addons.Store(&seen)
		if seen.VIP.IsValid() {
			_, _ = atomicfile.Write(n.path(vipFile), []byte(seen.VIP.String()), 0o644) // the next look tries again
		}
		if err == nil && !report.Busy {
			pause = pauseAddonsIdle
		}
	}
}

func (n *node) viewAddons() addonsView {
	if v := n.addons.Load(); v != nil {
		return *v
	}
	return addonsView{}
}
