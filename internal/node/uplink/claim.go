//go:build linux

package uplink

import (
	"context"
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
)

// claimAddress returns the entry, without its address while that may be another machine's. Two boot disks can have one
// name, and with it one entry. Should both take the address in the same moment, the one that is no member lets go.
func (u *Uplink) claimAddress(ctx context.Context) config.Node {
	entry := u.machine.Entry()
	static, _ := netip.ParsePrefix(entry.Address) // zero if there is none; the kernel does all this for IPv6
	u.unclaimed = nil
	if entry.Match != "" || !static.Addr().Is4() || !u.machine.IsNew() || u.loop.Joined() {
		return entry
	}
	link, err := u.StaticLink()
	if err != nil {
		return entry // setUp reports it
	}
	free, err := u.host.Network.Free(ctx, link, static.Addr(), askBeforeTaking)
	if free {
		return entry
	}
	u.unclaimed = err
	if err == nil {
		u.unclaimed = reason.AddressTaken.Errorf("It is %s, of the entry %s.", static.Addr(), entry.Name)
	}
	entry.Address, entry.Gateway, entry.DNS = "", "", nil
	return entry
}
