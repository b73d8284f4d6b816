//go:build linux

package system

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/apt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	installedPackages = paths.BootDiskDir + "/packages"
	aptTimeout        = 3 * time.Hour
)

// Packages installs those of the config, beside the steps: the join does not need the
// internet, and a mount that needs one of them waits for it by itself.
type Packages struct{ failure atomic.Pointer[error] }

func (p *Packages) Warning() error { return *cmp.Or(p.failure.Load(), new(error)) }

// Install tries until it has succeeded, or ctx ends.
func (p *Packages) Install(ctx context.Context, h host.Host, names []string, online func() bool) {
	want := strings.Join(names, " ")
	for pause := 5 * time.Second; want != "" && h.Read(installedPackages) != want; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		if !online() {
			continue
		}
		err := aptInstall(ctx, h, names)
		if err == nil {
			err = h.Write(installedPackages, []byte(want+"\n"), 0o644)
		}
		if err == nil {
			h.Log.Info("installed", "packages", want)
			p.failure.Store(nil)
			return
		}
		h.Log.Warn("cannot install packages", "error", err)
		p.failure.Store(new(reason.PackagesFailed.Errorf("%.300v", err)))
		pause = min(2*pause, 10*time.Minute)
	}
}

func aptInstall(ctx context.Context, h host.Host, names []string) error {
	ctx, cancel := context.WithTimeout(ctx, aptTimeout)
	defer cancel()
	return apt.System{Host: h}.Install(ctx, names)
}

// Apt leaves those of the config's packages alone that have been installed at a stated version.
func Apt(h host.Host, names []string) apt.System {
	installed := strings.Fields(h.Read(installedPackages))
	return apt.System{Host: h, Pinned: slices.DeleteFunc(installed, func(name string) bool {
		return !strings.Contains(name, "=") || !slices.Contains(names, name)
	})}
}
