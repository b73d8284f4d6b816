//go:build linux

package uplink

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// askBeforeTaking is short, since the question is asked again at each pass until the machine is a member.
	askBeforeTaking = 400 * time.Millisecond
	// askBeforeHolding is long, since a held address is kept.
	askBeforeHolding = 10 * time.Second
	// backOff bounds a random wait, so that two machines that have both let go do not both take the address again.
	backOff = time.Minute
)

// claim is a new machine's right to the address of its name.
type claim struct {
	// addr has been found free, and is zero otherwise.
	addr netip.Addr
	// refusal is why the machine does without it.
	refusal error
	again   time.Time
}

// claimAddress returns the entry, without its address while that may be another machine's. Two boot disks can have one
// name, and with it one entry. Should both take the address in the same moment, the one that is no member lets go.
func (u *Uplink) claimAddress(ctx context.Context) config.Node {
	entry := u.machine.Entry()
	static, _ := netip.ParsePrefix(entry.Address) // zero if there is none; the kernel does all this for IPv6
	link, err := u.StaticLink()                   // setUp reports a failure
	if err != nil || entry.Match != "" || !static.Addr().Is4() || !u.machine.IsNew() || u.loop.Joined() {
		u.claim = claim{}
		return entry
	}
	if now := u.host.Monotonic(); !now.Before(u.claim.again) {
		switch free, err := u.host.Network.Free(ctx, link, static.Addr(), askBeforeTaking); {
		case free:
			u.claim = claim{addr: static.Addr()}
		case err == nil:
			taken := reason.AddressTaken.Errorf("It is %s, of the entry %s.", static.Addr(), entry.Name)
			u.claim = claim{refusal: taken, again: now.Add(rand.N(backOff))}
		case u.claim.addr != static.Addr() && !reason.Is(u.claim.refusal, reason.AddressTaken):
			// An earlier answer stands, since the network manager takes the link down to change its address.
			u.claim = claim{refusal: err}
		}
	}
	if u.claim.refusal != nil {
		entry.Address, entry.Gateway, entry.DNS = "", "", nil
	}
	return entry
}
