//go:build linux

package system

import (
	"context"
	"errors"
	"slices"
	"strings"
)

// setTimeServers has the system's daemon read the servers that the plan has given it.
func (s *Setup) setTimeServers(ctx context.Context) error {
	want := s.own.Host.NTP
	if !slices.Equal(want, s.ledger.NTP) {
		// A pattern passes over the one that is masked or absent.
		if _, err := s.run(ctx, "systemctl", "try-restart", "systemd-timesyncd.*", "chrony.*"); err != nil {
			return err
		}
		s.ledger.NTP = want
		if err := s.save(); err != nil {
			return err
		}
	}
	if len(want) > 0 && !s.runs(ctx, "systemd-timesyncd.service") && !s.runs(ctx, "chrony.service") {
		return errors.New("neither systemd-timesyncd nor chrony runs; add one to packages and host.units")
	}
	return s.setConnmanClock(ctx)
}

func (s *Setup) runs(ctx context.Context, unit string) bool {
	state, err := s.host.Services.State(ctx, unit)
	return err == nil && !state.Stopped()
}

// setConnmanClock keeps connman from setting the clock too, by the servers that DHCP names.
func (s *Setup) setConnmanClock(ctx context.Context) error {
	set := func(mode string) error {
		_, err := s.run(ctx, "busctl", "call", "net.connman", "/", "net.connman.Clock", "SetProperty", "sv",
			"TimeUpdates", "s", mode)
		return err
	}
	manual := strings.Contains(s.host.Read("/var/lib/connman/settings"), "TimeUpdates=manual")
	switch ours := len(s.own.Host.NTP) > 0; {
	case ours && !manual && s.runs(ctx, "connman.service"):
		s.ledger.ConnmanClock = true
		if err := s.save(); err != nil {
			return err
		}
		return set("manual")
	case !ours && s.ledger.ConnmanClock:
		if err := set("auto"); err != nil {
			return err
		}
		s.ledger.ConnmanClock = false
		return s.save()
	}
	return nil
}
