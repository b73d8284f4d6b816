// Package discovery is how machines find each other on a LAN, by mDNS. Anyone
// there can answer, so it yields only addresses; a caller must have each prove itself.
package discovery

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"sync/atomic"

	"github.com/hashicorp/mdns"
	"github.com/miekg/dns"
)

const (
	serviceType = "_prole._tcp"
	serviceName = serviceType + ".local."
	// serverName is a DNS-SD subtype. Were every machine to answer every joiner, the answers would grow as the square of their number.
	serverName = "_server._sub." + serviceName
	serverHint = "role=server"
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
}

func (l *responderLink) Records(q dns.Question) []dns.RR {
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
		link = &responderLink{addrs: fmt.Sprint(ips)}
	}
	if link.said == ad {
		return link, nil
	}
	txt := []string{"v=1", keyHint(ad.KeyFingerprint)}
	if ad.Server {
		txt = append(txt, serverHint)
	}
	service, err := mdns.NewMDNSService(ad.Name, serviceType, "", ad.Name+".local.", ad.Port, ips, txt)
	if err != nil {
		return nil, err
	}
	link.service.Store(service)
	link.said = ad
	if link.server == nil {
		if link.server, err = mdns.NewServer(&mdns.Config{Zone: link, Iface: &iface, Logger: log.New(io.Discard, "", 0)}); err != nil {
			return nil, err
		}
	}
	announce(service, iface)
	return link, nil
}

// announce multicasts the records unasked, which the library never does. It is
// a courtesy to caches such as Avahi's, so a failure does not matter.
func announce(service *mdns.MDNSService, iface net.Interface) {
	records := service.Records(dns.Question{Name: serviceName, Qtype: dns.TypePTR})
	// The host's own name is left to the system's responder, which would see a conflict.
	records = slices.DeleteFunc(records, func(rr dns.RR) bool { return rr.Header().Name == service.HostName })
	packet, err := (&dns.Msg{MsgHdr: dns.MsgHdr{Response: true, Authoritative: true}, Answer: records}).Pack()
	if err != nil {
		return
	}
	for _, f := range families {
		// Receivers take an announcement only from port 5353.
		if conn, err := net.ListenMulticastUDP(f.network, &iface, f.group); err == nil {
			_ = f.send(conn, iface, packet)
			_ = conn.Close()
		}
	}
}
