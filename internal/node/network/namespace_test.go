//go:build linux

package network

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// namespace is a new network namespace, which the test's goroutine is inside.
type namespace struct {
	*testing.T
	tool string
}

// enter makes a namespace with a cabled link for each name.
func enter(t *testing.T, links ...string) namespace {
	labtest.Root(t)
	ns := namespace{t, labtest.Tool(t, "ip")}
	runtime.LockOSThread() // never unlocked, so the thread and its namespace end with the test
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		labtest.Lacking(t, "network namespaces")
	}
	ns.ip("link set lo up")
	for _, name := range links {
		ns.ip("link add "+name+" type veth peer name veth-"+name, "link set veth-"+name+" up", "link set "+name+" up")
	}
	return ns
}

func (ns namespace) ip(commands ...string) string {
	ns.Helper()
	cmd := exec.Command(ns.tool, "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n"))
	out, err := cmd.CombinedOutput()
	if err != nil {
		ns.Fatalf("ip %q: %v\n%s", commands, err, out)
	}
	return string(out)
}

// settle checks that one pass is enough, and that it takes no route away from others.
func (ns namespace) settle(name string, wantChange bool, ignore ...string) {
	ns.Helper()
	link, err := Choose(config.Network{Interface: name}, netip.Addr{}, true)
	if err != nil {
		ns.Fatal(err)
	}
	before := ns.ip("route show")
	for _, want := range []bool{wantChange, false} {
		if changed, err := Settle(link, ignore); err != nil || changed != want {
			ns.Fatalf("Settle(%s) = %v, %v; want %v\n%s", name, changed, err, want, ns.ip("route show table all"))
		}
	}
	after := ns.ip("route show")
	for line := range strings.Lines(before) {
		if !strings.Contains(line, "proto 112") && !strings.Contains(after, line) {
			ns.Errorf("lost the route %s", line)
		}
	}
}

// routes asks the kernel which way it would send.
func (ns namespace) routes(want string, to ...string) {
	ns.Helper()
	for _, addr := range to {
		if got := ns.ip("route get " + addr); !strings.Contains(got, want) {
			ns.Errorf("got %swant %q\n%s", got, want, ns.ip("route show"))
		}
	}
}

func TestChooseOnRealLinks(t *testing.T) {
	ns := enter(t, "lan0", "lan1", "cni0", "zt0", "dead0")
	expect := func(cfg config.Network, want string, fallback bool, result string) {
		t.Helper()
		addr, _ := netip.ParseAddr(want)
		cfg.Ignore = []string{"zt"}
		link, err := Choose(cfg, addr, fallback)
		got := link.Name + " " + link.Addr.String()
		if err != nil {
			got = string(reason.Of(err).Code)
		}
		equal(t, got, result)
	}
	ns.ip("addr add 10.42.0.1/24 dev cni0", "addr add 10.9.0.1/24 dev zt0", "addr add 192.0.2.99/32 dev lan0",
		"addr add 203.0.113.1/24 dev dead0", "link set veth-dead0 down")
	expect(config.Network{}, "", true, "no-network")
	ns.ip("addr add 169.254.7.7/16 dev lan0")
	expect(config.Network{}, "169.254.7.7", false, "no-network")
	expect(config.Network{}, "", true, "lan0 169.254.7.7/16")
	ns.ip("addr add 2001:db8::5/64 dev lan1 nodad")
	expect(config.Network{}, "", false, "no-network")
	expect(config.Network{}, "", true, "lan1 2001:db8::5/64")
	expect(config.Network{}, "2001:db8::5", false, "lan1 2001:db8::5/64")
	ns.ip("addr add 198.51.100.5/24 dev lan1",
		"addr add 192.0.2.5/24 dev lan0 valid_lft 600 preferred_lft 600", "addr add 192.0.2.6/24 dev lan0")
	expect(config.Network{}, "169.254.7.7", true, "lan0 192.0.2.5/24")
	expect(config.Network{}, "192.0.2.99", false, "lan0 192.0.2.5/24")
	expect(config.Network{}, "192.0.2.6", false, "lan0 192.0.2.6/24")
	expect(config.Network{}, "198.51.100.5", false, "lan1 198.51.100.5/24")
	expect(config.Network{Interface: "lan1"}, "192.0.2.5", false, "lan1 198.51.100.5/24")
	expect(config.Network{Interface: "dead0"}, "", true, "interface-missing")
	expect(config.Network{Interface: "wifi"}, "", true, "interface-missing")

	links, err := Usable([]string{"zt"})
	if err != nil || len(links) != 2 {
		t.Fatalf("got %v, %v", links, err)
	}
	equal(t, []bool{links[0].Static, links[1].Static}, []bool{false, true})
	if shown := ns.ip("link show lan0"); !strings.Contains(shown, "link/ether "+links[0].MAC.String()+" ") {
		t.Errorf("%v is not %s", links[0], shown)
	}
}

func TestFreeAsksTheOtherMachines(t *testing.T) {
	ns := enter(t, "lan0")
	other := fmt.Sprint("prole-free-", os.Getpid())
	ns.ip("netns add "+other, "link set veth-lan0 netns "+other)
	defer ns.ip("netns del " + other)
	free := func(addr string) (bool, error) {
		return Free(t.Context(), Link{Name: "lan0"}, netip.MustParseAddr(addr), 200*time.Millisecond)
	}
	expect := func(addr string, want bool) {
		t.Helper()
		if got, err := free(addr); got != want || err != nil {
			t.Errorf("%s is free: %v, %v; want %v", addr, got, err, want)
		}
	}
	awaitCarrier := func(want bool) {
		t.Helper()
		for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
			if _, err := free("192.0.2.9"); reason.Is(err, reason.NoNetwork) != want {
				return
			} else if time.Since(start) > time.Minute {
				t.Fatalf("got %v", err)
			}
		}
	}
	awaitCarrier(false)
	for _, command := range []string{"addr add 192.0.2.5/24 dev veth-lan0", "link set veth-lan0 up"} {
		if out, err := exec.Command(ns.tool, strings.Fields("-n "+other+" "+command)...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	awaitCarrier(true)
	expect("192.0.2.5", false)
	expect("192.0.2.6", true)
	ns.ip("addr add 192.0.2.5/24 dev lan0", "addr add 192.0.2.6/24 dev lan0")
	expect("192.0.2.5", false)
	expect("192.0.2.6", true)
}

func TestSettleByMetric(t *testing.T) {
	ns := enter(t, "lan0", "lan1")
	ns.ip("addr add 192.0.2.5/24 dev lan0", "addr add 198.51.100.5/24 dev lan1",
		"route add default via 192.0.2.1 metric 100", "route add default via 198.51.100.1 metric 600")
	ns.settle("lan0", false)
	ns.settle("lan1", false, "lan0")
	ns.settle("lan1", true)
	ns.routes("via 198.51.100.1 dev lan1", "203.0.113.9")
	ns.ip("route replace default via 198.51.100.2 metric 600")
	ns.settle("lan1", true)
	ns.routes("via 198.51.100.2 dev lan1", "203.0.113.9")
	ns.settle("lan0", true)
	ns.routes("dev lan0", "203.0.113.9")
	equal(t, ns.ip("route show proto 112"), "")
}

func TestSettleAgainstMetricZero(t *testing.T) {
	ns := enter(t, "lan0", "lan1")
	ns.ip("addr add 192.0.2.5/24 dev lan0", "addr add 198.51.100.5/24 dev lan1", "route add default via 192.0.2.1")
	ns.settle("lan1", false) // it has no router, so lan0 keeps the way out
	ns.ip("route add 198.51.100.1 dev lan1")
	ns.settle("lan1", true)
	ns.routes("via 198.51.100.1 dev lan1", "100.64.0.9", "203.0.113.9")
	ns.routes("dev lan0", "192.0.2.9")
	ns.ip("addr flush dev lan1")
	ns.routes("dev lan0", "203.0.113.9")
}

func TestSettleOnOneSubnet(t *testing.T) {
	for _, metric := range []string{"0", "100"} {
		t.Run("metric "+metric, func(t *testing.T) {
			ns := enter(t, "lan0", "lan1")
			ns.ip("addr add 192.0.2.5/24 dev lan0 metric "+metric, "addr add 192.0.2.6/24 dev lan1 metric "+metric,
				"route add default via 192.0.2.1 dev lan0 metric "+metric)
			ns.settle("lan1", true)
			ns.routes("dev lan1 src 192.0.2.6", "192.0.2.9", "192.0.2.200", "203.0.113.9")
			equal(t, readText("/proc/sys/net/ipv4/conf/lan0/arp_ignore"), "1")
			ns.settle("lan0", true)
			ns.routes("dev lan0 src 192.0.2.5", "192.0.2.9", "192.0.2.200", "203.0.113.9")
		})
	}
}

func TestSettleWithoutRouter(t *testing.T) {
	ns := enter(t, "lan0")
	ns.ip("addr add 192.0.2.5/24 dev lan0")
	ns.settle("lan0", true)
	ns.routes("dev lan0 src 192.0.2.5", "10.43.0.1")
	ns.ip("route add default via 192.0.2.1 metric 20100")
	ns.routes("via 192.0.2.1", "10.43.0.1")
	ns.settle("lan0", true)
	equal(t, ns.ip("route show proto 112"), "")
}

func TestSettleIPv6(t *testing.T) {
	ns := enter(t, "lan0", "lan1")
	ns.ip("addr add 2001:db8::5/64 dev lan0 nodad", "addr add 2001:db8:1::5/64 dev lan1 nodad")
	ns.settle("lan1", true)
	ns.routes("dev lan1", "2001:db8:9::1")
	ns.ip("route add default via fe80::1 dev lan0 metric 1", "route add default via fe80::2 dev lan1 metric 600")
	ns.settle("lan1", true)
	ns.routes("via fe80::2 dev lan1", "2001:db8:9::1", "fd00::1")
}

func TestWatch(t *testing.T) {
	ns := enter(t)
	for _, change := range []string{
		"addr add 192.0.2.5/24 dev lo", "route add 198.51.100.0/24 dev lo", "link set lo mtu 9000",
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		seen, changed := context.WithCancel(t.Context())
		if err := Watch(ctx, changed); err != nil {
			t.Fatal(err)
		}
		ns.ip(change)
		select {
		case <-seen.Done():
		case <-ctx.Done():
			t.Errorf("no signal after %s", change)
		}
		cancel()
	}
}
