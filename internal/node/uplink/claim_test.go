//go:build linux

package uplink

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type neighbours struct {
	host.Network
	free bool
	err  error
}

func (n neighbours) Free(context.Context, network.Link, netip.Addr, time.Duration) (bool, error) {
	return n.free, n.err
}

func TestOnlyANewMachineGivesUpTheAddressOfItsName(t *testing.T) {
	const mac = "00:00:5e:00:53:01"
	for _, c := range []struct {
		match               string
		member, free, takes bool
	}{{}, {free: true, takes: true}, {member: true, takes: true}, {match: mac, takes: true}} {
		m := nodetest.New(t)
		m.Network = neighbours{free: c.free}
		m.Put(paths.Name, "a")
		for file, text := range map[string]string{"address": mac, "type": "1", "device": ""} {
			m.Put("/sys/class/net/eth0/"+file, text)
		}
		if c.member {
			m.Enrol(config.RoleAgent, state.Member{})
		}
		u := newUplink(m, false)
		u.state.Manifest.Nodes = []config.Node{{Match: c.match, Name: "a", Address: "192.0.2.3/24"}}
		if err := u.machine.Identify(t.Context()); err != nil {
			t.Fatal(err)
		}
		// Then the network manager restarts, and takes the link down.
		for _, when := range []string{"at first", "without a link"} {
			entry := u.claimAddress(t.Context())
			err := u.CheckAddress(t.Context())
			if (entry.Address != "") != c.takes || reason.Is(err, reason.AddressTaken) == c.takes {
				t.Errorf("%+v, %s: it takes %q, and says %v", c, when, entry.Address, err)
			}
			u.host.Network, u.claim.again = neighbours{err: &reason.Blocked{Code: reason.NoNetwork}}, time.Time{}
		}
	}
}
