//go:build linux

package apt

import (
	"context"
	"slices"
	"strings"
)

// Changes are the packages that a command adds to the system, and removes from it.
type Changes struct{ Added, Removed []string }

func (s System) simulate(ctx context.Context, args ...string) (c Changes, _ error) {
	out, err := s.get(ctx, slices.Concat([]string{"--simulate"}, noFiles, args)...)
	for line := range strings.Lines(string(out)) {
		switch words := strings.Fields(line); {
		case len(words) < 3:
		case words[0] == "Inst" && !strings.HasPrefix(words[2], "["): // an upgrade has the old version there
			c.Added = append(c.Added, words[1])
		case words[0] == "Remv":
			c.Removed = append(c.Removed, words[1])
		}
	}
	return c, err
}

// exclusively runs f under the lock, once dpkg has finished what it had begun, as far as it can.
func (s System) exclusively(ctx context.Context, f func() error) error {
	unlock, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	_ = s.Finish(ctx) // apt fails in turn, unless it removes the package that is at fault
	return f()
}

// Install adds packages, after telling before what that will change. It makes do with the sources that answer.
func (s System) Install(ctx context.Context, names []string, before func(Changes) error) error {
	args := append([]string{"install", "--no-install-recommends", "--allow-downgrades", "--"}, names...)
	return s.exclusively(ctx, func() error {
		if _, err := s.get(ctx, "update"); err != nil {
			return err
		}
		changes, err := s.simulate(ctx, args...)
		if err == nil {
			err = before(changes)
		}
		if err == nil {
			_, err = s.get(ctx, args...)
		}
		return err
	})
}

// Automatic lists the installed packages that nobody has asked for by name.
func (s System) Automatic(ctx context.Context) ([]string, error) {
	out, err := s.Run(ctx, "apt-mark", "showauto")
	return strings.Fields(string(out)), err
}

// Names reports whether list has a package, with or without an architecture. apt leaves out the system's own.
func Names(list []string, name string) bool {
	return slices.ContainsFunc(list, func(item string) bool {
		return item == name || strings.HasPrefix(item, name+":")
	})
}

// RemoveUnneeded removes those of ours that no other package depends on, now that nobody asks for dropped.
// It removes no other, and leaves their configuration and data.
func (s System) RemoveUnneeded(ctx context.Context, dropped, ours []string) (removed []string, _ error) {
	foreign := func(name string) bool { return !slices.Contains(ours, name) }
	err := s.exclusively(ctx, func() error {
		out, err := s.Run(ctx, "apt-mark", "showmanual")
		released := slices.DeleteFunc(strings.Fields(string(out)), func(name string) bool {
			return foreign(name) || !Names(dropped, name)
		})
		if err == nil && len(released) > 0 {
			_, err = s.Run(ctx, "apt-mark", append([]string{"auto"}, released...)...)
		}
		if err != nil {
			return err
		}
		// The system has done without ours, whatever its packages recommend.
		unneeded, err := s.simulate(ctx, "-o", "APT::AutoRemove::RecommendsImportant=false",
			"-o", "APT::AutoRemove::SuggestsImportant=false", "autoremove")
		names := slices.DeleteFunc(unneeded.Removed, foreign)
		if err != nil || len(names) == 0 {
			return err
		}
		// An unneeded package that is not ours may depend on one.
		args := append([]string{"-o", "APT::Get::AutomaticRemove=false", "remove", "--"}, names...)
		if all, err := s.simulate(ctx, args...); err != nil || slices.ContainsFunc(all.Removed, foreign) {
			return err
		}
		removed = names
		_, err = s.get(ctx, args...)
		return err
	})
	return removed, err
}

// Restore installs again each package that no other is in the way of, and returns the rest.
func (s System) Restore(ctx context.Context, names []string) (left []string, _ error) {
	for _, name := range names {
		if _, inTheWay := s.simulate(ctx, "install", "--no-install-recommends", "--no-remove", name); inTheWay != nil {
			left = append(left, name)
		} else if err := s.Install(ctx, []string{name}, func(Changes) error { return nil }); err != nil {
			return names, err
		}
	}
	return left, nil
}
