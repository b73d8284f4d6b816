//go:build linux

// Package uplink is the link and the address that carry the cluster, the tailnet, and the search for other machines.
package uplink

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// wiredTimeout is how long after the start a cable may take to get its lease, before a quicker Wi-Fi is used.
	wiredTimeout = 20 * time.Second
	// dhcpTimeout is how long the node waits for a proper IPv4 address before it shows itself at any other.
	dhcpTimeout = 3 * time.Minute
)

// Uplink knows nothing until Connect or Observe.
type Uplink struct {
	Tailnet *Tailnet
	// Hint is for the answers to mDNS.
	Hint func() string

	host    host.Host
	loop    *loop.Loop
	state   *state.Node
	machine *system.Machine

	// link carries the cluster: it is lan, or the tailnet over it. Both are zero while there is no network.
	lan, link network.Link
	started   time.Time
	hadLease  bool
	outages   int
	// configured is what setUp has last given the network manager.
	configured string
	claim      claim
	// restores has the last that the node has heard of, by cluster.
	restores map[string]int64
}

// New starts the timeouts.
func New(h host.Host, l *loop.Loop, s *state.Node, m *system.Machine) *Uplink {
	u := &Uplink{host: h, loop: l, state: s, machine: m, started: h.Monotonic(), Hint: func() string { return "" }}
	u.Tailnet = &Tailnet{uplink: u, host: h, config: s.Manifest.Tailscale}
	return u
}

func (u *Uplink) Link() network.Link { return u.link }

// Address is zero while there is no network.
func (u *Uplink) Address() netip.Addr { return u.link.Addr.Addr() }

// Outages changes whenever the machine may have missed what others said. The kernel counts those that no pass has seen.
type Outages struct {
	seen           int
	carrierChanges string
}

func (u *Uplink) Outages() Outages {
	return Outages{u.outages, u.host.Read("/sys/class/net/" + u.lan.Name + "/carrier_changes")}
}

func (u *Uplink) Config() config.Network {
	return *cmp.Or(u.machine.Entry().Network, &u.state.Manifest.Network)
}

// CheckAddress refuses an address that will do for reporting, but not for k3s. A kubelet
// rejects a link-local one, and k3s takes the whole cluster's IP family from the node's.
func (u *Uplink) CheckAddress(context.Context) error {
	addr := u.Address()
	pods, _, _ := strings.Cut(strings.Join(u.state.Manifest.K3s.Server["cluster-cidr"].Items, ","), ",")
	switch {
	case u.claim.refusal != nil:
		return u.claim.refusal
	case !addr.IsValid():
		return &reason.Blocked{Code: reason.NoNetwork}
	case u.Tailnet.InUse() && !u.Tailnet.addr.IsValid():
		return &reason.Blocked{Code: reason.TailscaleStarting}
	case addr.IsLinkLocalUnicast(), addr.Is6() && !u.link.Static && !strings.Contains(pods, ":"):
		return reason.AddressUnfit.Errorf("It has only %s.", addr)
	}
	return nil
}

// Connect sets the network up, chooses the link, and keeps the routes in line with it.
func (u *Uplink) Connect(ctx context.Context) error {
	if slices.ContainsFunc(u.machine.Links(), func(l network.Link) bool { return l.Wireless }) {
		u.wakeRadio(u.state.Manifest.WiFi)
	}
	entry := u.claimAddress(ctx)
	if err := u.setUp(ctx, entry); err != nil {
		return u.use(network.Link{}, err)
	}
	static, _ := netip.ParsePrefix(entry.Address) // checked at build time; zero if there is none
	if err := u.use(u.choose(static.Addr(), static.IsValid())); err != nil {
		return cmp.Or(u.claim.refusal, err)
	}
	changed, err := u.host.Network.Settle(u.lan, u.Config().Ignore)
	if changed {
		u.host.Log.Info("settled the routes on " + u.lan.Name)
	}
	return err
}

// Observe is Connect where the network is its owner's. It takes the address that k3s would take by itself.
func (u *Uplink) Observe(context.Context) error {
	var keys config.K3sKeys
	if adopted := u.state.Manifest.Adopted(); adopted != nil {
		keys = adopted.Keys
	}
	first, _, _ := strings.Cut(strings.Join(keys["node-ip"].Items, ","), ",")
	want, err := netip.ParseAddr(first)
	switch iface := keys["flannel-iface"].Items; {
	case err == nil:
	case len(iface) > 0:
		link, _ := u.host.Network.Choose(config.Network{Interface: iface[0]}, netip.Addr{}, false) // zero while down
		want = link.Addr.Addr()
	default:
		want = network.DefaultSource()
	}
	return u.use(u.choose(want, false))
}

func (u *Uplink) choose(own netip.Addr, static bool) (network.Link, error) {
	want := own
	if u.state.UsesEtcd() && !u.Tailnet.InUse() {
		want = u.state.Member().Address
	}
	cfg, up := u.Config(), u.host.Since(u.started)
	wired := slices.ContainsFunc(u.machine.Links(), func(l network.Link) bool { return !l.Wireless })
	// A node that once had a lease waits for the next, so that k3s is not moved to a makeshift address.
	link, err := u.host.Network.Choose(cfg, want, up > dhcpTimeout && !u.hadLease)
	switch addr := link.Addr.Addr(); {
	case err != nil:
		return network.Link{}, err
	case static && addr != own:
		return network.Link{}, reason.InterfaceMissing.Errorf("No interface holds %s yet.", own)
	case link.Wireless && wired && cfg.Interface == "" && addr != want && up < wiredTimeout:
		return network.Link{}, reason.NoNetwork.Errorf("Wi-Fi is up, and the node is giving the cable a moment.")
	case addr.Is4() && !addr.IsLinkLocalUnicast():
		u.hadLease = true
	}
	link.Static = static
	return link, nil
}

// use takes the outcome of choose, and passes its error on.
func (u *Uplink) use(lan network.Link, err error) error {
	if err != nil || lan.Index != u.lan.Index {
		u.outages++
	}
	if err == nil && (lan.Addr != u.lan.Addr || lan.Name != u.lan.Name) {
		u.host.Log.Info("using "+lan.Name, "address", lan.Addr.Addr())
	}
	u.lan = lan
	u.link = u.Tailnet.over(lan)
	return err
}

// wakeRadio runs at every pass, since a driver or a manager may put the radio back to sleep.
func (u *Uplink) wakeRadio(wifi config.WiFiList) {
	if wifi != nil {
		u.loop.Try("unblock Wi-Fi", func() error { return network.UnblockWiFi(u.host.Root) })
		u.loop.Try("set the Wi-Fi country", func() error { return network.SetCountry(wifi[0].Country) })
	}
	if err := network.PowerSaveOff(); err != nil {
		u.loop.Try("turn off Wi-Fi power saving", func() error { return err })
	}
}

// StaticLink is the one that gets the entry's address or is the VLAN's, and zero if there is neither.
func (u *Uplink) StaticLink() (network.Link, error) {
	return network.StaticLink(u.machine.Links(), u.Config(), u.machine.Entry())
}

// setUp gives the network manager what only the machine itself can know, and keeps the link of a VLAN.
func (u *Uplink) setUp(ctx context.Context, entry config.Node) error {
	link, err := network.StaticLink(u.machine.Links(), u.Config(), entry)
	if err != nil {
		return err
	}
	manager := netconf.Manager(u.state.Manifest.NetworkManager)
	settings := strings.Join([]string{link.Name, link.Port, entry.Address}, " ")
	if settings != u.configured {
		err = network.ApplyStatic(ctx, u.host.Root, u.host.Run, manager, link, entry, u.state.Manifest.WiFi)
	}
	// This comes second, or the manager would make an earlier link again.
	if err == nil && (settings != u.configured || link.VLAN != 0) {
		err = network.KeepVLAN(u.host.Root, manager, link)
	}
	if err == nil {
		u.configured = settings
	}
	return err
}

// Announce makes the machine known, blocked or not. A failure costs only its visibility, which peers can make up for.
func (u *Uplink) Announce(context.Context) error {
	ad := discovery.Advert{
		Name: u.machine.Name(), KeyFingerprint: u.state.Image().FirstKey(), Server: u.state.IsServer(),
		Port: protocol.Port, Hint: u.Hint(),
	}
	if err := u.host.Network.Announce(ad, u.host.Network.Interfaces(u.Config().Ignore)); err != nil {
		u.loop.Try("answer mDNS", func() error { return err })
	}
	return nil
}

func (u *Uplink) Close() { _ = u.host.Network.Announce(discovery.Advert{}, nil) }

func (u *Uplink) Warnings() []error {
	if !u.link.Held {
		return u.Tailnet.warnings
	}
	held := reason.AddressHeld.Errorf("It is %s, and the MAC address %s.", u.Address(), u.link.MAC)
	return append([]error{held}, u.Tailnet.warnings...)
}

// KeepAddress takes back the address by which etcd knows this server, if a new
// lease has replaced it and no other machine has it.
func (u *Uplink) KeepAddress(ctx context.Context) error {
	old, leased := u.state.Member().Address, u.link.Addr
	if !u.state.UsesEtcd() || leased.Addr() == old {
		return nil
	}
	blocked := func(why string) error {
		return reason.AddressChanged.Errorf("It was %s, and is now %s. %s", old, leased.Addr(), why)
	}
	switch {
	case u.Tailnet.InUse():
		return blocked("Its address comes from the tailnet, whose admin console may be able to give it the old one.")
	case u.state.Manifest.InPlace != nil:
		return blocked("This machine's addresses are its owner's to set.")
	case u.link.Static:
		return blocked("The config gives it the new one.")
	case !old.Is4() || !leased.Contains(old):
		return blocked("The old one is not of this network.")
	}
	if free, err := u.host.Network.Free(ctx, u.link, old, askBeforeHolding); err != nil {
		return err
	} else if !free {
		return blocked("Another machine has the old one.")
	}
	u.host.Log.Warn("holding the old address, which no other machine answers for", "address", old)
	if err := u.host.Network.Hold(u.link, old); err != nil {
		return err
	}
	return u.Connect(ctx)
}
