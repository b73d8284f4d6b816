package resolver

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

const services = `{"type":"a(oa{sv})","data":[[["/net/connman/service/ethernet_020000000001_cable",{
"Type":{"type":"s","data":"ethernet"},"Nameservers":{"type":"as","data":["192.0.2.53","fe80::1"]},
"Nameservers.Configuration":{"type":"as","data":[]},"Domains":{"type":"as","data":["lan"]}}]]]}`

// podsGet writes files below root, and returns the resolv.conf that k3s is pointed to, if any.
func podsGet(t *testing.T, root string, files map[string]string) string {
	t.Helper()
	for name, text := range files {
		if _, err := atomicfile.Write(filepath.Join(root, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	busctl := func(context.Context, string, ...string) ([]byte, error) { return []byte(services), nil }
	file, err := ForPods(t.Context(), root, busctl)
	if err != nil {
		t.Fatal(err)
	}
	text, _ := os.ReadFile(filepath.Join(root, file))
	return string(text)
}

func TestPodsGetTheServersBehindAProxy(t *testing.T) {
	const lan, proxy = "nameserver 192.0.2.53\n", "nameserver ::1\nnameserver 127.0.0.1\n"
	for _, c := range []struct{ system, file, text, want string }{
		{lan, "/var/lib/connman/settings", "", ""},
		{proxy, "/run/systemd/resolve/resolv.conf", lan, ""},
		{proxy, "/etc/dnsmasq.conf", "#server=192.0.2.1\n", ""},
		{proxy, "/var/lib/connman/settings", "", lan + "search lan\n"},
		{proxy + lan + "options ndots:2\n", "/etc/hosts", "", lan + "options ndots:2\n"},
		{proxy, "/run/systemd/resolve/resolv.conf", lan + "nameserver fe80::1%2\nsearch lan\n", lan + "search lan\n"},
		{proxy, "/run/NetworkManager/no-stub-resolv.conf", lan, lan},
		{proxy, "/run/resolvconf/interface/eth0.dhclient", lan, lan},
		{proxy, "/run/dhcpcd/hook-state/resolv.conf/eth0.dhcp", lan, lan},
		{"", "/run/systemd/netif/state", "DNS=192.0.2.53 2001:db8::53\n", lan + "nameserver 2001:db8::53\n"},
		{proxy, "/etc/dnsmasq.d/lan.conf", "server=/corp/192.0.2.9\nserver=192.0.2.53\n", lan},
	} {
		got := podsGet(t, t.TempDir(), map[string]string{"/etc/resolv.conf": c.system, c.file: c.text})
		if got != c.want {
			t.Errorf("with %s as %q, pods get %q, want %q", c.file, c.text, got, c.want)
		}
	}
}

func TestTheFileFollowsTheLease(t *testing.T) {
	root := t.TempDir()
	for _, step := range []struct{ system, want string }{
		{"nameserver fe80::1%eth0\nnameserver 192.0.2.1\n", "nameserver 192.0.2.1\n"},
		{"", "nameserver 192.0.2.1\n"},
		{"nameserver 192.0.2.2\n", "nameserver 192.0.2.2\n"},
	} {
		if got := podsGet(t, root, map[string]string{"/etc/resolv.conf": step.system}); got != step.want {
			t.Errorf("with %q, pods get %q", step.system, got)
		}
	}
}
