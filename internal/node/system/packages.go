//go:build linux

package system

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/apt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

const (
	// installedPackages has the config's list as it last was installed.
	installedPackages = paths.BootDiskDir + "/packages"
	aptTimeout        = 3 * time.Hour
)

type packageLedger struct {
	// Asked are the names that apt has been asked to install.
	Asked []string `json:"asked,omitempty"`
	// Added are the packages that this has brought, and Displaced those of the system that had to go for them.
	Added     []string `json:"added,omitempty"`
	Displaced []string `json:"displaced,omitempty"`
}

func (s *Setup) lacksPackages() bool {
	return len(without(s.own.Packages, strings.Fields(s.host.Read(installedPackages)))) > 0
}

// setPackages removes only once all is installed, so that a list with a wrong name takes nothing away.
func (s *Setup) setPackages(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, aptTimeout)
	defer cancel()
	names, installed := packageNames(s.own.Packages), packageNames(strings.Fields(s.host.Read(installedPackages)))
	// One whose install has failed may be in the way of all others.
	if err := s.remove(ctx, without(s.ledger.Packages.Asked, slices.Concat(names, installed))); err != nil {
		return err
	}
	if s.lacksPackages() {
		// An address comes a little before the name servers and the time.
		err := s.install(ctx, names)
		if err != nil && sleep(ctx, 5*time.Second) {
			err = s.install(ctx, names)
		}
		if err != nil {
			return err
		}
		s.host.Log.Info("installed", "packages", names)
	}
	if list := strings.Join(s.own.Packages, " "); list != s.host.Read(installedPackages) {
		if err := s.host.Write(installedPackages, []byte(list+"\n"), 0o644); err != nil {
			return err
		}
	}
	return s.remove(ctx, without(s.ledger.Packages.Asked, names))
}

func packageNames(items []string) (names []string) {
	for _, item := range items {
		names = append(names, config.PackageName(item))
	}
	return names
}

func (s *Setup) install(ctx context.Context, names []string) error {
	l := &s.ledger.Packages
	return apt.System{Host: s.host}.Install(ctx, s.own.Packages, func(c apt.Changes) error {
		if err := s.forgetOthersPackages(ctx); err != nil {
			return err
		}
		l.Displaced = append(l.Displaced, without(c.Removed, slices.Concat(l.Added, l.Displaced))...)
		l.Added = append(l.Added, without(c.Added, slices.Concat(l.Added, l.Displaced))...)
		l.Asked = append(l.Asked, without(names, l.Asked)...)
		return s.save()
	})
}

// forgetOthersPackages takes out of Added what is gone, and what someone has since installed by its name.
func (s *Setup) forgetOthersPackages(ctx context.Context) error {
	l := &s.ledger.Packages
	auto, err := apt.System{Host: s.host}.Automatic(ctx)
	if err == nil {
		l.Added = slices.DeleteFunc(l.Added, func(name string) bool {
			return !slices.Contains(auto, name) && !apt.Names(l.Asked, name)
		})
	}
	return err
}

func (s *Setup) remove(ctx context.Context, dropped []string) error {
	if len(dropped) == 0 {
		return nil
	}
	l, system := &s.ledger.Packages, apt.System{Host: s.host}
	removed, err := system.RemoveUnneeded(ctx, dropped, l.Added)
	if err != nil {
		return err
	}
	s.host.Log.Info("the config has dropped packages", "dropped", dropped, "removed", removed)
	if l.Displaced, err = system.Restore(ctx, l.Displaced); err != nil {
		return err
	}
	l.Asked = without(l.Asked, dropped)
	if err := s.forgetOthersPackages(ctx); err != nil {
		return err
	}
	return s.save()
}

// Apt leaves those of the config's packages alone that have been installed at a stated version.
func Apt(h host.Host, names []string) apt.System {
	installed := strings.Fields(h.Read(installedPackages))
	return apt.System{Host: h, Pinned: slices.DeleteFunc(installed, func(name string) bool {
		return !strings.Contains(name, "=") || !slices.Contains(names, name)
	})}
}
