//go:build linux

package main

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
)

const configFile = "/etc/rancher/k3s/config.yaml"

func hostWith(t *testing.T, files map[string]string) host {
	t.Helper()
	h := host{root: t.TempDir()}
	for path, text := range files {
		must(t, writeFile(h.path(path), []byte(text), 0o600))
	}
	return h
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks for an error that contains text, or with "" for none.
func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %q", err, text)
	}
}

func TestConfigMerging(t *testing.T) {
	h := hostWith(t, map[string]string{
		configFile: "tls-san: a\ndisable: [x]\nnode-name: file\nwrite-kubeconfig-mode: 0644\n" +
			"cluster-init: yes\n",
		configFile + ".d/1.yaml": "tls-san+: [b]\ndisable+: [w]\n",
		configFile + ".d/2.yml":  "disable: [z]\n",
		configFile + ".d/3.conf": "disable: [ignored]\n",
	})
	cfg, err := loadConfig(h, true, []string{"--tls-san=c", "--node-name", "argument"})
	must(t, err)
	for name, want := range map[string]string{
		"tls-san": "a,b,c", "disable": "z", "node-name": "argument", "write-kubeconfig-mode": "420",
		"cluster-init": "true", "cluster-cidr": "10.42.0.0/16",
	} {
		if got := cfg.text(name); got != want {
			t.Errorf("%s = %q, want %q", name, got, want)
		}
	}
}

func TestSettingsThatStopANode(t *testing.T) {
	for _, c := range []struct {
		server                   bool
		config, registries, want string
	}{
		{config: "tokne: x", want: "flag provided but not defined: -tokne"},
		{config: "tls-san: x", want: "flag provided but not defined: -tls-san"},
		{config: "tokne: x", server: true},
		{config: "debug: perhaps", want: "invalid boolean value"},
		{config: "disable-etcd: true", server: true, want: "does not imitate"},
		{config: "node-label: [node-role.kubernetes.io/worker=true]",
			want: "unknown 'kubernetes.io' or 'k8s.io' labels"},
		{config: "node-label: [k8s.io/a=b]", want: "unknown 'kubernetes.io' or 'k8s.io' labels"},
		{config: "node-label: [a.node.kubernetes.io/a=b, topology.kubernetes.io/zone=z, notk8s.io/a=b]"},
		{config: "node-taint: [a=b]", want: "invalid taint spec"},
		{config: "flannel-iface: absent0", want: "unable to find interface"},
		{registries: "mirrors: {docker.io: {endpoint: one}}", want: "registries.yaml"},
		{registries: "mirrors: {docker.io: {endpoint: [one]}}"},
	} {
		t.Run(c.config+c.registries, func(t *testing.T) {
			h := hostWith(t, map[string]string{configFile: c.config, "/etc/rancher/k3s/registries.yaml": c.registries})
			cfg, err := loadConfig(h, c.server, []string{"--node-ip=192.0.2.1"})
			if err == nil {
				_, err = newNode(h, cfg)
			}
			wantError(t, err, c.want)
		})
	}
}

func TestHostChecks(t *testing.T) {
	const controllers = "/sys/fs/cgroup/cgroup.controllers"
	wantError(t, hostWith(t, map[string]string{controllers: "cpuset cpu io memory\n"}).checkCgroups(), "")
	wantError(t, hostWith(t, map[string]string{controllers: "cpuset cpu io\n"}).checkCgroups(),
		"failed to find memory cgroup (v2)")
	wantError(t, hostWith(t, map[string]string{controllers: "cpuset memory\n"}).checkCgroups(),
		"failed to find cpu cgroup (v2)")
	wantError(t, checkClock(time.Unix(1000, 0)), "server time isn't set properly")
	if got := (host{root: "/r"}).path("/a", "../../b"); got != "/r/b" {
		t.Errorf("a path left the root: %s", got)
	}
}

func TestChooseStore(t *testing.T) {
	const data, url = "/var/lib/rancher/k3s/", "server: https://192.0.2.1:6443\n"
	wal := data + etcdDir + "/member/wal/0.wal"
	for _, c := range []struct {
		config string
		files  []string
		want   storeKind
	}{
		{"", nil, loneStore},
		{url, nil, loneStore},
		{url + "token: t", nil, joinedEtcd},
		{url + "token: t\ncluster-init: true", nil, joinedEtcd},
		{"cluster-init: true", nil, newEtcd},
		{"cluster-init: true", []string{data + stateDB}, migratedEtcd},
		{"", []string{data + etcdDir + "/name"}, loneStore},
		{"", []string{wal}, resumedEtcd},
		{url + "token: t", []string{wal, data + etcdDir + "/tombstone"}, joinedEtcd},
	} {
		t.Run(fmt.Sprint(c.config, len(c.files)), func(t *testing.T) {
			files := map[string]string{configFile: c.config}
			for _, name := range c.files {
				files[name] = ""
			}
			h := hostWith(t, files)
			cfg, err := loadConfig(h, true, nil)
			must(t, err)
			s := &server{node: &node{host: h, cfg: cfg, ips: []netip.Addr{netip.MustParseAddr("192.0.2.2")}}}
			must(t, s.readSettings(t.Context()))
			if s.store != c.want {
				t.Errorf("store = %d, want %d", s.store, c.want)
			}
		})
	}
}
