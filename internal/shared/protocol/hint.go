package protocol

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Hint is what a machine says over mDNS so that a crowd need not all greet each other: its kind, which is a hash of
// all that an election knows of it but its ID, and that ID. Within a kind, the IDs are in the election's order.
func Hint(m election.Machine, credential trust.Kind) string {
	kind := sha256.Sum256(fmt.Appendln(nil, credential, m.Role, m.MayInit, m.ClusterID, m.Ready, m.Settling, m.Wired,
		m.Static))
	return fmt.Sprintf("%.8x/%s", kind, m.ID)
}

// hinted is a lead with a Hint. It is wrong once its greeting has failed, or has shown another.
type hinted struct {
	discovery.Lead
	greeted, wrong bool
}

// morePerFailure keeps false answers that stall from holding up a true one for long.
const morePerFailure = 8

// consider takes a lead for the next pick, which waits for the other answers to the same question.
func (g *greeter) consider(l discovery.Lead) {
	g.mu.Lock()
	defer g.mu.Unlock()
	at, known := slices.BinarySearchFunc(g.hinted, l, func(h *hinted, l discovery.Lead) int {
		return cmp.Or(strings.Compare(h.Hint, l.Hint), h.Addr.Compare(l.Addr)) // IPv4 comes first
	})
	if known || l.Hint == g.Own || len(g.hinted) >= maxLeads || g.perAddr[l.Addr.Addr()] >= maxLeadsPerAddr {
		return
	}
	g.hinted = slices.Insert(g.hinted, at, &hinted{Lead: l})
	g.perAddr[l.Addr.Addr()]++
	// Each machine answers at two addresses.
	if kind, _, _ := strings.Cut(g.Own, "/"); g.Behind != nil && g.before(g.Own)-g.before(kind) >= 4*g.Few {
		g.Behind()
	}
	if g.due {
		return
	}
	g.due = true
	g.work.Go(func() {
		g.sleep(headStart)
		g.mu.Lock()
		defer g.mu.Unlock()
		g.due = false
		g.pick()
	})
}

// before counts the leads whose hints sort before this one.
func (g *greeter) before(hint string) int {
	return sort.Search(len(g.hinted), func(i int) bool { return g.hinted[i].Hint >= hint })
}

// pick greets the first Few of each kind, at one address each. It is called with the lock held.
func (g *greeter) pick() {
	if g.ctx.Err() != nil || g.Enough != nil && g.Enough() {
		return
	}
	taken, last := map[string]int{}, ""
	for _, h := range g.hinted {
		kind, _, _ := strings.Cut(h.Hint, "/")
		if h.wrong || h.Hint == last || taken[kind] >= g.Few+morePerFailure*g.failures[kind] {
			continue
		}
		taken[kind]++
		if last = h.Hint; h.greeted {
			continue
		}
		h.greeted = true
		g.work.Go(func() {
			p, err := g.prove(h.Addr, g.Silent)
			g.mu.Lock()
			defer g.mu.Unlock()
			if err != nil {
				g.failures[kind]++
			}
			if h.wrong = err != nil || Hint(p.Hello.Machine, p.Holder.Kind) != h.Hint; h.wrong {
				g.pick()
			}
		})
	}
}
