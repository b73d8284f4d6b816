//go:build linux

package lab

import (
	"fmt"
	"strconv"
	"strings"
)

// Faults are rules in the bridge's forward chain. They add up, last until Heal,
// and spare the LAN's own traffic: DHCP, and the lab's SSH to a VM.
const faultChain = `add table bridge faults
add chain bridge faults forward { type filter hook forward priority 0; }
`

// Member is what can be plugged into a LAN: a Host, a VM, or one NIC of a VM.
type Member interface{ ports() []string }

// Lose drops the given share of frames between members, at random, in each direction.
func (lan *LAN) Lose(percent int) {
	lan.lab.t.Helper()
	if percent < 0 || percent > 100 {
		lan.lab.t.Fatalf("lab: cannot lose %d%% of packets", percent)
	}
	if percent > 0 {
		lan.drop("lose packets", fmt.Sprintf("numgen random mod 100 <= %d", percent-1))
	}
}

// DropMulticast filters multicast as some access points do. Broadcast and IPv6
// neighbour discovery still pass, so unicast keeps working.
func (lan *LAN) DropMulticast() {
	lan.lab.t.Helper()
	lan.drop("drop multicast", "meta pkttype multicast meta l4proto != ipv6-icmp")
}

// Partition cuts the given members off from all others, but not from each other.
func (lan *LAN) Partition(side ...Member) {
	lan.lab.t.Helper()
	var ports []string
	for _, member := range side {
		for _, port := range member.ports() {
			ports = append(ports, strconv.Quote(port))
		}
	}
	if len(ports) == 0 {
		return
	}
	set := "{ " + strings.Join(ports, ", ") + " }"
	lan.drop("partition the LAN", "iifname "+set+" oifname != "+set, "iifname != "+set+" oifname "+set)
}

// Heal ends all loss, filtering and partitions. Pulled cables stay out.
func (lan *LAN) Heal() {
	lan.lab.t.Helper()
	lan.nft("heal the LAN", "flush chain bridge faults forward\n")
}

func (lan *LAN) drop(action string, matches ...string) {
	lan.lab.t.Helper()
	var script strings.Builder
	for _, match := range matches {
		fmt.Fprintf(&script, "add rule bridge faults forward %s drop\n", match)
	}
	lan.nft(action, script.String())
}

// nft applies a script as one transaction.
func (lan *LAN) nft(action, script string) {
	lan.lab.t.Helper()
	cmd := lan.Command("nft", "-f", "-")
	cmd.Stdin = strings.NewReader(faultChain + script)
	_, err := output(cmd)
	lan.lab.must(action, err)
}
