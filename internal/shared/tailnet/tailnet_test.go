package tailnet

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
)

func TestOnlyPossibleNodesAreCandidates(t *testing.T) {
	s, err := ReadStatus(strings.NewReader(`{"BackendState": "Running", "Self": null, "Peer": {
		"node":    {"OS": "linux", "Online": true, "TailscaleIPs": ["fd7a:115c:a1e0::1", "100.64.0.1"]},
		"unknown": {"Online": true, "TailscaleIPs": ["100.64.0.2"]},
		"off":     {"OS": "linux", "TailscaleIPs": ["100.64.0.3"]},
		"phone":   {"OS": "iOS", "Online": true, "TailscaleIPs": ["100.64.0.4"]},
		"expired": {"OS": "linux", "Online": true, "Expired": true, "TailscaleIPs": ["100.64.0.5"]},
		"local":   {"OS": "linux", "Online": true, "TailscaleIPs": ["127.0.0.1"]},
		"bare":    {"OS": "linux", "Online": true, "TailscaleIPs": null}}}`))
	if got := fmt.Sprint(s.Candidates()); err != nil || got != "[100.64.0.1 100.64.0.2]" {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestALargeTailnetDoesNotHideOurNodes(t *testing.T) {
	ours := Machine{
		Online: true, Tags: []string{"tag:k3s"}, TailscaleIPs: []netip.Addr{netip.MustParseAddr("100.100.0.1")},
	}
	s := Status{Self: Machine{Tags: ours.Tags}, Peer: map[string]Machine{"ours": ours}}
	addr := netip.MustParseAddr("100.64.0.0")
	for i := range 4 * MaxCandidates {
		addr = addr.Next()
		s.Peer[addr.String()] = Machine{Online: true, Created: time.Unix(int64(i), 0), TailscaleIPs: []netip.Addr{addr}}
	}
	if got := s.Candidates(); len(got) != MaxCandidates || got[0] != ours.Address() || got[1] != addr {
		t.Errorf("got %d, beginning with %v; want ours and then the newest", len(got), got[:2])
	}
}
