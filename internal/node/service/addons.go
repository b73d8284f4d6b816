//go:build linux

package service

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/addons"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	pauseAddonsBusy = 2 * time.Second
	pauseAddonsIdle = 30 * time.Second
)

// vipFile holds the cluster's virtual IP once this server has seen it, for when the API can no longer be asked.
const vipFile = paths.RunDir + "/vip"

// Addons installs the cluster's add-ons, beside the steps. Any goroutine may use it.
type Addons struct{ seen atomic.Pointer[AddonsSeen] }

type AddonsSeen struct {
	addons.Report
	// Warning is a fault that no add-on's state tells of.
	Warning error
}

// Seen is zero unless this is a server whose API answers.
func (a *Addons) Seen() AddonsSeen { return *cmp.Or(a.seen.Load(), &AddonsSeen{}) }

// Install runs until ctx ends. serving returns the server's name, and API.Admit as last published.
func (a *Addons) Install(ctx context.Context, h host.Host, serving func() (string, *admit.Server)) {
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
		name, server := serving()
		if server == nil {
			a.seen.Store(nil)
			continue
		}
		if id := server.Identity.ID(); id != cluster {
			cluster, installer = id, &addons.Installer{Bundle: h.Path(addonfile.Path), Log: h.Log, Now: h.Now}
		}
		report, err := installer.Advance(ctx, addons.Server{Client: server.Client, Name: name, Address: server.Address})
		seen := AddonsSeen{Report: report}
		switch {
		case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
			continue // another server has got on
		case err != nil:
			seen = AddonsSeen{a.Seen().Report, reason.AddonsUnreadable.Errorf("%.300v", err)}
		case report.Differs:
			seen.Warning = &reason.Blocked{Code: reason.AddonsDiffer}
		}
		a.seen.Store(&seen)
		if seen.VIP.IsValid() {
			_ = h.Write(vipFile, []byte(seen.VIP.String()), 0o644) // the next look tries again
		}
		if err == nil && !report.Busy {
			pause = pauseAddonsIdle
		}
	}
}
