// Package discovery is how machines find each other on a LAN, by mDNS. Anyone
// there can answer, so it yields only addresses; a caller must have each prove itself.
package discovery

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/mdns"
	"github.com/miekg/dns"
)

const (
	serviceType = "_prole._tcp"
	serviceName = serviceType + ".local."
	// serverName is a DNS-SD subtype. If all machines answered every joiner, answers would grow quadratically.
	serverName = "_server._sub." + serviceName
	serverHint = "role=server"
	hintKey    = "hint="
	// wantsUnicast is the bit of a question's class by which it does without a multicast answer.
	wantsUnicast = 1 << 15
	// announceGap is the least time between two announcements that RFC 6762 allows.
	announceGap = time.Second
)

// keyHint lets a machine skip the clusters of other keys without a handshake.
func keyHint(keyFingerprint string) string { return fmt.Sprintf("key=%.16s", keyFingerprint) }

// Advert is what a machine says over mDNS. None of it is secret, and none is believed.
type Advert struct {
	Name string
	// KeyFingerprint is that of the first cluster key, which a replacement does not change.
	KeyFingerprint string
	Server         bool
	// Port is the TCP port on which the machine listens.
	Port int
	// Hint is passed on to those who ask, if it is not empty.
	Hint string
}

// Responder answers mDNS queries for one machine. The zero value is ready.
type Responder struct {
	links map[int]*responderLink
}

// responderLink is the library's server for one interface, with a zone that can be swapped under it.
type responderLink struct {
	server  *mdns.Server
	service atomic.Pointer[mdns.MDNSService]
	// addrs is the interface's addresses when the server was started.
	addrs string
	said  Advert
	// due asks for an announcement.
	due  chan struct{}
	stop context.CancelFunc
}

// Records is called by the library, which answers only by unicast. A firewall such as ufw cannot tie that
// to a multicast question and drops it, so a question that does not ask for unicast also brings an announcement.
func (l *responderLink) Records(q dns.Question) []dns.RR {
	records := l.records(q)
	if len(records) > 0 && q.Qclass&wantsUnicast == 0 && (q.Name == serviceName || q.Name == serverName) {
		l.announceSoon()
	}
	return records
}

func (l *responderLink) records(q dns.Question) []dns.RR {
	service := l.service.Load()
	if q.Name != serverName || !slices.Contains(service.TXT, serverHint) {
		return service.Records(q)
	}
	// The library knows no subtypes.
	q.Name = serviceName
	records := service.Records(q)
	for _, rr := range records {
		if header := rr.Header(); header.Name == serviceName {
			header.Name = serverName
		}
	}
	return records
}

// Update answers with ad on exactly these interfaces, and announces whatever is new.
func (r *Responder) Update(ad Advert, interfaces []net.Interface) error {
	var errs []error
	kept := map[int]*responderLink{}
	for _, iface := range interfaces {
		link, err := r.refresh(ad, iface)
		if err != nil {
			errs = append(errs, fmt.Errorf("answer mDNS on %s: %w", iface.Name, err))
			continue
		}
		kept[iface.Index] = link
	}
	for index, link := range r.links {
		if kept[index] != link {
			link.stop()
			_ = link.server.Shutdown() // it never fails
		}
	}
	r.links = kept
	return errors.Join(errs...)
}

// Close stops answering.
func (r *Responder) Close() { _ = r.Update(Advert{}, nil) }

func (r *Responder) refresh(ad Advert, iface net.Interface) (*responderLink, error) {
	addrs, err := iface.Addrs()
	if err != nil {
		return nil, err
	}
	var ips []net.IP
	for _, a := range addrs {
		if prefix, ok := a.(*net.IPNet); ok {
			ips = append(ips, prefix.IP)
		}
	}
	if ips == nil {
		return nil, errors.New("it has no address")
	}
	link := r.links[iface.Index]
	// The library joins its groups only once, so new addresses get a new server.
	if link == nil || link.addrs != fmt.Sprint(ips) {
		link = &responderLink{addrs: fmt.Sprint(ips), due: make(chan struct{}, 1)}
	}
	if link.said == ad {
		return link, nil
	}
	txt := []string{"v=1", keyHint(ad.KeyFingerprint)}
	if ad.Server {
		txt = append(txt, serverHint)
	}
	if ad.Hint != "" {
		txt = append(txt, hintKey+ad.Hint)
	}
	service, err := mdns.NewMDNSService(ad.Name, serviceType, "", ad.Name+".local.", ad.Port, ips, txt)
	if err != nil {
		return nil, err
	}
	link.service.Store(service)
	// Only those who ask need the hint.
	link.said.Hint = ad.Hint
	news := link.said != ad
	link.said = ad
	if link.server == nil {
		if err := link.start(iface); err != nil {
			return nil, err
		}
	}
	if news {
		link.announceSoon()
	}
	return link, nil
}

func (l *responderLink) start(iface net.Interface) (err error) {
	ctx, stop := context.WithCancel(context.Background())
	// Receivers take an announcement only from port 5353. A unicast question goes
	// to the last socket on that port, so these, which nothing reads, come first.
	conns := map[family]*net.UDPConn{}
	for _, f := range families {
		if conn, err := net.ListenMulticastUDP(f.network, &iface, f.group); err == nil {
			conns[f] = conn
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
	}
	l.server, err = mdns.NewServer(&mdns.Config{Zone: l, Iface: &iface, Logger: log.New(io.Discard, "", 0)})
	if err != nil {
		stop()
		return err
	}
	l.stop = stop
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-l.due:
			}
			for f, conn := range conns {
				_ = f.send(conn, iface, announcement(l.service.Load())) // the interface may lack this version of IP
			}
			time.Sleep(announceGap)
		}
	}()
	return nil
}

func (l *responderLink) announceSoon() {
	select {
	case l.due <- struct{}{}:
	default:
	}
}

// announcement is the records as they are multicast, which the library never does.
func announcement(service *mdns.MDNSService) []byte {
	records := service.Records(dns.Question{Name: serviceName, Qtype: dns.TypePTR})
	// The host's own name is left to the system's responder, which would see a conflict.
	records = slices.DeleteFunc(records, func(rr dns.RR) bool { return rr.Header().Name == service.HostName })
	msg := dns.Msg{MsgHdr: dns.MsgHdr{Response: true, Authoritative: true}, Answer: records}
	packet, _ := msg.Pack() // a host name is a valid label
	return packet
}
