package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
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
	// Multicast asks for answers to the group where none comes by unicast, as behind a firewall such as ufw.
	// Machines do without, since each would hear the answers to all the others.
	Multicast bool
}

// Lead is an address that might be a machine of that key.
type Lead struct {
	Addr netip.AddrPort
	// Hint is as in an Advert.
	Hint   string
	Server bool
	// Name is what the machine is said to be called.
	Name string
}

// unicastWait is how long a question has for an answer by unicast, before it is asked for one to the group.
const unicastWait = 25 * time.Millisecond

// Ask asks on every interface until ctx ends, more and more slowly. It calls found
// for every answer, from several goroutines, so a machine is found many times.
// Its error is the system's, if that has forbidden a question or sent none.
func (q Query) Ask(ctx context.Context, interfaces []net.Interface, found func(Lead)) error {
	var listeners sync.WaitGroup
	defer listeners.Wait()
	var unicastPasses atomic.Bool
	listen := func(conn *net.UDPConn, found func(Lead)) {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		listeners.Go(func() { q.listen(conn, found) })
	}
	conns := map[family]*net.UDPConn{}
	for _, f := range families {
		conn, err := net.ListenUDP(f.network, nil)
		if err != nil {
			continue // this version of IP is turned off
		}
		conns[f] = conn
		listen(conn, func(l Lead) {
			unicastPasses.Store(true)
			found(l)
		})
		for i := 0; q.Multicast && i < len(interfaces); i++ {
			// Where another program keeps the port to itself, the unicast answers remain.
			if group, err := net.ListenMulticastUDP(f.network, &interfaces[i], f.group); err == nil {
				listen(group, found)
			}
		}
	}
	var sends outcomes
	ask := func(multicast bool) {
		for _, f := range families {
			for i := 0; conns[f] != nil && i < len(interfaces); i++ {
				sends.add(interfaces[i], f.send(conns[f], interfaces[i], q.packet(multicast)))
			}
		}
	}
	var toGroup time.Time
	for pause := 100 * time.Millisecond; ctx.Err() == nil; pause = min(2*pause, time.Second) {
		ask(false)
		// A machine that is asked again sooner answers the group late, and is then not free to answer the next search.
		if q.Multicast && time.Since(toGroup) >= announceGap && sleep(ctx, unicastWait) && !unicastPasses.Load() {
			toGroup = time.Now()
			ask(true)
		}
		sleep(ctx, pause+rand.N(pause))
	}
	return sends.err()
}

// sleep reports false if ctx has ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (q Query) packet(multicast bool) []byte {
	question := dns.Question{Name: serviceName, Qtype: dns.TypePTR, Qclass: dns.ClassINET}
	if q.ServersOnly {
		question.Name = serverName
	}
	if !multicast {
		question.Qclass |= wantsUnicast
	}
	packet, _ := (&dns.Msg{Question: []dns.Question{question}}).Pack() // the names are our own, and valid
	return packet
}

// listen ends when conn is closed.
func (q Query) listen(conn *net.UDPConn, found func(Lead)) {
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
}

// outcomes sums up sends. That some fail is usual, as an interface may lack a version of IP.
type outcomes struct {
	sent              bool
	failed, forbidden error
}

func (o *outcomes) add(iface net.Interface, err error) {
	if err == nil || errors.Is(err, net.ErrClosed) {
		o.sent = o.sent || err == nil
		return
	}
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		err = call.Err
	}
	err = fmt.Errorf("send an mDNS question on %s: %w", iface.Name, err)
	o.failed = cmp.Or(o.failed, err)
	if errors.Is(err, os.ErrPermission) {
		o.forbidden = cmp.Or(o.forbidden, err)
	}
}

func (o *outcomes) err() error {
	if o.sent {
		return o.forbidden
	}
	return cmp.Or(o.forbidden, o.failed)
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
		name, ours := strings.CutSuffix(strings.ToLower(rr.Header().Name), "."+serviceName)
		if !ours {
			continue
		}
		switch rr := rr.(type) {
		case *dns.SRV:
			port, l.Name = rr.Port, name
		case *dns.TXT:
			ok = ok || slices.Contains(rr.Txt, keyHint(keyFingerprint))
			l.Server = l.Server || slices.Contains(rr.Txt, serverHint)
			for _, text := range rr.Txt {
				if hint, ok := strings.CutPrefix(text, hintKey); ok {
					l.Hint = hint
				}
			}
		}
	}
	l.Addr = netip.AddrPortFrom(from, port)
	return l, ok && port != 0
}
