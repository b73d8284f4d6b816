//go:build linux && e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// ufwStock is what ufw's before.rules, before6.rules and default policy admit.
const ufwStock = `table inet ufw {
	chain input {
		type filter hook input priority 0; policy drop;
		iif lo accept
		ct state related,established accept
		meta l4proto { icmp, ipv6-icmp } accept
		ct state invalid drop
		udp sport 67 udp dport 68 accept
		ip daddr 224.0.0.251 udp dport 5353 accept
		ip6 daddr ff02::fb udp dport 5353 accept
		ip daddr 239.255.255.250 udp dport 1900 accept
	}
}`

func TestOperateStatusBehindAFirewall(t *testing.T) {
	s := newScene(t, "")
	node := s.Native("pi", config.RoleAgent)
	node.Start()
	s.AwaitStatus(node.Addr, "answers the laptop", func(protocol.Status) bool { return true })
	firewall := func(rules string) {
		nft := s.Laptop.Command("nft", "-f", "-")
		nft.Stdin = strings.NewReader("flush ruleset\n" + rules)
		if out, err := nft.CombinedOutput(); err != nil {
			t.Fatalf("nft: %v: %s", err, out)
		}
	}
	wantFound := func() {
		t.Helper()
		if machines, err := s.Machines(); err != nil || len(machines) != 1 {
			t.Fatalf("status finds %v: %v", machines, err)
		}
	}

	s.Say("ufw admits only answers to the group, and each command gets one")
	firewall(ufwStock)
	for range 3 {
		wantFound()
	}

	s.Say("answers by unicast alone, as the first release gives them, do as well")
	firewall("table inet t { chain input { type filter hook input priority 0; udp dport 5353 drop; }; }")
	wantFound()

	s.Say("a question that may not leave is reported")
	firewall("table inet t { chain output { type filter hook output priority 0; udp dport 5353 drop; }; }")
	output(s, "status", "--peer", node.Addr.String())
	node.PowerCut() // or its last announcement may yet be heard
	wantRefusal(t, s, "refuses to send an mDNS question on eth0: operation not permitted", "status")
}
