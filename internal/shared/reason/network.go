package reason

var (
	NoNetwork = AreaNetwork.code("no-network", "No interface has both a link and an address.",
		"Check the cable and the DHCP server, or the Wi-Fi name, password and country.")
	InterfaceMissing = AreaNetwork.code("interface-missing",
		"The interface that the config asks for has no link or no address.",
		"Connect it, or correct network.interface and build again.")
	AddressUnfit = AreaNetwork.code("address-unfit", "The node has no address that k3s can use.",
		"Run a DHCP server, or give the machine an address under nodes. "+
			"For a cluster on IPv6, set an IPv6 cluster-cidr.")
	AddressTaken = AreaNetwork.code("address-taken", "Another machine has the address that goes with this one's name.",
		"If two boot disks have that name, flash one with another --name. If this machine replaces the other, power "+
			"that off. Otherwise correct the address under nodes, build again and flash.")
	AddressChanged = AreaNetwork.code("address-changed", "This server has lost the address by which etcd knows it.",
		"Give the machine that address again, by a DHCP reservation or by its entry under nodes; it goes on by "+
			"itself. With the other servers up, `prole-image remove NODE` and then `approve NODE` bring it back at "+
			"its new address.")
	AddressHeld = AreaNetwork.code("address-held",
		"This server's lease has changed, and it holds its old address as well, since etcd knows it by that.",
		"Reserve the old address for this machine in the DHCP server, before another machine is given it.")
	TailscaleStarting = AreaNetwork.code("tailscale-starting",
		"The node is logging in to its tailnet, and has no address there yet.",
		"Wait. If it lasts, read `prole-image logs NODE`.")
	TailscaleDown = AreaNetwork.code("tailscale-down", "Tailscale is not running on this node.",
		"If it was stopped by hand, start it again, or reboot. Otherwise read `prole-image logs NODE`.")
	TailscaleUnreachable = AreaNetwork.code("tailscale-unreachable", "The tailnet's control server cannot be reached.",
		"Check the node's way to it, its DNS and its clock, and tailscale.control-url; the node goes on by itself.")
	TailscaleKeyRefused = AreaNetwork.code("tailscale-key-refused",
		"The control server refuses the auth key, which may have expired or been used up.",
		"Put a new reusable key in tailscale.auth-key, build again and flash the boot disk; "+
			"or put it in /etc/prole/tailscale.key on the node.")
	TailscaleApproval = AreaNetwork.code("tailscale-approval",
		"The tailnet's administrator has not approved this machine yet.",
		"Approve it in the tailnet's admin console. A pre-approved auth key avoids the wait.")
	TailscaleExpiring = AreaNetwork.code("tailscale-expiring", "This machine's Tailscale key expires soon.",
		"Disable key expiry for the machine in the tailnet's admin console.")
	TailscaleExpired = AreaNetwork.code("tailscale-expired",
		"This machine's Tailscale key has expired, so it is cut off from its cluster.",
		"Extend the key in the tailnet's admin console and disable its expiry, or put a new auth key in "+
			"/etc/prole/tailscale.key on the node; it goes on by itself.")
)
