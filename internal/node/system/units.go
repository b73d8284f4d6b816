//go:build linux

package system

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/provision/record"
)

// unitSettles is how long a unit must last. systemd counts most as started once their program runs.
const unitSettles = 10 * time.Second

// unitBefore says what a unit keeps when the config drops it.
type unitBefore struct {
	Enabled bool `json:"enabled,omitempty"`
	Active  bool `json:"active,omitempty"`
}

// unit has systemd's properties of those names.
type unit struct {
	LoadState, UnitFileState, FragmentPath, Type, Result, NRestarts, InactiveExitTimestampMonotonic string
	ActiveState                                                                                     host.UnitState
}

func (s *Setup) show(ctx context.Context, name string) (u unit, _ error) {
	properties := map[string]*string{
		"LoadState": &u.LoadState, "UnitFileState": &u.UnitFileState, "FragmentPath": &u.FragmentPath,
		"Type": &u.Type, "Result": &u.Result, "NRestarts": &u.NRestarts, "ActiveState": (*string)(&u.ActiveState),
		"InactiveExitTimestampMonotonic": &u.InactiveExitTimestampMonotonic,
	}
	names := strings.Join(slices.Sorted(maps.Keys(properties)), ",")
	out, err := s.run(ctx, "systemctl", "show", "--property="+names, name)
	for line := range strings.Lines(out) {
		if key, value, _ := strings.Cut(strings.TrimSpace(line), "="); properties[key] != nil {
			*properties[key] = value
		}
	}
	return u, err
}

// listUnits brings the ledger's units to those of the config.
func (s *Setup) listUnits(ctx context.Context, failed failures) {
	listed := slices.Sorted(maps.Keys(s.ledger.Units))
	for _, name := range without(listed, s.own.Host.Units) {
		failed.note("dropped unit "+name, s.dropUnit(ctx, name))
	}
	for _, name := range without(s.own.Host.Units, listed) {
		failed.note("unit "+name, s.noteUnit(ctx, name))
	}
}

func (s *Setup) noteUnit(ctx context.Context, name string) error {
	u, err := s.show(ctx, name)
	if err != nil {
		return err
	}
	planned, err := record.Read(livefs.Tree(s.host.Root))
	if err != nil {
		return err
	}
	var before unitBefore
	// A first boot enables every unit that it finds, those of the config's files too.
	if _, ours := planned.Files[u.FragmentPath]; !ours {
		before = unitBefore{Enabled: u.UnitFileState == "enabled", Active: !u.ActiveState.Stopped()}
	}
	if s.ledger.Units == nil {
		s.ledger.Units = map[string]unitBefore{}
	}
	s.ledger.Units[name] = before
	return s.save()
}

func (s *Setup) dropUnit(ctx context.Context, name string) error {
	before := s.ledger.Units[name]
	u, err := s.show(ctx, name)
	if err == nil && !before.Enabled && !before.Active && !u.ActiveState.Stopped() {
		_, err = s.run(ctx, "systemctl", "stop", name)
	}
	if err == nil && !before.Enabled {
		err = s.disable(ctx, name, u)
	}
	if err != nil {
		return err
	}
	_, _ = s.run(ctx, "systemctl", "reset-failed", name) // systemd may have forgotten the unit
	delete(s.ledger.Units, name)
	return s.save()
}

func (s *Setup) disable(ctx context.Context, name string, u unit) (err error) {
	if u.LoadState != "not-found" {
		_, err = s.run(ctx, "systemctl", "disable", name)
		return err
	}
	// Its file is gone, and systemctl would refuse.
	dirs, _ := filepath.Glob(s.host.Path("/etc/systemd/system/*.*s")) // .wants, .requires and .upholds
	for _, dir := range dirs {
		if _, notLink := os.Readlink(filepath.Join(dir, name)); notLink == nil {
			err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
		}
	}
	return err
}

// startUnits enables and starts the config's, and sees that they last.
func (s *Setup) startUnits(ctx context.Context, failed failures) {
	started := map[string]unit{}
	for _, name := range s.own.Host.Units {
		if u, err := s.startUnit(ctx, name); err != nil {
			failed.note("unit "+name, err)
		} else {
			started[name] = u
		}
	}
	if len(started) > 0 {
		sleep(ctx, unitSettles)
	}
	for _, name := range slices.Sorted(maps.Keys(started)) {
		u, err := s.show(ctx, name)
		if err == nil && u.Result != "success" && u.Result != "" {
			err = fmt.Errorf("it has failed with %s", u.Result)
		} else if err == nil && u.NRestarts != started[name].NRestarts {
			err = errors.New("it keeps ending, and being started again")
		}
		failed.note("unit "+name, err)
	}
}

func (s *Setup) startUnit(ctx context.Context, name string) (unit, error) {
	u, err := s.show(ctx, name)
	switch {
	case err != nil:
		return u, err
	case u.LoadState == "not-found":
		return u, errors.New("there is none of that name, from the base, packages or files")
	case u.LoadState != "loaded":
		return u, fmt.Errorf("systemd has it as %s", u.LoadState)
	}
	var verbs []string
	if slices.Contains([]string{"disabled", "indirect", "linked", "enabled-runtime"}, u.UnitFileState) {
		verbs = append(verbs, "enable")
	}
	hasRun := u.Type == "oneshot" && u.ActiveState == host.Inactive && u.InactiveExitTimestampMonotonic != "0"
	if u.ActiveState == host.Failed {
		verbs = append(verbs, "reset-failed")
	}
	if u.ActiveState != host.Active && !hasRun {
		verbs = append(verbs, "start")
	}
	for _, verb := range verbs {
		if _, err := s.run(ctx, "systemctl", verb, name); err != nil {
			return u, err
		}
	}
	return s.show(ctx, name)
}
