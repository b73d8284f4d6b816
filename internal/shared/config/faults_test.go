package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

func faultsOf(t *testing.T, err error) []Fault {
	t.Helper()
	faults, ok := errors.AsType[*Faults](err)
	if !ok || hint.ExitCode(err) != 2 {
		t.Fatalf("got %v, want faults with exit status 2", err)
	}
	return faults.List
}

func node(keys string) string { return "nodes: [{match: abcd1234, " + keys + "}]" }

func backups(keys string) string {
	return "storage: {mounts: [{path: /mnt/nas, device: 'nas:/x'}]}\n" +
		"backups: {recipient: age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p, " + keys + "}\n"
}

// Each case has one fault, whose text holds want. The schema refuses it too if shape is set.
var faultCases = []struct {
	text, want string
	shape      bool
}{
	{"", "holds no settings", false},
	{"<!DOCTYPE html>\n<html></html>", "is not a set of", false},
	{"a: 1\n---\nb: 2", ":3: has a second YAML document", false},
	{"version: 2\nshiny: 1", "install a newer", true},
	{"user:\n  name: a\n\tssh-keys: []", ":3: is not valid YAML", false},
	{"version: 1\nuser:\n    name: a\n    ssh-keys: []\n  password-hash: x\njoin: open", ":5: is not valid YAML",
		false},
	{"```yaml\nversion: 1\n```", "Markdown", false},
	{"version:\u00a01\njoin: open", "no-break space", false},
	{"version: 1\n# caf\xe9", ":2: has a control character", false},
	{"join: open\njoin: approve", ":2: join: is already set on line 1", false},
	{"clustr: a", `did you mean "cluster"?`, true},
	{"user:\n  ssh_keys: []", `did you mean "ssh-keys"?`, true},
	{"ssid: attic", "belongs under wifi", true},
	{"user: admin", "indent its keys", true},
	{"cluster: My Lab", "not a cluster name", true},
	{"cluster: [a]", "single value", true},
	{"servers: 2", "majority", true},
	{"backups:", "is empty", false},
	{backups("to: /mnt/nasty"), "on the boot disk", false},
	{backups("to: /mnt/nas/../x"), "on the boot disk", false},
	{backups("to: /mnt/nas, every: 0s"), "out of range", false},
	{backups("to: /mnt/nas, keep: 0"), "would leave no backup", false},
	{backups("to: /mnt/nas") + node("storage: {data: auto}"), "nodes[0].storage.mounts", false},
	{strings.Replace(backups("to: /mnt/nas"), "age1", "AGE-SECRET-KEY-1", 1), "not a public key", false},
	{strings.Replace(backups("to: /mnt/nas"), "}]", ", options: ro}]", 1), "read-only", false},
	{"servers: 7", "1, 3, 5", true},
	{"join: aprove", `"approve"?`, true},
	{"peers: [192.0.2.300]", "neither an address", false},
	{"user: {name: root}", "system account", false},
	{"user: {ssh-keys: ssh-ed25519 AAAA... me}", "damaged", false},
	{"user: {ssh-keys: '-----BEGIN OPENSSH PRIVATE KEY-----'}", "private key", false},
	{"wifi: {ssid: a}", "wifi.country: is missing", true},
	{"wifi: {ssid: a, country: UK}", "GB", false},
	{"wifi: {ssid: “a”, country: GB}", "curly", false},
	{"wifi: {ssid: a, country: GB, hidden: maybe}", "neither true nor false", true},
	{"wifi: {ssid: a, country: GB, password: {env: PROLE_TEST_UNSET}}", "PROLE_TEST_UNSET is not set", false},
	{"wifi: {ssid: a, country: GB, password: {file: absent}}", "cannot read", false},
	{"wifi: {ssid: a, country: GB, password: {vault: x}}", "{file: PATH}", true},
	{"network: {ignore: ['']}", "start of an interface", true},
	{"network: {interface: eth0, ignore: eth}", "covers eth0", false},
	{"kernel-args: systemd.firstboot=no", "first-boot", false},
	{"kernel-args: [quiet resize]", "first-boot", false},
	{"kernel-args: init=/bin/sh", "first boot", false},
	{"kernel-args: cgroup_disable=memory", "controller", false},
	{"kernel-args: ['#quiet']", "not a kernel parameter", false},
	{`kernel-args: a="b`, "not closed", false},
	{"kernel-args: [quiet, systemd.unified_cgroup_hierarchy=0]",
		`:1: kernel-args[1]: "systemd.unified_cgroup_hierarchy=0" asks for cgroup v1`, false},
	{`kernel-args: systemd.unified-cgroup-hierarchy="No"`, "cgroup v1", false},
	{"kernel-args: systemd.legacy_systemd_cgroup_controller", "cgroup v1", false},
	{"kernel-args: SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1", "cgroup v1", false},
	{"kernel-args: cgroup_disable=rdma,pids", "controller", false},
	{"kernel-args: overlayroot=tmpfs", "forget", false},
	{"kernel-args: systemd.volatile", "forget", false},
	{"kernel-args: single", "console", false},
	{"kernel-args: ip=192.0.2.10::192.0.2.1:255.255.255.0::eth0:off", "every machine the same address", false},
	{"kernel-args: smsc95xx.macaddr=02:00:00:00:00:01", "same MAC address", false},
	{"kernel-args: systemd.machine_id=0123456789abcdef0123456789abcdef", "same machine ID", false},
	{`config-txt: "dtparam=pciex1\ncmdline=x"`, "not one line", false},
	{`config-txt: "dtparam=pciex1\rcmdline=x"`, "not one line", false},
	{"config-txt: dtparam pciex1", "not a line of config.txt", false},
	{"config-txt: dtoverlay=" + strings.Repeat("a", 89), "the firmware reads 98", false},
	{"kernel-args: [console=ttyS0,115200]", "put quotes around an item that holds a comma", false},
	{"k3s: {agent: {kubelet-arg+: [feature-gates=A=true,B=true]}}", "follows a comma", false},
	{"k3s: {server: {etcd-arg: [é=a,b]}}", "follows a comma", false},
	{"k3s: {new-keys: shiny, agent: {shiny: [a=1,2]}}", "follows a comma", false},
	{"host: {sysctl: {net.ipv4.ip_local_reserved_ports: 80,443}}", "a value that holds a comma", false},
	{node("labels: {zone: a,b}"), "a value that holds a comma", false},
	{"boards: {rpi4: {files: {path: /etc/machine-id, content: a}}}", "the same identity", false},
	{"config-txt: [dtoverlay=gpio-fan,temp=60000]", "put quotes around an item that holds a comma", false},
	{"config-txt: cmdline=mine.txt", "use kernel-args", false},
	{"config-txt: force_mac_address=02:00:00:00:00:01", "same MAC address", false},
	{"storage: {paths: [srv]}", "absolute", true},
	{"storage: {paths: [/srv/a, /srv/a/]}", "already used", false},
	{"storage: {paths: /srv/../etc}", "part of the system", false},
	{node("storage: {paths: /var/lib}"), "part of the system", false},
	{"storage: {paths: /srv/" + strings.Repeat("a", 56) + "}", "60 bytes", false},
	{"addons: {manifests: {namespace: a}}", "manifests[0].source: is missing", true},
	{"addons: {manifests: {source: ., namespace: A}}", "not a namespace", true},
	{"addons: {manifests: [., {source: .}]}", "already used", false},
	{"packages: [-y]", "package name", true},
	{"timezone: ../../etc/shadow", "time zone", true},
	{"files: [{path: /a}]", "either source or content", false},
	{"files: [{path: a, content: x}]", "absolute", true},
	{"files: [{path: /a, content: x, mode: rw}]", "octal", true},
	{"files: [{path: /etc/x/../prole/node.yaml, content: x}]", "written by prole-image", false},
	{"storage: {data: sda}", "does not name a disk", false},
	{"storage: {mounts: [{path: /a}, {path: /a/}]}", "already used", false},
	{"storage: {mounts: [{path: /a, device: nas}]}", "network source", false},
	{"drain: {timeout: soon}", "duration", true},
	{"drain: {timeout: 0}", "out of range", false},
	{"k3s: {version: v1.36.4}", "+k3s1", true},
	{"k3s: {server: {disabel: a}}", `did you mean "disable"?`, false},
	{"k3s: {agent: {disable: a}}", "servers only", false},
	{"k3s: {server: {disable-agent: true}}", "that of its Node", false},
	{"k3s: {server: {disable-apiserver-lb: true}}", "agents only", false},
	{"k3s: {new-keys: token-file, agent: {token-file: a}}", "set by prole-image", false},
	{"k3s: {server: {data-dir: /mnt}}", "storage.data", false},
	{"k3s: {server: {debug: 3}}", "neither true nor false", true},
	{"k3s: {server: {v: loud}}", "whole number", true},
	{"k3s: {server: {cluster-domain: [a, b]}}", "one value", true},
	{"k3s: {server: {debug+: true}}", "not a list", false},
	{"k3s: {server: {tls-san: a, tls-san+: b}}", "one list", false},
	{"k3s: {server: {flannel-backend: wireguard}}", "wireguard-native", true},
	{"k3s: {server: {etcd-snapshot-schedule-cron: '0 0 * * * *'}}", "five fields", false},
	{"k3s: {server: {cluster-cidr: 10.0.0.0/8}}", "cluster-cidr: the pods' range 10.0.0.0/8 overlaps", false},
	{"k3s: {server: {cluster-dns: 10.9.0.10}}", "outside", false},
	{"k3s: {agent: {node-label: node-role.kubernetes.io/worker=true}}", "reserved", false},
	{"k3s: {agent: {node-taint: a=b}}", "no effect", false},
	{"registries: {configs: {'https://a': {}}}", "registry's host", false},
	{"registries: {mirrors: {a: {endpoint: 'ftp://b'}}}", "URL", false},
	{"registries: {mirrors: {a: {rewrite: {'(': b}}}}", "regular expression", false},
	{`host: {sysctl: {"vm.a\nkernel.b": 1}}`, "name of a sysctl", false},
	{"host: {sysctl: {vm/../../etc/passwd: 1}}", "name of a sysctl", false},
	{"host: {sysctl: {swappiness: 1}}", "name of a sysctl", false},
	{`host: {sysctl: {vm.a: "1\nkernel.b = 2"}}`, "not one line", false},
	{`host: {sysctl: {vm.a: "1\rkernel.b = 2"}}`, "not one line", false},
	{`host: {sysctl: {vm.a: '1\'}}`, "not one line", false},
	{"host: {sysctl: {vm.a: ''}}", "has no value", false},
	{"host: {sysctl: {vm.a: 1, vm/a: 2}}", "already used", false},
	{"host: {sysctl: {net/ipv4/ip_forward: 0}}", "off the network", false},
	{"host: {sysctl: {net.ipv4.ip_forward: false}}", "off the network", false},
	{"host: {sysctl: {net.ipv4.conf.*.forwarding: 0}}", "off the network", false},
	{"host: {sysctl: {net.ipv4.conf.default.forwarding: 0x0}}", "off the network", false},
	{node("kernel-args: [console=ttyS0,115200]"), "put quotes around an item that holds a comma", false},
	{`host: {modules: ["a\nb"]}`, "name of a module", true},
	{"host: {modules: [dummy numdummies=2]}", "modprobe.d", true},
	{"host: {modules: [--remove]}", "name of a module", true},
	{`host: {ntp: ["a.example\nFallbackNTP=b"]}`, "neither an address", false},
	{`host: {ntp: ["fe80::1%a\nb"]}`, "neither an address", false},
	{"host: {ntp: ['192.0.2.1:123']}", "no port", false},
	{"host: {units: [../a.service]}", "name of a unit", true},
	{"host: {units: ['*.service']}", "name of a unit", true},
	{"host: {units: [getty@.service]}", "is a template", false},
	{"host: {units: [k3s]}", "by the node itself", false},
	{"host: {units: [reboot.target]}", "at every boot", false},
	{"host: {ca-certificates: [none.pem]}", "cannot read", false},
	{"boards: {rpi6: {packages: [nano]}}", "boards.rpi6: is not a board", true},
	{"boards: {x86: {config-txt: [a=1]}}", "for a Raspberry Pi", false},
	{"boards: {rpi4: {kernel-args: [init=/bin/sh]}}", "boards.rpi4.kernel-args[0]", false},
	{node("files: [{path: /etc/prole/nodes/1, content: a}]"), "nodes[0].files[0].path", false},
	{node("config-txt: [cmdline=a]"), "nodes[0].config-txt[0]", false},
	{"nodes: [{role: agent}]", "nodes[0].match: is missing", false},
	{"nodes: [{match: 'dc:a6:32:01:02'}]", "not a MAC", false},
	{"nodes: [{match: dc-a6-32-01-02-0g}]", "not a MAC", false},
	{"nodes: [{match: 'dc:a6:32:01:02:03'}, {match: DCA632010203}]", "already used", false},
	{"nodes: [{match: aaaa, role: server}, {match: bbbb, role: server}]", "servers is 1", false},
	{node("role: init"), "server, agent", true},
	{node("address: 192.0.2.10"), "prefix length", false},
	{node("address: 192.0.2.255/24"), "host on a LAN", false},
	{node("address: 10.42.0.5/24"), "for pods or services", false},
	{node("address: 192.0.2.10/24, gateway: 198.51.100.1"), "not another host", false},
	{node("gateway: 192.0.2.1"), "address: is missing", false},
	{node("labels: {k8s.io/a: b}"), "reserved", false},
	{node("labels: {node-role.kubernetes.io/etcd: true}"), "set by k3s", false},
	{node("labels: {a: b c}"), "Kubernetes value", false},
	{node("taints: 'a=b:noschedule'"), "NoSchedule", false},
	{node("k3s: {server: {disable+: a}}"), "equal on all servers", false},
	{node("role: agent, k3s: {server: {debug: true}}"), "no effect", false},
}

func TestFaults(t *testing.T) {
	for _, c := range faultCases {
		_, err := Parse([]byte(c.text), "prole.yaml")
		if err == nil || len(faultsOf(t, err)) != 1 || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s\ngot %v\nwant one fault with %q", c.text, err, c.want)
		}
	}
}

func TestEveryFaultAtOnce(t *testing.T) {
	const text = "nodes:\n  - match: abcd\n    taints:\n      - a\nservers: 4\nwifi:\n  ssid: a\njion: open\n"
	_, err := Parse([]byte(text), "my.yaml")
	var got []string
	for _, f := range faultsOf(t, err) {
		got = append(got, fmt.Sprintf("%s:%d %s", f.File, f.Line, f.Key))
	}
	equal(t, got,
		[]string{"my.yaml:4 nodes[0].taints[0]", "my.yaml:5 servers", "my.yaml:6 wifi.country", "my.yaml:8 jion"})
	data, _ := json.Marshal(Faults{List: faultsOf(t, err)[3:]})
	equal(t, string(data), `{"faults":[{"file":"my.yaml","line":8,"key":"jion",`+
		`"message":"is not a known key","fix":"did you mean \"join\"?"}]}`)
}

func TestFaultsShowNoSecret(t *testing.T) {
	texts := []string{
		"wifi: {ssid: a, country: GB, password: 12345678,hunter2}",
		"wifi: {ssid: a, country: GB, password:hunter2}",
		"k3s: {server: {etcd-s3-secret-key:hunter2}}",
		"k3s: {server: {token: hunter2}}",
		"user: {password-hash: hunter2}",
		"user: {password: hunter2}",
		"user: {ssh-keys: hunter2}",
		"registries: {configs: {a: {auth: {auth: hunter2}}}}",
		"registries: {configs: {a: {auth: 'me:hunter2'}}}",
		"registries: {mirrors: {a: {endpoint: 'ftp://me:hunter2@b'}}}",
	}
	for _, password := range []string{"hunter2", "*hunter2", "!hunter2", "&hunter2", "#hunter2", "{hunter2}",
		"[hunter2]", "@hunter2", `"hunter2`, "hunter2: x"} {
		texts = append(texts, "wifi:\n  ssid: a\n  country: GB\n  password: "+password)
	}
	for _, text := range texts {
		if _, err := Parse([]byte(text), "prole.yaml"); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s\ngot %v", text, err)
		}
	}
}

func TestLimits(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	for want, text := range map[string]string{
		"1 MiB":          strings.Repeat("# padding\n", 110_000),
		"200,000 values": bomb,
		"16 MiB":         "peers: [&a " + strings.Repeat("x", 100_000) + strings.Repeat(", *a", 200) + "]",
		"32 levels":      "peers: " + strings.Repeat("[", 40) + strings.Repeat("]", 40),
		"its own anchor": "user: &a {<<: *a}",
		"flatten":        "peers: " + strings.Repeat("[", 20_000),
	} {
		if _, err := Parse([]byte(text), "prole.yaml"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %.200v, want %q", err, want)
		}
	}
	large := "nodes:\n"
	for i := range 500 {
		large += fmt.Sprintf("  - {match: serial%d, name: n%d, labels: {a: b}}\n", i, i)
	}
	equal(t, len(mustParse(t, large).Nodes), 500)
}
