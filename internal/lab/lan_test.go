//go:build linux

package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

const waitLimit = 30 * time.Second

func newLab(t *testing.T) *Lab {
	t.Helper()
	labtest.Root(t)
	labtest.Tool(t, "nsenter")
	return New(t)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// delivered sends count datagrams to an address or group, and returns how many reach the host.
func delivered(t *testing.T, from, to *Host, addr netip.Addr, count int) int {
	t.Helper()
	var listener, sender *net.UDPConn
	var zone string
	check(t, to.Do(func() error {
		eth0, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		if addr.Is6() {
			zone = fmt.Sprint(eth0.Index)
		}
		if addr.IsMulticast() {
			listener, err = net.ListenMulticastUDP("udp", eth0, &net.UDPAddr{IP: addr.AsSlice()})
		} else {
			listener, err = net.ListenUDP("udp", nil)
		}
		return err
	}))
	defer listener.Close()
	check(t, from.Do(func() (err error) {
		source := from.Addr
		if addr.Is6() {
			source = from.LinkLocal.WithZone(zone)
		}
		sender, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0)))
		return err
	}))
	defer sender.Close()

	port := listener.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	for range count {
		_, err := sender.WriteToUDPAddrPort([]byte("x"), netip.AddrPortFrom(addr.WithZone(zone), port))
		check(t, err)
	}
	for got := range count {
		check(t, listener.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
		if _, err := listener.Read(make([]byte, 1)); err != nil {
			return got
		}
	}
	return count
}

func wantReach(t *testing.T, from, to *Host, addr netip.Addr, want bool) {
	t.Helper()
	if want {
		// After a fault, ARP tries again only once a second.
		check(t, Eventually(waitLimit, func() error {
			if delivered(t, from, to, addr, 1) == 0 {
				return fmt.Errorf("%s does not reach %s at %s", from.Name, to.Name, addr)
			}
			return nil
		}))
	} else if delivered(t, from, to, addr, 1) != 0 {
		t.Fatalf("%s reaches %s at %s", from.Name, to.Name, addr)
	}
}

var (
	group4 = netip.MustParseAddr("224.0.0.251")
	group6 = netip.MustParseAddr("ff02::fb")
)

func TestNewHostsTalkAtOnce(t *testing.T) {
	lan := newLab(t).LAN(LANConfig{})
	first := lan.Host("first")
	for i := range 200 {
		h := lan.Host(fmt.Sprint("host", i))
		for _, addr := range []netip.Addr{h.Addr, h.LinkLocal, group4, group6} {
			if i%40 == 39 && delivered(t, first, h, addr, 1) != 1 {
				t.Errorf("%s missed the first packet to %s", h.Name, addr)
			}
		}
	}
}

func TestNoWayOut(t *testing.T) {
	l := newLab(t)
	lan := l.LAN(LANConfig{})
	host := lan.Host("a")
	twin := l.LAN(LANConfig{}).HostAt("b", lan.Nth(5))
	wantReach(t, host, twin, twin.Addr, false)
	wantReach(t, host, twin, group4, false)

	for ns, want := range map[*namespace]string{host.namespace: "lo eth0", lan.namespace: "lo br0 " + host.port} {
		if _, err := ns.DialContext(t.Context(), "tcp", "203.0.113.1:80"); !errors.Is(err, syscall.ENETUNREACH) {
			t.Errorf("dial out of %s: %v, want no route", ns.name, err)
		}
		var up []string
		check(t, ns.Do(func() error {
			links, err := net.Interfaces()
			for _, link := range links {
				if link.Flags&net.FlagUp != 0 {
					up = append(up, link.Name)
				}
			}
			return err
		}))
		if got := strings.Join(up, " "); got != want {
			t.Errorf("%s has interfaces %q, want %q", ns.name, got, want)
		}
	}
	if _, err := host.DialContext(t.Context(), "tcp", "localhost:80"); err == nil ||
		!strings.Contains(err.Error(), "want an IP address") {
		t.Errorf("dial a name: %v", err)
	}
}

func TestRouterIsADeadEnd(t *testing.T) {
	lan := newLab(t).LAN(LANConfig{Prefix: "198.51.100.0/24", Router: true})
	outside := net.ParseIP("203.0.113.1")
	check(t, lan.Host("a").Do(func() error {
		routes, err := netlink.RouteGet(outside)
		if err == nil && routes[0].Gw.String() != "198.51.100.1" {
			t.Errorf("the host routes by %v", routes[0])
		}
		return err
	}))
	err := lan.Do(func() error { _, err := netlink.RouteGet(outside); return err })
	if !errors.Is(err, syscall.ENETUNREACH) {
		t.Errorf("the router's own route: %v, want none", err)
	}
}

func TestDialContext(t *testing.T) {
	lan := newLab(t).LAN(LANConfig{})
	client, server := lan.Host("client"), lan.Host("server")
	var listener net.Listener
	check(t, server.Do(func() (err error) { listener, err = net.Listen("tcp", ":80"); return err }))
	defer listener.Close()
	conn, err := client.DialContext(t.Context(), "tcp", server.Addr.String()+":80")
	check(t, err)
	defer conn.Close()
	accepted, err := listener.Accept()
	check(t, err)
	defer accepted.Close()
	if got := accepted.RemoteAddr().String(); !strings.HasPrefix(got, client.Addr.String()+":") {
		t.Errorf("the call came from %s, want %s", got, client.Addr)
	}
}

func TestFaults(t *testing.T) {
	labtest.Tool(t, "nft")
	lan := newLab(t).LAN(LANConfig{})
	a, b, c := lan.Host("a"), lan.Host("b"), lan.Host("c")

	lan.DropMulticast()
	wantReach(t, a, b, group4, false)
	wantReach(t, a, b, group6, false)
	wantReach(t, a, b, b.Addr, true)
	wantReach(t, a, b, b.LinkLocal, true)
	lan.Heal()
	wantReach(t, a, b, group4, true)

	lan.Partition(a, b)
	wantReach(t, a, b, b.Addr, true)
	wantReach(t, a, c, group4, false)
	wantReach(t, c, b, group4, false)
	lan.Heal()
	wantReach(t, a, c, c.Addr, true)

	lan.Lose(30)
	// The bounds are over six standard deviations from 105.
	if got := delivered(t, a, b, group4, 150); got < 70 || got > 140 {
		t.Errorf("%d of 150 packets arrived with 30%% loss", got)
	}
	lan.Lose(100)
	wantReach(t, a, b, group4, false)
	lan.Heal()

	b.LinkDown()
	wantReach(t, a, b, group4, false)
	b.LinkUp()
	wantReach(t, a, b, b.Addr, true)
}

// offer sends a DHCPDISCOVER for a MAC, and returns the address and router offered.
func offer(t *testing.T, h *Host, mac net.HardwareAddr) (addr, router netip.Addr) {
	t.Helper()
	var conn *net.UDPConn
	check(t, h.Do(func() (err error) { conn, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 68}); return err }))
	defer conn.Close()
	msg := make([]byte, 300)
	copy(msg, []byte{1, 1, 6})
	binary.BigEndian.PutUint16(msg[10:], 0x8000) // answer by broadcast
	copy(msg[28:], mac)
	copy(msg[236:], []byte{99, 130, 83, 99, 53, 1, 1, 55, 1, 3, 255})
	_, err := conn.WriteToUDPAddrPort(msg, netip.AddrPortFrom(h.lan.Addr, 67))
	check(t, err)

	check(t, conn.SetReadDeadline(time.Now().Add(waitLimit)))
	msg = make([]byte, 1500)
	_, err = io.ReadAtLeast(conn, msg, 240)
	check(t, err)
	for options := msg[240:]; options[0] != 255; options = options[2+options[1]:] {
		if options[0] == 3 {
			router = netip.AddrFrom4([4]byte(options[2:]))
		}
	}
	return netip.AddrFrom4([4]byte(msg[16:])), router
}

func TestDHCP(t *testing.T) {
	labtest.Tool(t, "dnsmasq")
	l := newLab(t)
	for _, withRouter := range []bool{false, true} {
		lan := l.LAN(LANConfig{DHCP: true, Router: withRouter})
		h, mac := lan.Host("client"), l.newMAC()
		addr, router := offer(t, h, mac)
		if !lan.Prefix.Contains(addr) || addr.Less(lan.Nth(firstPoolByte)) || (router == lan.Addr) != withRouter {
			t.Errorf("with Router %v: offered %s by way of %s", withRouter, addr, router)
		}
		for _, fixed := range []netip.Addr{lan.Nth(5), lan.Nth(6)} {
			lan.Lease(mac, fixed)
			if addr, _ := offer(t, h, mac); addr != fixed {
				t.Errorf("offered %s, want the fixed %s", addr, fixed)
			}
		}
	}
}

func TestDoReturnsTheThread(t *testing.T) {
	host := newLab(t).LAN(LANConfig{}).Host("a")
	other := host.lan.Host("b")
	check(t, host.Do(func() error {
		before, _ := os.Readlink(threadNamespace)
		func() {
			defer func() { _ = recover() }()
			_ = other.Do(func() error { panic("inside") })
		}()
		if after, _ := os.Readlink(threadNamespace); after != before || before == "" {
			t.Errorf("the thread moved from %q to %q", before, after)
		}
		return nil
	}))
}
