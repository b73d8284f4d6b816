package operator

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// addressHint is what an earlier search has seen at an address. It decides whom a search greets first and how long it
// waits. Nothing in it is believed, or shown.
type addressHint struct {
	Addr   netip.AddrPort `json:"address"`
	Name   string         `json:"name,omitempty"`
	Server bool           `json:"server,omitempty"`
	// Restored is the server's restore number.
	Restored int64 `json:"restored,omitempty"`
	// Slow is true for a machine on Wi-Fi, or far away.
	Slow bool `json:"slow,omitempty"`
	// Silent is when a whole wait for it was last in vain. It is zero if it has answered since.
	Silent time.Time `json:"silent,omitzero"`
}

func (h addressHint) silentWithin(d time.Duration) bool { return time.Since(h.Silent).Abs() < d }

// memory is what one search leaves to the next. Only the hints outlast the process.
type memory struct {
	hints   []addressHint
	rosters rosters
}

// hintFile is in the user's cache, and "" if there is none.
func hintFile(cred *trust.Credential) string {
	cache, err := download.OpenCache("")
	if err != nil {
		return ""
	}
	return filepath.Join(cache.Dir(), "addresses", fmt.Sprintf("%.16s.json", cred.FirstKey()))
}

func (o *Operator) recall() memory {
	if last := o.last.Load(); last != nil {
		return *last
	}
	text, _ := os.ReadFile(o.HintFile) // without hints a search only takes longer
	return memory{hints: parseHints(text)}
}

func parseHints(text []byte) (hints []addressHint) {
	if json.Unmarshal(text, &hints) != nil {
		return nil
	}
	return slices.DeleteFunc(hints, func(h addressHint) bool { return !isUnicast(h.Addr.Addr()) })
}

func isUnicast(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsUnspecified() && !addr.IsMulticast()
}

// remember neither syncs the file nor reports a failure, since a file that is lost or torn costs only time.
func (o *Operator) remember(m memory) {
	o.last.Store(&m)
	text, _ := json.Marshal(m.hints) // it has only plain types
	if old, _ := os.ReadFile(o.HintFile); o.HintFile != "" && len(m.hints) > 0 && !bytes.Equal(old, text) {
		_ = os.MkdirAll(filepath.Dir(o.HintFile), 0o755)
		_ = os.WriteFile(o.HintFile, text, 0o600)
	}
}

// hints is what the next search should know. Of the addresses that were tried in vain,
// it keeps those that will be tried again anyway.
func (s *searcher) hints() (hints []addressHint) {
	for _, l := range s.leads {
		h, waited := l.addressHint, time.Since(l.began)
		if l.state == failed {
			waited = l.took
		}
		// If nobody has answered, this computer may be on another network.
		tried := len(s.peers) > 0 && (l.state == failed || l.state == greeting && waited >= briefWait)
		if tried && waited >= round {
			h.Silent, h.Slow = time.Now().Truncate(time.Second), false
		}
		_, listed := s.memberAt(l)
		switch {
		case l.state == proved:
			if !slices.ContainsFunc(s.peers, l.leadsTo) {
				continue // the machine has a better address
			}
		case !tried:
			if !l.remembered {
				continue
			}
		case !listed && (!l.given || h.Silent.IsZero()):
			continue
		}
		hints = append(hints, h)
	}
	slices.SortFunc(hints, func(a, b addressHint) int { return a.Addr.Compare(b.Addr) })
	return hints
}
