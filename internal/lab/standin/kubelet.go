//go:build linux

package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const containerdConfig = `version = 2
root = %q
state = "/run/k3s/containerd"
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs", "io.containerd.internal.v1.opt"]
[grpc]
  address = %q
[timeouts]
  "io.containerd.timeout.shim.cleanup" = "60s"
  "io.containerd.timeout.shim.load" = "60s"
  "io.containerd.timeout.task.state" = "60s"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %q
  disable_apparmor = true
  stats_collect_period = 60
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = %q
  conf_dir = %q
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = true
`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: false}, x509: {clientCAFile: %q}}
tlsCertFile: %q
tlsPrivateKeyFile: %q
clusterDNS: [%s]
clusterDomain: %q
containerRuntimeEndpoint: unix://` + containerdSocket + `
cgroupDriver: systemd
failSwapOn: false
evictionHard: {imagefs.available: 5%%, nodefs.available: 5%%}
resolvConf: %q
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
runtimeRequestTimeout: 10m
featureGates: {DynamicResourceAllocation: false}
`

// startKubelet runs the real containerd and kubelet. They end with this
// process, while shims and containers live on.
func (a *agent) startKubelet(g *group, resolvConf string) error {
	// A kubelet takes over the machine's cgroups, mounts and sysctls.
	if vendor, _ := os.ReadFile("/sys/class/dmi/id/sys_vendor"); strings.TrimSpace(string(vendor)) != "QEMU" {
		return errors.New("the stand-in starts a kubelet only in a QEMU guest")
	}
	a.prepareKernel(g.ctx)
	if err := a.startContainerd(g); err != nil {
		return err
	}
	if err := a.importImages(g.ctx); err != nil {
		return err
	}
	dropIns := a.file("etc/kubelet.conf.d")
	if err := writeFile(filepath.Join(dropIns, "00-k3s-defaults.conf"), fmt.Appendf(nil, kubeletConfig,
		a.file("client-ca.crt"), a.file("serving-kubelet.crt"), a.file("serving-kubelet.key"),
		a.shared["cluster-dns"], a.shared["cluster-domain"], resolvConf), 0o600); err != nil {
		return err
	}
	args := []string{
		"--config-dir=" + dropIns, "--kubeconfig=" + a.file("kubelet.kubeconfig"), "--read-only-port=0",
		"--hostname-override=" + a.name, "--node-ip=" + a.joinedIPs(), "--node-labels=" + a.cfg.text("node-label"),
		"--housekeeping-interval=60s",
	}
	if len(a.taints) > 0 {
		args = append(args, "--register-with-taints="+a.cfg.text("node-taint"))
	}
	g.spawn(g.ctx, a.command(g.ctx, "kubelet", append(args, a.cfg.extraArgs("kubelet-arg")...)...))
	return nil
}

func (a *agent) startContainerd(g *group) error {
	root, config, networks := a.file("containerd"), a.file("etc/containerd/config.toml"), a.file("etc/cni/net.d")
	if err := errors.Join(
		os.MkdirAll(root, 0o711),
		writeFile(config, fmt.Appendf(nil, containerdConfig, root, containerdSocket, pauseImage,
			filepath.Join(a.tools, "cni"), networks), 0o600),
		writeFile(filepath.Join(networks, "10-standin.conflist"), a.podNetwork(), 0o644),
	); err != nil {
		return err
	}
	log, err := os.OpenFile(filepath.Join(root, "containerd.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	cmd := a.command(g.ctx, "containerd", "--config", config)
	cmd.Stderr = log
	g.spawn(g.ctx, cmd)
	return retry(g.ctx, time.Second, "info", "Waiting for containerd startup: ", func() error {
		conn, err := net.Dial("unix", containerdSocket)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
