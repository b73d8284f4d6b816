package discovery

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/hashicorp/mdns"
	"github.com/miekg/dns"
)

const port = 6440

func service(t testing.TB, txt ...string) *mdns.MDNSService {
	s, err := mdns.NewMDNSService("pi", serviceType, "", "pi.local.", port, []net.IP{{203, 0, 113, 1}}, txt)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestOnlyServersAnswerForServers(t *testing.T) {
	for _, c := range []struct {
		txt      string
		question string
		answered bool
	}{
		{serverHint, serviceName, true},
		{serverHint, serverName, true},
		{"v=1", serviceName, true},
		{"v=1", serverName, false},
	} {
		var link responderLink
		link.service.Store(service(t, c.txt))
		records := link.Records(dns.Question{Name: c.question, Qtype: dns.TypePTR})
		if len(records) > 0 != c.answered || c.answered && records[0].Header().Name != c.question {
			t.Errorf("asked for %s, a machine with %s answers %v", c.question, c.txt, records)
		}
	}
}

func FuzzParseAnswer(f *testing.F) {
	fingerprint, from := strings.Repeat("ab", 32), netip.MustParseAddr("192.0.2.7")
	records := service(f, keyHint(fingerprint), serverHint).Records(dns.Question{Name: serviceName, Qtype: dns.TypePTR})
	packet, err := (&dns.Msg{MsgHdr: dns.MsgHdr{Response: true}, Answer: records}).Pack()
	if err != nil {
		f.Fatal(err)
	}
	want := Lead{Addr: netip.AddrPortFrom(from, port), Server: true, Name: "pi"}
	if l, ok := parseAnswer(packet, from, fingerprint); !ok || l != want {
		f.Fatalf("a true answer gives %v, %t", l, ok)
	}
	f.Add(packet)
	f.Fuzz(func(t *testing.T, packet []byte) {
		if l, ok := parseAnswer(packet, from, fingerprint); ok && l.Addr.Addr() != from {
			t.Errorf("an answer from %s leads to %s", from, l.Addr)
		}
	})
}
