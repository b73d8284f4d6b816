//go:build linux

package lab

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// RouterName is the one name that a LAN's name server knows. It stands for the LAN's Addr.
const RouterName = "router.test"

// dhcpServer is a dnsmasq that answers DHCP and DNS on a LAN's bridge.
type dhcpServer struct {
	lan *LAN
	dir string

	mu      sync.Mutex
	process *Process
	fixed   map[string]netip.Addr // by MAC
}

func (lan *LAN) startDHCP() (*dhcpServer, error) {
	s := &dhcpServer{lan: lan, dir: lan.lab.Dir(), fixed: map[string]netip.Addr{}}
	return s, s.start()
}

// start runs dnsmasq with the present fixed leases. It keeps no record of
// leases, so that a changed one takes effect at the client's next request.
func (s *dhcpServer) start() error {
	var hosts strings.Builder
	for mac, addr := range s.fixed {
		fmt.Fprintf(&hosts, "%s,%s\n", mac, addr)
	}
	hostsFile := filepath.Join(s.dir, "hosts")
	if err := os.WriteFile(hostsFile, []byte(hosts.String()), 0o644); err != nil {
		return err
	}
	router := "--dhcp-option=option:router"
	if s.lan.router {
		router += "," + s.lan.Addr.String()
	}
	var err error
	s.process, err = s.lan.lab.start(s.lan.name+"-dnsmasq", s.lan.Command("dnsmasq",
		"--no-daemon", "--conf-file=/dev/null", "--log-facility=-", "--no-resolv", "--no-hosts",
		"--host-record="+RouterName+","+s.lan.Addr.String(),
		"--interface="+bridgeName, "--dhcp-authoritative", "--no-ping", "--leasefile-ro",
		fmt.Sprintf("--dhcp-range=%s,%s,12h", s.lan.Nth(firstPoolByte), s.lan.Nth(lastPoolByte)),
		"--dhcp-hostsfile="+hostsFile, router))
	if err != nil {
		return err
	}
	_, err = s.process.WaitLog(`read .*/hosts`, time.Minute)
	return err
}

// Lease fixes the address that DHCP gives to a MAC, taking it from any other.
func (lan *LAN) Lease(mac net.HardwareAddr, addr netip.Addr) {
	lan.lab.t.Helper()
	lan.lab.must(fmt.Sprintf("lease %s to %s", addr, mac), lan.lease(mac, addr))
}

func (lan *LAN) lease(mac net.HardwareAddr, addr netip.Addr) error {
	s := lan.dhcp
	if s == nil {
		return errors.New("the LAN has no DHCP server: set LANConfig.DHCP")
	}
	addr, err := lan.claim(addr)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.fixed, func(_ string, held netip.Addr) bool { return held == addr })
	s.fixed[mac.String()] = addr
	s.process.Kill()
	return s.start()
}
