package config

import (
	"slices"
	"strings"
)

// k3sType is the type of a k3s flag.
type k3sType int

const (
	k3sString k3sType = iota
	k3sList
	k3sBool
	k3sInt
	k3sDuration
)

// k3sGroup is the keys that have one type and suit the same roles.
type k3sGroup struct {
	// only is the one role that takes these keys; empty if both do.
	only  Role
	kind  k3sType
	names string
}

func (g k3sGroup) suits(role Role) bool { return g.only == "" || g.only == role }

// k3sGroups lists the flags of k3s up to v1.37, less those that ownedKey names.
var k3sGroups = [...]k3sGroup{
	{"", k3sString, `log vmodule bind-address resolv-conf flannel-iface flannel-conf flannel-cni-conf vpn-auth
		vpn-auth-file pause-image snapshotter default-runtime container-runtime-endpoint image-service-endpoint
		image-credential-provider-bin-dir image-credential-provider-config`},
	{"", k3sList, `node-ip node-external-ip node-internal-dns node-external-dns node-label node-taint kubelet-arg
		kube-proxy-arg airgap-extra-registry`},
	{"", k3sBool, `debug alsologtostderr selinux protect-kernel-defaults prefer-bundled-bin docker rootless
		enable-pprof disable-default-registry-endpoint nonroot-devices`},
	{"", k3sInt, `v lb-server-port`},
	{RoleAgent, k3sBool, `disable-apiserver-lb`},
	{RoleServer, k3sString, `advertise-address cluster-domain service-node-port-range flannel-backend
		egress-selector-mode servicelb-namespace write-kubeconfig-mode write-kubeconfig-group write-kubeconfig-name
		helm-job-image default-local-storage-path system-default-registry datastore-endpoint datastore-cafile
		datastore-certfile datastore-keyfile etcd-snapshot-name etcd-snapshot-schedule-cron etcd-snapshot-dir
		etcd-s3-endpoint etcd-s3-endpoint-ca etcd-s3-access-key etcd-s3-secret-key etcd-s3-bucket etcd-s3-region
		etcd-s3-folder etcd-s3-proxy etcd-s3-config-secret etcd-s3-session-token etcd-s3-bucket-lookup-type
		secrets-encryption-provider`},
	{RoleServer, k3sList, `tls-san cluster-cidr service-cidr cluster-dns disable etcd-arg kube-apiserver-arg
		kube-scheduler-arg kube-controller-manager-arg kube-cloud-controller-manager-arg kube-controller-arg
		kube-cloud-controller-arg helm-controller-arg`},
	{RoleServer, k3sBool, `tls-san-security flannel-ipv6-masq flannel-external-ip secrets-encryption
		embedded-registry supervisor-metrics disable-scheduler disable-cloud-controller disable-kube-proxy
		disable-network-policy disable-helm-controller etcd-expose-metrics etcd-disable-snapshots
		etcd-snapshot-compress etcd-s3 etcd-s3-skip-ssl-verify etcd-s3-insecure disable-controller-manager`},
	{RoleServer, k3sInt, `advertise-port etcd-snapshot-retention etcd-s3-retention`},
	{RoleServer, k3sDuration, `etcd-s3-timeout etcd-snapshot-reconcile-interval`},
}

func k3sGroupOf(name string) (k3sGroup, bool) {
	for _, g := range k3sGroups {
		if slices.Contains(strings.Fields(g.names), name) {
			return g, true
		}
	}
	return k3sGroup{}, false
}

func k3sKeysFor(role Role) []string {
	var keys []string
	for _, g := range k3sGroups {
		if g.suits(role) {
			keys = append(keys, strings.Fields(g.names)...)
		}
	}
	return keys
}

// k3sChoices returns the values that a key may have, or nil if it is free.
func k3sChoices(name string) []string {
	switch name {
	case "flannel-backend":
		return []string{"vxlan", "host-gw", "wireguard-native", "none"}
	case "egress-selector-mode":
		return []string{"agent", "cluster", "pod", "disabled"}
	}
	return nil
}

// ownedKey returns what to do instead of setting a key that the node sets
// itself or depends on. It returns "" for any other key.
func ownedKey(name string) string {
	switch {
	case strings.HasPrefix(name, "token"), strings.HasPrefix(name, "agent-token"):
		return "remove it; nodes get their tokens when they enrol"
	case strings.HasPrefix(name, "cluster-reset"):
		return "remove it; in a config it would reset the cluster at every start"
	}
	switch name {
	case "server":
		return "remove it; nodes find their servers, with `peers` where multicast does not reach"
	case "cluster-init":
		return "set `servers` to 3 or 5 for embedded etcd"
	case "data-dir":
		return "choose the disk with storage.data"
	case "node-name", "with-node-id":
		return "name a machine under `nodes`"
	case "private-registry":
		return "put that file's content under `registries`"
	case "disable-agent", "disable-apiserver", "disable-etcd":
		return "remove it; every server is a whole one, whose health is that of its Node. A taint keeps pods off it"
	case "config", "https-listen-port", "supervisor-port", "write-kubeconfig":
		return "remove it; nodes rely on k3s's default"
	}
	return ""
}

// IsSharedKey reports whether a k3s key, with or without its +, must be equal on all servers.
func IsSharedKey(key string) bool {
	return slices.Contains([]string{
		"cluster-cidr", "service-cidr", "cluster-dns", "cluster-domain", "disable", "disable-cloud-controller",
		"disable-helm-controller", "disable-kube-proxy", "disable-network-policy", "egress-selector-mode",
		"embedded-registry", "flannel-backend", "flannel-external-ip", "flannel-ipv6-masq", "secrets-encryption",
		"secrets-encryption-provider", "supervisor-metrics",
	}, strings.TrimSuffix(key, "+"))
}

// IsListKey reports whether k3s collects the values of a key that is given more than once.
func IsListKey(key string) bool {
	g, _ := k3sGroupOf(key)
	return g.kind == k3sList
}
