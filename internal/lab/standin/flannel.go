//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// controllerUser is who flannel is to the API. A kubelet may not read the other Nodes.
const controllerUser = "system:k3s-controller"

const flannelNetwork = `{"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{"type": "flannel"}]}
`

// localNetwork stands for the add-on that a cluster without flannel has. Pods reach their own node and nothing else.
const localNetwork = `{"cniVersion": "1.0.0", "name": "standin", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.42.%d.0/24", "dataDir": "/run/standin/ipam"}}]}
`

func (a *agent) hasFlannel() bool { return a.shared["flannel-backend"] != "none" }

// podNetwork is containerd's CNI configuration.
func (a *agent) podNetwork() []byte {
	if a.hasFlannel() {
		return []byte(flannelNetwork)
	}
	return fmt.Appendf(nil, localNetwork, a.ips[0].As16()[15])
}

// prepareKernel loads the modules and turns on the forwarding that k3s does. Like k3s, it only warns.
func (a *agent) prepareKernel(ctx context.Context) {
	modules := []string{"-a", "overlay", "nf_conntrack", "br_netfilter"}
	warn(ctx, "load kernel modules", exec.CommandContext(ctx, "modprobe", modules...).Run())
	keys := []string{"ipv4/conf/all/forwarding", "ipv4/conf/default/forwarding", "bridge/bridge-nf-call-iptables"}
	if strings.Contains(a.shared["cluster-cidr"], ":") {
		keys = append(keys, "ipv6/conf/all/forwarding", "ipv6/conf/default/forwarding")
	}
	for _, key := range keys {
		warn(ctx, "set sysctl "+key, os.WriteFile("/proc/sys/net/"+key, []byte("1"), 0o644))
	}
}

// startFlannel runs flannel from the moment that the controller manager has given the Node a range for its pods.
func (a *agent) startFlannel(g *group) error {
	conf := struct {
		Network, IPv6Network   string `json:",omitempty"`
		EnableIPv4, EnableIPv6 bool
		Backend                struct{ Type string }
	}{}
	conf.Backend.Type = a.shared["flannel-backend"]
	for cidr := range strings.SplitSeq(a.shared["cluster-cidr"], ",") {
		if strings.Contains(cidr, ":") {
			conf.IPv6Network, conf.EnableIPv6 = cidr, true
		} else {
			conf.Network, conf.EnableIPv4 = cidr, true
		}
	}
	text, err := json.Marshal(conf)
	file, kubeconfig := a.file("etc/flannel/net-conf.json"), a.file("k3scontroller.kubeconfig")
	if err := errors.Join(err, writeFile(file, text, 0o644),
		writeKubeconfig(kubeconfig, a.url, a.file("server-ca.crt"), a.file("client-k3s-controller"))); err != nil {
		return err
	}
	cmd := a.command(g.ctx, "flanneld", "--kubeconfig="+kubeconfig, "--net-conf="+file,
		"--iface="+cmp.Or(a.cfg.text("flannel-iface"), defaultInterface()),
		"--subnet-file="+a.path("/run/flannel/subnet.env"), "--ipv6-masq="+a.shared["flannel-ipv6-masq"])
	cmd.Env = append(cmd.Env, "NODE_NAME="+a.name)
	g.parts.Go(func() {
		check := func() error { return a.checkPodCIDR(g.ctx) }
		if retry(g.ctx, 2*time.Second, "info", "Waiting to start flannel: ", check) == nil {
			g.spawn(g.ctx, cmd)
		}
	})
	return nil
}

func (a *agent) checkPodCIDR(ctx context.Context) error {
	var own nodeObject
	if err := a.api.get(ctx, nodesPath+"/"+a.name, &own); err != nil || own.Spec.PodCIDR != "" {
		return err
	}
	return errors.New("the node has no PodCIDR")
}

// searchPath has the bundled iptables last, as k3s has, so that the host's own is used where there is one.
func (n *node) searchPath() string {
	dirs := []string{"/usr/sbin:/usr/bin:/sbin:/bin", filepath.Join(n.tools, "aux")}
	if n.cfg.on("prefer-bundled-bin") {
		dirs[0], dirs[1] = dirs[1], dirs[0]
	}
	return strings.Join(append([]string{n.data("data/current/bin"), filepath.Join(n.tools, "bin")}, dirs...), ":")
}

// authorizeController gives flannel the rights that k3s's packaged manifest does.
func (s *server) authorizeController(ctx context.Context) error {
	for kind, body := range map[string]string{
		"clusterroles": `"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},
			{"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]}]`,
		"clusterrolebindings": fmt.Sprintf(`"roleRef": {"kind": "ClusterRole", "name": %q},
			"subjects": [{"kind": "User", "name": %[1]q}]`, controllerUser),
	} {
		object := fmt.Appendf(nil, `{"metadata": {"name": %q}, %s}`, controllerUser, body)
		_, err := s.api.raw(ctx, http.MethodPost, "/apis/rbac.authorization.k8s.io/v1/"+kind, object)
		if err != nil && !refusedWith(err, http.StatusConflict) {
			return err
		}
	}
	return nil
}
