//go:build linux

package firstboot

import (
	"context"

	"github.com/prole-image/prole-image/internal/shared/reason"
)

// keepAddress takes back the address by which etcd knows this server, if a new
// lease has replaced it and no other machine has it.
func (n *node) keepAddress(ctx context.Context) error {
	old, leased := n.member.Address, n.link.Addr
	if !n.usesEtcd() || leased.Addr() == old {
		return nil
	}
	blocked := func(why string) error {
		return reason.AddressChanged.Errorf("It was %s, and is now %s. %s", old, leased.Addr(), why)
	}
	switch {
	case n.usesTailnet():
		return blocked("Its address comes from the tailnet, whose admin console may be able to give it the old one.")
	case n.manifest.InPlace != nil:
		return blocked("This machine's addresses are its owner's to set.")
	case n.link.Static:
		return blocked("The config gives it the new one.")
	case !old.Is4() || !leased.Contains(old):
		return blocked("The old one is not of this network.")
	}
	if free, err := n.Network.Free(ctx, n.link, old); err != nil {
		return err
	} else if !free {
		return blocked("Another machine has the old one.")
	}
	n.Log.Warn("holding the old address, which no other machine answers for", "address", old)
	if err := n.Network.Hold(n.link, old); err != nil {
		return err
	}
	return n.connect(ctx)
}
