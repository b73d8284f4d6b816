//go:build linux

package firstboot

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// wiredPatience is how long after the start a cable may take to get its
	// lease, before Wi-Fi that was merely quicker is used.
	wiredPatience = 20 * time.Second
	// dhcpPatience is how long the node waits for a proper IPv4 address before
	// it shows itself at an IPv6 or a link-local one.
	dhcpPatience = 3 * time.Minute
)

func (n *node) online() bool { return n.link.Addr.IsValid() }

// checkAddress refuses an address that will do for reporting, but not for k3s. A kubelet
// rejects a link-local one, and k3s takes the whole cluster's IP family from the node's.
func (n *node) checkAddress() error {
	addr := n.link.Addr.Addr()
	pods, _, _ := strings.Cut(strings.Join(n.manifest.K3s.Server["cluster-cidr"].Items, ","), ",")
	switch {
	case !addr.IsValid():
		return &reason.Blocked{Code: reason.NoNetwork}
	case n.usesTailnet() && !n.tailnet.addr.IsValid():
		return &reason.Blocked{Code: reason.TailscaleStarting}
	case addr.IsLinkLocalUnicast(), addr.Is6() && !n.link.Static && !strings.Contains(pods, ":"):
		return reason.AddressUnfit.Errorf("It has only %s.", addr)
	}
	return nil
}

func (n *node) networkConfig() config.Network {
	if n.own.Network != nil {
		return *n.own.Network
	}
	return n.manifest.Network
}

// connect chooses the link that carries the cluster, and keeps the routes in line with it.
func (n *node) connect(ctx context.Context) error {
	previous := n.lan
	link, err := n.chooseLink(ctx)
	n.lan = link
	if n.carry(); err != nil || link.Index != previous.Index {
		n.election.Deaf()
	}
	if err != nil {
		return err
	}
	if link.Addr != previous.Addr || link.Name != previous.Name {
		n.Log.Info("using "+link.Name, "address", link.Addr.Addr())
	}
	if n.manifest.InPlace != nil {
		return nil // its routes are its owner's
	}
	changed, err := n.Network.Settle(link, n.networkConfig().Ignore)
	if changed {
		n.Log.Info("settled the routes on " + link.Name)
	}
	return err
}

func (n *node) chooseLink(ctx context.Context) (network.Link, error) {
	hardware, err := network.HardwareLinks(n.Root)
	if err != nil {
		return network.Link{}, err
	}
	var wired, radio bool
	for _, link := range hardware {
		wired, radio = wired || !link.Wireless, radio || link.Wireless
	}
	if radio && n.manifest.InPlace == nil {
		n.wakeRadio()
	}
	if err := n.once("address "+n.own.Address, func() error { return n.applyStatic(ctx, hardware) }); err != nil {
		return network.Link{}, err
	}

	static, _ := netip.ParsePrefix(n.own.Address) // checked at build time; zero if there is none
	want := static.Addr()
	if n.manifest.InPlace != nil {
		want = n.ownersAddress()
	}
	if n.usesEtcd() && !n.usesTailnet() {
		want = n.member.Address
	}
	cfg, up := n.networkConfig(), n.Now().Sub(n.started)
	// A node that once had a lease waits for the next, so that k3s is not moved to a makeshift address.
	link, err := n.Network.Choose(cfg, want, up > dhcpPatience && !n.done[choreLease])
	switch addr := link.Addr.Addr(); {
	case err != nil:
		return network.Link{}, err
	case static.IsValid() && addr != static.Addr():
		return network.Link{}, reason.InterfaceMissing.Errorf("No interface holds %s yet.", static.Addr())
	case link.Wireless && wired && cfg.Interface == "" && addr != want && up < wiredPatience:
		return network.Link{}, reason.NoNetwork.Errorf("Wi-Fi is up, and the node is giving the cable a moment.")
	case addr.Is4() && !addr.IsLinkLocalUnicast():
		n.done[choreLease] = true
	}
	link.Static = static.IsValid()
	return link, nil
}

// ownersAddress is the one that k3s would take by itself on this machine.
func (n *node) ownersAddress() netip.Addr {
	if adopted := n.manifest.Adopted(); adopted != nil {
		first, _, _ := strings.Cut(strings.Join(adopted.Keys["node-ip"].Items, ","), ",")
		if addr, err := netip.ParseAddr(first); err == nil {
			return addr
		}
		if iface := adopted.Keys["flannel-iface"].Items; len(iface) > 0 {
			link, _ := n.Network.Choose(config.Network{Interface: iface[0]}, netip.Addr{}, false) // zero while it is down
			return link.Addr.Addr()
		}
	}
	return network.DefaultSource()
}

const choreLease = "get an IPv4 address"

// wakeRadio runs at every pass, since a driver or a manager may put the radio back to sleep.
func (n *node) wakeRadio() {
	if wifi := n.manifest.WiFi; wifi != nil {
		n.try("unblock Wi-Fi", func() error { return network.UnblockWiFi(n.Root) })
		n.try("set the Wi-Fi country", func() error { return network.SetCountry(wifi.Country) })
	}
	if err := network.PowerSaveOff(); err != nil {
		n.try("turn off Wi-Fi power saving", func() error { return err })
	}
}

func (n *node) applyStatic(ctx context.Context, hardware []network.Link) error {
	link, err := n.staticLink(hardware)
	if err != nil || n.manifest.InPlace != nil {
		return err
	}
	return network.ApplyStatic(ctx, n.Root, n.Run, netconf.Manager(n.manifest.NetworkManager), link, n.own, n.manifest.WiFi)
}

func (n *node) staticLink(hardware []network.Link) (network.Link, error) {
	if n.own.Address == "" {
		return network.Link{}, nil
	}
	return network.StaticLink(hardware, n.networkConfig(), n.own)
}

// interfaces are those on which the node speaks mDNS.
func (n *node) interfaces() []net.Interface { return n.Network.Interfaces(n.networkConfig().Ignore) }

// announce makes the machine known, blocked or not. A failure costs only its
// visibility, which peers can make up for.
func (n *node) announce(context.Context) error {
	ad := discovery.Advert{Name: n.name, KeyFingerprint: n.image.FirstKey(), Server: n.isServer(), Port: protocol.Port}
	if err := n.Network.Announce(ad, n.interfaces()); err != nil {
		n.try("answer mDNS", func() error { return err })
	}
	return nil
}
