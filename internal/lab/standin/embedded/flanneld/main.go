//go:build linux

// Command flanneld runs flannel's packages as k3s runs them in its own process: leases are the Nodes' pod ranges,
// traffic that leaves the pod network is masqueraded, and the rules are put back every minute.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"sync"

	"github.com/flannel-io/flannel/pkg/backend"
	_ "github.com/flannel-io/flannel/pkg/backend/hostgw"
	_ "github.com/flannel-io/flannel/pkg/backend/vxlan"
	"github.com/flannel-io/flannel/pkg/ip"
	"github.com/flannel-io/flannel/pkg/subnet"
	"github.com/flannel-io/flannel/pkg/subnet/kube"
	"github.com/flannel-io/flannel/pkg/trafficmngr/iptables"
)

const resyncSeconds = 60

var (
	kubeconfig = flag.String("kubeconfig", "",
		"credentials that may watch Nodes, and patch the one named by $NODE_NAME")
	netConf    = flag.String("net-conf", "", "flannel's configuration")
	iface      = flag.String("iface", "", "the interface that reaches the other nodes")
	subnetFile = flag.String("subnet-file", "", "where the CNI plugin reads this node's range")
	ipv6Masq   = flag.Bool("ipv6-masq", false, "masquerade IPv6 too")
)

func main() {
	flag.Parse()
	log.Fatal(run(context.Background()))
}

func run(ctx context.Context) error {
	manager, err := kube.NewSubnetManager(ctx, "", *kubeconfig, "flannel.alpha.coreos.com", *netConf, false)
	if err != nil {
		return err
	}
	config, err := manager.GetNetworkConfig(ctx)
	if err != nil {
		return err
	}
	external, err := externalInterface(config)
	if err != nil {
		return fmt.Errorf("failed to find the interface: %w", err)
	}
	chosen, err := backend.NewManager(ctx, manager, external).GetBackend(config.BackendType)
	if err != nil {
		return fmt.Errorf("failed to create the flannel backend: %w", err)
	}
	network, err := chosen.RegisterNetwork(ctx, new(sync.WaitGroup), config)
	if err != nil {
		return fmt.Errorf("failed to register flannel network: %w", err)
	}
	traffic, lease := &iptables.IPTablesManager{}, network.Lease()
	if err := traffic.Init(ctx); err != nil {
		return err
	}
	var masqueraded ip.IP6Net
	if *ipv6Masq {
		masqueraded = config.IPv6Network
	}
	if err := traffic.SetupAndEnsureMasqRules(ctx, config.Network, lease.Subnet, config.Network,
		masqueraded, lease.IPv6Subnet, masqueraded, lease, resyncSeconds, false); err != nil {
		return fmt.Errorf("failed to setup masq rules: %w", err)
	}
	traffic.SetupAndEnsureForwardRules(ctx, config.Network, config.IPv6Network, resyncSeconds)
	if err := subnet.WriteSubnetFile(*subnetFile, config, true, lease.Subnet, lease.IPv6Subnet,
		network.MTU()); err != nil {
		return err
	}
	log.Print("Running flannel backend.")
	network.Run(ctx)
	return errors.New("the backend has stopped")
}

// externalInterface takes the interface's first address of each family, whatever node-ip says.
func externalInterface(config *subnet.Config) (*backend.ExternalInterface, error) {
	link, err := net.InterfaceByName(*iface)
	if err != nil {
		return nil, err
	}
	external := &backend.ExternalInterface{Iface: link, IfaceName: link.Name}
	if config.EnableIPv4 {
		addrs, err := ip.GetInterfaceIP4Addrs(link)
		if err != nil {
			return nil, err
		}
		external.IfaceAddr, external.ExtAddr = addrs[0], addrs[0]
	}
	if config.EnableIPv6 {
		addrs, err := ip.GetInterfaceIP6Addrs(link)
		if err != nil {
			return nil, err
		}
		external.IfaceV6Addr, external.ExtV6Addr = addrs[0], addrs[0]
	}
	return external, nil
}
