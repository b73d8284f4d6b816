// Package tailnet reads what Tailscale knows of its tailnet. It only finds
// addresses: a machine there proves itself as one on the LAN does.
package tailnet

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"time"
)

// Interface is the name of the tunnel on Linux.
const Interface = "tailscale0"

// Ranges are where a tailnet's addresses come from.
var Ranges = []netip.Prefix{netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("fd7a:115c:a1e0::/48")}

type State string

// The states that need telling apart.
const (
	NoState          State = "NoState"
	NeedsLogin       State = "NeedsLogin"
	NeedsMachineAuth State = "NeedsMachineAuth"
	Stopped          State = "Stopped"
	Starting         State = "Starting"
	Running          State = "Running"
)

// Status is the part of `tailscale status --json` that we use.
type Status struct {
	BackendState State
	// HaveNodeKey says that the machine has been logged in.
	HaveNodeKey bool
	// AuthURL is set if the control server wants a person to log in.
	AuthURL string
	Health  []string
	Self    Machine
	Peer    map[string]Machine
}

type Machine struct {
	OS           string
	UserID       int64
	Tags         []string
	TailscaleIPs []netip.Addr
	// Online says that it is in touch with the control server.
	Online  bool
	Expired bool
	Created time.Time
	// KeyExpiry is zero for a key that never expires.
	KeyExpiry time.Time
}

const (
	maxStatus = 32 << 20
	// MaxCandidates bounds the connections that one search makes in a large tailnet.
	MaxCandidates = 256
)

func ReadStatus(r io.Reader) (s Status, err error) {
	if err := json.NewDecoder(io.LimitReader(r, maxStatus)).Decode(&s); err != nil {
		return Status{}, fmt.Errorf("read Tailscale's status: %w", err)
	}
	return s, nil
}

// Address returns the machine's IPv4 address, or the zero Addr.
func (m Machine) Address() netip.Addr {
	if i := slices.IndexFunc(m.TailscaleIPs, netip.Addr.Is4); i >= 0 && m.TailscaleIPs[i].IsGlobalUnicast() {
		return m.TailscaleIPs[i]
	}
	return netip.Addr{}
}

// Candidates returns the addresses of the peers that could be nodes. Where there are too
// many, it prefers those that could stem from this machine's auth key, and then the newest.
func (s Status) Candidates() []netip.Addr {
	peers := slices.DeleteFunc(slices.Collect(maps.Values(s.Peer)), func(m Machine) bool {
		// A control server need not pass on a peer's system.
		return !m.Online || m.Expired || m.OS != "linux" && m.OS != "" || !m.Address().IsValid()
	})
	stranger := func(m Machine) int {
		if m.UserID == s.Self.UserID && slices.Equal(m.Tags, s.Self.Tags) {
			return 0
		}
		return 1
	}
	slices.SortFunc(peers, func(a, b Machine) int {
		return cmp.Or(stranger(a)-stranger(b), b.Created.Compare(a.Created), a.Address().Compare(b.Address()))
	})
	var addrs []netip.Addr
	for _, m := range peers[:min(len(peers), MaxCandidates)] {
		addrs = append(addrs, m.Address())
	}
	return addrs
}
