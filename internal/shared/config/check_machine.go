package config

import (
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// What only one machine can have, by the k3s key and, for a key that passes flags on, by the flag.
var (
	addressFlags = []string{
		"node-ip", "node-external-ip", "advertise-address", "bind-address",
		"kubelet-arg node-ip", "kubelet-arg address", "kubelet-arg healthz-bind-address",
		"kube-proxy-arg bind-address", "kube-proxy-arg healthz-bind-address", "kube-proxy-arg metrics-bind-address",
		"kube-apiserver-arg advertise-address", "kube-apiserver-arg bind-address", "kube-scheduler-arg bind-address",
		"kube-controller-manager-arg bind-address", "kube-controller-arg bind-address",
		"kube-cloud-controller-manager-arg bind-address", "kube-cloud-controller-arg bind-address",
		"etcd-arg listen-client-urls", "etcd-arg listen-client-http-urls", "etcd-arg listen-peer-urls",
		"etcd-arg listen-metrics-urls", "etcd-arg advertise-client-urls", "etcd-arg initial-advertise-peer-urls",
	}
	nameFlags = []string{
		"node-internal-dns", "node-external-dns", "kubelet-arg provider-id", "kube-proxy-arg hostname-override",
		"etcd-arg name", "node-label kubernetes.io/hostname",
	}
)

// machineValue is an address or a name that no two machines can share.
type machineValue struct{ key, flag, what, value string }

// machineValues finds those among the k3s keys of a section.
func machineValues(section string, keys K3sKeys) (found []machineValue) {
	for _, written := range slices.Sorted(maps.Keys(keys)) {
		name := strings.TrimSuffix(written, "+")
		items := keys[written].Items
		if name == "node-label" {
			items = commaItems(items...)
		}
		for _, value := range items {
			flag := name
			if strings.HasSuffix(name, "-arg") || name == "node-label" {
				flag, value = splitFlag(value)
				flag = name + " " + flag
			}
			switch v := (machineValue{child(section, written), flag, "name", value}); {
			case slices.Contains(nameFlags, flag):
				found = append(found, v)
			case slices.Contains(addressFlags, flag) && slices.ContainsFunc(commaItems(value), isOneMachine):
				v.what = "address"
				found = append(found, v)
			}
		}
	}
	return found
}

// isOneMachine is false for an address, alone or with a port or in a URL, that means any machine's own.
func isOneMachine(text string) bool {
	if u, err := url.Parse(text); err == nil && u.Host != "" {
		text = u.Host
	}
	if _, err := netip.ParseAddr(text); err != nil {
		text = (&url.URL{Host: text}).Hostname()
	}
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return text != "" && text != "localhost"
	}
	return !addr.IsUnspecified() && !addr.IsLoopback()
}

// checkMachineValues refuses one machine's address or name where several machines would get it.
func (l *loader) checkMachineValues(c *Config) {
	l.refuseForAll(machineValues("k3s.agent", c.K3s.Agent), "k3s.agent")
	if c.Servers > 1 {
		l.refuseForAll(machineValues("k3s.server", c.K3s.Server), "k3s.server")
	}
	seen := map[string]string{}
	for i, n := range c.Nodes {
		key := item("nodes", i)
		for _, v := range slices.Concat(machineValues(key+".k3s.server", n.K3s.Server),
			machineValues(key+".k3s.agent", n.K3s.Agent)) {
			// Machines behind one router do share an external address.
			if first, ok := seen[v.flag+v.value]; !ok {
				seen[v.flag+v.value] = key
			} else if first != key && !strings.HasPrefix(v.flag, "node-external") {
				l.fault(v.key, fmt.Sprintf("%s is the same for %s on line %d", v.flag, first, l.lines[first]),
					"give each machine its own "+v.what)
			}
		}
	}
	for i, f := range c.Files {
		l.checkMachineFile(item("files", i), f)
	}
	for _, board := range slices.Sorted(maps.Keys(c.Boards)) {
		for i, f := range c.Boards[board].Files {
			l.checkMachineFile(item(child("boards", board)+".files", i), f)
		}
	}
}

func (l *loader) refuseForAll(values []machineValue, section string) {
	for _, v := range values {
		l.fault(v.key, v.flag+" "+everyMachine+v.what,
			"remove it, and each node finds its own; or set it for one machine, under `nodes` in "+section)
	}
}

// checkMachineFile refuses an extra file that holds what is one machine's.
func (l *loader) checkMachineFile(key string, f File) {
	switch {
	case f.Path == "/etc/machine-id", f.Path == "/var/lib/dbus/machine-id", f.Path == "/etc/rancher/node/password":
		l.fault(key+".path", quote(f.Path)+" "+everyMachine+"identity", "remove it; each node makes its own")
	case f.Path == "/etc/rancher/k3s/config.yaml":
		l.fault(key+".path", quote(f.Path)+" is written by prole-image", "put its keys under k3s.server and k3s.agent")
	case path.Dir(f.Path) == "/etc/rancher/k3s/config.yaml.d":
		data := []byte(f.Content)
		if f.Source != "" {
			data, _ = text.ReadLimited(f.Source, maxFileSize) // the build reports a file that it cannot copy
		}
		// What is not a set of keys is for k3s to check.
		var keys K3sKeys
		if docs, _ := yamldoc.Read(text.Plain(data)); len(docs) > 0 && docs[0].Decode(&keys) == nil {
			values := machineValues("", keys)
			for i := range values {
				values[i].key = key
			}
			l.refuseForAll(values, "k3s.server or k3s.agent")
			l.checkEtcdDirs(key, keys)
			for _, name := range []string{"data-dir", "node-name"} {
				if _, ok := keys[name]; ok {
					l.fault(key, name+" is set by prole-image", ownedKey(name))
				}
			}
		}
	}
}
