package discovery

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// family is mDNS over one version of IP.
type family struct {
	network string
	group   *net.UDPAddr
}

var families = []family{
	{"udp4", &net.UDPAddr{IP: net.ParseIP("224.0.0.251"), Port: 5353}},
	{"udp6", &net.UDPAddr{IP: net.ParseIP("ff02::fb"), Port: 5353}},
}

// send names the interface, so it works without a default route.
func (f family) send(conn *net.UDPConn, iface net.Interface, packet []byte) (err error) {
	if f.network == "udp4" {
		err = ipv4.NewPacketConn(conn).SetMulticastInterface(&iface)
	} else {
		err = ipv6.NewPacketConn(conn).SetMulticastInterface(&iface)
	}
	if err == nil {
		_, err = conn.WriteToUDP(packet, f.group)
	}
	return err
}

// Query looks for the machines of one cluster key.
type Query struct {
	// KeyFingerprint is as in an Advert.
	KeyFingerprint string
	ServersOnly    bool
}

// Lead is an address that might be a machine of that key.
type Lead struct {
	Addr   netip.AddrPort
	Server bool
}

// Ask asks on every interface until ctx ends, more and more slowly. It calls found
// for every answer, from several goroutines, so a machine is found many times.
func (q Query) Ask(ctx context.Context, interfaces []net.Interface, found func(Lead)) {
	name := serviceName
	if q.ServersOnly {
		name = serverName
	}
	question := dns.Msg{Question: []dns.Question{{Name: name, Qtype: dns.TypePTR, Qclass: dns.ClassINET}}}
	packet, _ := question.Pack() // the names are our own, and valid
	var wg sync.WaitGroup
	for _, f := range families {
		conn, err := net.ListenUDP(f.network, nil)
		if err != nil {
			continue // this version of IP is turned off
		}
		wg.Go(func() {
			buf := make([]byte, 9000)
			for {
				n, from, err := conn.ReadFromUDPAddrPort(buf)
				if err != nil {
					return
				}
				if l, ok := parseAnswer(buf[:n], from.Addr().Unmap(), q.KeyFingerprint); ok && (l.Server || !q.ServersOnly) {
					found(l)
				}
			}
		})
		wg.Go(func() {
			defer conn.Close()
			for pause := 100 * time.Millisecond; ; pause = min(2*pause, time.Second) {
				for _, iface := range interfaces {
					_ = f.send(conn, iface, packet) // an interface may lack this version of IP
				}
				select {
				case <-ctx.Done():
					return
				case <-time.After(pause + rand.N(pause)):
				}
			}
		})
	}
	wg.Wait()
}

// parseAnswer takes the address from the packet's source, not from its records:
// a machine with several interfaces may list addresses that we cannot reach.
func parseAnswer(packet []byte, from netip.Addr, keyFingerprint string) (l Lead, ok bool) {
	var msg dns.Msg
	if msg.Unpack(packet) != nil || !msg.Response {
		return l, false
	}
	var port uint16
	for _, rr := range slices.Concat(msg.Answer, msg.Extra) {
		if !strings.HasSuffix(strings.ToLower(rr.Header().Name), "."+serviceName) {
			continue
		}
		switch rr := rr.(type) {
		case *dns.SRV:
			port = rr.Port
		case *dns.TXT:
			ok = ok || slices.Contains(rr.Txt, keyHint(keyFingerprint))
			l.Server = l.Server || slices.Contains(rr.Txt, serverHint)
		}
	}
	l.Addr = netip.AddrPortFrom(from, port)
	return l, ok && port != 0
}
