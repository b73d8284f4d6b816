//go:build linux

package uplink

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func newUplink(m *nodetest.Machine, onTailnet bool) *Uplink {
	s := m.State()
	if onTailnet {
		s.Manifest.Tailscale = &manifest.Tailscale{}
	}
	return New(m.Host, loop.New(m.Host), s, system.NewMachine(m.Host, s))
}

func TestAddressesThatK3sCannotUse(t *testing.T) {
	for _, tc := range []struct {
		addr, pods  string
		static, fit bool
	}{
		{"192.0.2.7/24", "", false, true},
		{"169.254.1.1/16", "", false, false},
		{"2001:db8::7/64", "", false, false},
		{"2001:db8::7/64", "10.42.0.0/16,fd00::/56", false, false},
		{"2001:db8::7/64", "fd00::/56", false, true},
		{"2001:db8::7/64", "", true, true},
	} {
		u := newUplink(nodetest.New(t), false)
		u.link.Addr, u.link.Static = netip.MustParsePrefix(tc.addr), tc.static
		u.state.Manifest.K3s.Server = config.K3sKeys{"cluster-cidr": config.Scalar(tc.pods)}
		if err := u.CheckAddress(t.Context()); (err == nil) != tc.fit {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}

func TestAFailedDownloadIsTriedFromTheNextServer(t *testing.T) {
	m := nodetest.New(t)
	m.Enrol(config.RoleAgent, state.Member{})
	serve := func(name string, failure error) string {
		return m.Server(name, func(s *protocol.Server) {
			protocol.FetchFile.Handle(s, func(_ context.Context, _ trust.Holder, _ protocol.File, w io.Writer) error {
				if failure == nil {
					_, _ = io.WriteString(w, "good")
				}
				return failure
			})
		})
	}
	u, got := newUplink(m, false), &bytes.Buffer{}
	fetch := func(peers ...string) error {
		u.state.Manifest.Peers = peers
		return Fetch(t.Context(), u.Peers(), protocol.FetchFile, protocol.File{}, func(r io.Reader) error {
			_, err := got.ReadFrom(r)
			return err
		})
	}
	bad := serve("b", errors.New("input/output error"))
	if err := fetch(bad); err == nil || !strings.Contains(err.Error(), "from b: input/output error") {
		t.Errorf("from a failing server: %v", err)
	}
	if err := fetch(bad, serve("c", nil)); err != nil || got.String() != "good" {
		t.Errorf("with a second server: %q, %v", got, err)
	}
}
