package config

import (
	"strings"
	"testing"
)

func TestOneMachinesValueIsRefusedForARole(t *testing.T) {
	for role, settings := range map[string][]string{
		"server": {
			"node-ip: 192.0.2.10", "node-ip+: ['2001:db8::1']", "node-external-ip: 192.0.2.10",
			"bind-address: 192.0.2.10",
			"advertise-address: 192.0.2.10", "kube-apiserver-arg: [advertise-address=192.0.2.10]",
			"etcd-arg: ['listen-metrics-urls=http://127.0.0.1:2381,http://192.0.2.10:2381']", "etcd-arg: name=one",
		},
		"agent": {
			"node-ip: 192.0.2.10", "node-external-dns: pi1.example.com",
			"kubelet-arg: [max-pods=50, --node_ip=192.0.2.10]",
			"kubelet-arg+: provider-id=metal://1", "kube-proxy-arg: 'metrics-bind-address=192.0.2.10:10249'",
			"node-label: a=b,kubernetes.io/hostname=pi1",
		},
	} {
		for _, setting := range settings {
			_, err := Parse([]byte("servers: 3\nk3s:\n  "+role+":\n    "+setting), "prole.yaml")
			if f := faultsOf(t, err); len(f) != 1 || f[0].Line != 4 || !strings.Contains(f[0].Fix, "under `nodes`") {
				t.Errorf("%s for every %s: %v", setting, role, err)
			}
			mustParse(t, "servers: 3\nnodes:\n- match: abcd\n  k3s:\n    "+role+":\n      "+setting)
		}
	}
	for text, want := range map[string]string{
		node("k3s: {agent: {kubelet-arg: hostname-override=a}}"): "name a machine under `nodes`",
		"files: {path: /etc/machine-id, content: a}":             "same identity",

		"files: {path: /etc/rancher/k3s/config.yaml.d/a.yaml, content: 'node-ip: 192.0.2.10'}": "" +
			"files[0]: node-ip would",
		"files: {path: /etc/rancher/k3s/config.yaml.d/a.yaml, content: 'data-dir: /opt/k3s'}": "storage.data",
		"files: {path: /etc/rancher/k3s/config.yaml.d/a.yaml, content: 'node-name: pi'}":      "under `nodes`",
		"files: {path: /etc/rancher/k3s/config.yaml, content: 'secrets-encryption: true'}":    "k3s.server",
		"nodes: [&a {match: aaaa, k3s: {agent: {node-ip: 192.0.2.10}}}, {<<: *a, match: bbbb}]": "" +
			"the same for nodes[0]",
	} {
		if _, err := Parse([]byte(text), "prole.yaml"); len(faultsOf(t, err)) != 1 ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngot %v\nwant %q", text, err, want)
		}
	}
}

func TestEtcdStaysWhereK3sLooksForIt(t *testing.T) {
	for _, text := range []string{
		"k3s: {server: {etcd-arg: [quota-backend-bytes=1, wal-dir=/wal]}}",
		node("k3s: {server: {etcd-arg+: --data-dir=/etcd}}"),
		"files: {path: /etc/rancher/k3s/config.yaml.d/a.yaml, content: 'etcd-arg: [--wal-dir=/wal]'}",
	} {
		_, err := Parse([]byte(text), "prole.yaml")
		if len(faultsOf(t, err)) != 1 || !strings.Contains(err.Error(), "-dir, but k3s looks for etcd's files") {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestWhatSuitsEveryMachineIsAcceptedForARole(t *testing.T) {
	mustParse(t, "k3s: {server: {node-ip: 192.0.2.10}}") // there is only one server
	mustParse(t, `servers: 3
k3s:
  server:
    bind-address: 0.0.0.0
    tls-san: 192.0.2.10
    kube-controller-manager-arg: bind-address=0.0.0.0
    etcd-arg: ["listen-metrics-urls=http://0.0.0.0:2381,http://localhost:2382,http://[::1]:2381"]
  agent:
    kubelet-arg: ["node-ip=::", cluster-dns=169.254.20.10]
    kube-proxy-arg: ["metrics-bind-address=0.0.0.0:10249", "healthz-bind-address=[::]:10256"]`)
}
