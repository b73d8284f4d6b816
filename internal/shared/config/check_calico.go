package config

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
)

const (
	calicoKey = "addons.calico"
	// blockBits is the size of the block of addresses that Calico gives a node.
	blockBits = 6
	// tailnetPodMTU is tailscale0's 1280 less VXLAN's header. Calico's own search passes that interface over.
	tailnetPodMTU = 1230
)

func (l *loader) checkCalico(c *Config) {
	calico := c.Addons.Calico
	l.release(calicoKey, &calico.Version, defaultCalico, calico.Source)
	for _, name := range slices.Sorted(maps.Keys(c.K3s.Server)) {
		off := c.K3s.Server.is(name, "none") || c.K3s.Server.is(name, "false")
		if strings.HasPrefix(name, "flannel-") && name != "flannel-iface" && !off {
			l.fault(child("k3s.server", name), "is for flannel, which Calico replaces",
				"remove it, or remove addons.calico")
		}
	}
	c.imply("flannel-backend", "none")
	c.imply("disable-network-policy", "true")
	if !c.K3s.Server.is("disable-network-policy", "true") {
		l.fault("k3s.server.disable-network-policy", "cannot be false beside Calico, which enforces policy itself",
			"remove it")
	}
	if c.Tailscale != nil {
		calico.MTU = cmp.Or(calico.MTU, tailnetPodMTU)
		calico.Encapsulation = cmp.Or(calico.Encapsulation, "VXLAN")
		if calico.Encapsulation != "VXLAN" {
			l.fault(calicoKey+".encapsulation", "must be VXLAN over Tailscale", "remove it")
		}
		if calico.MTU > tailnetPodMTU {
			l.fault(calicoKey+".mtu", fmt.Sprintf("is more than the %d that a tailnet carries", tailnetPodMTU),
				"remove it")
		}
	}
	if l.given(calicoKey+".mtu") && (calico.MTU < 576 || calico.MTU > 9000) {
		l.fault(calicoKey+".mtu", "is out of range", "use between 576 and 9000")
	}
	calico.Encapsulation = cmp.Or(calico.Encapsulation, "VXLANCrossSubnet")
	l.checkPools(c)
	l.checkAPIEndpoint(c)
}

func (l *loader) checkPools(c *Config) {
	calico := c.Addons.Calico
	key, _ := serverList(c.K3s.Server, "cluster-cidr")
	calico.Pools = c.K3s.Server.Pods()
	for _, pool := range calico.Pools {
		if most := pool.Addr().BitLen() - blockBits; pool.Bits() > most {
			l.fault(key, fmt.Sprintf("%s is smaller than the /%d that Calico gives each node", pool, most),
				"use a larger range, such as "+defaultPods)
		}
		if pool.Addr().Is6() && strings.HasPrefix(calico.Encapsulation, "IPIP") {
			l.fault(calicoKey+".encapsulation", "cannot carry IPv6", "use VXLANCrossSubnet or VXLAN")
		}
	}
}

// checkAPIEndpoint leaves the endpoint empty where only the cluster will know one.
func (l *loader) checkAPIEndpoint(c *Config) {
	const key = calicoKey + ".api-endpoint"
	calico := c.Addons.Calico
	addr, notAddress := netip.ParseAddr(calico.APIEndpoint)
	switch host := calico.APIEndpoint; {
	case !calico.EBPF:
		if host != "" {
			l.fault(key, "has no effect without ebpf", "remove it, or add `ebpf: true`")
		}
		if c.K3s.Server.is("disable-kube-proxy", "true") {
			l.fault("k3s.server.disable-kube-proxy", "leaves nothing to carry services, unless Calico uses eBPF",
				"remove it, or add `ebpf: true` under addons.calico")
		}
	case host == "":
		if vip := c.Addons.VIP; vip != nil {
			calico.APIEndpoint = vip.Address
		}
	case notAddress != nil && !l.isDNSName(host):
		l.fault(key, quote(host)+" is neither an address nor a DNS name",
			"write it like 192.0.2.9 or k3s.example.com, with no port; that is 6443")
	case host == "localhost", strings.HasPrefix(host, "kubernetes.default"),
		notAddress == nil && (!addr.IsGlobalUnicast() || rangeOf(addr, l.clusterRanges).IsValid()):
		l.fault(key, "does not reach the API from both nodes and pods before Calico runs",
			"give the address of a load balancer or of a server, or use addons.vip")
	default:
		c.addSAN(host)
	}
}
