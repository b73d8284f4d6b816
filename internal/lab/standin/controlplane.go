//go:build linux

package main

import (
	"cmp"
	"context"
	"strings"
	"time"
)

// unusedFeatures is given to every component, to match the API groups left out.
const unusedFeatures = "--feature-gates=DynamicResourceAllocation=false"

var controllers = strings.Fields(`deployment-controller replicaset-controller daemonset-controller
	serviceaccount-controller root-ca-certificate-publisher-controller disruption-controller
	node-lifecycle-controller taint-eviction-controller garbage-collector-controller
	pod-garbage-collector-controller namespace-controller token-cleaner-controller node-ipam-controller`)

// startControlPlane returns once the API server is ready.
func (s *server) startControlPlane(g *group) error {
	err := writeKubeconfig(s.controllerKubeconfig(), s.api.url, s.tls("server-ca.crt"), s.tls("client-supervisor"))
	if err != nil {
		return err
	}
	g.spawn(g.ctx, s.command(g.ctx, "kube-apiserver", s.apiserverArgs()...))
	if err := retry(g.ctx, time.Second, "info", "Waiting for API server to become available: ", func() error {
		if err := s.api.get(g.ctx, "/readyz", nil); err != nil {
			return err
		}
		return s.authorizeController(g.ctx)
	}); err != nil {
		return err
	}
	s.ready.Store(true)
	known := map[string]nodeObject{}
	g.every(time.Second, func() {
		if err := s.followNodes(g.ctx, known); err != nil && g.ctx.Err() == nil {
			logf("warning", "Failed to watch nodes: %v", err)
		}
	})
	g.every(time.Minute, func() { warn(g.ctx, "sweep node passwords", s.sweepPasswords(g.ctx)) })
	if s.store == loneStore {
		s.startControllers(g.ctx, g)
	} else {
		s.followLeadership(g)
	}
	return nil
}

// warn logs the failure of something that is tried again later.
func warn(ctx context.Context, action string, err error) {
	if err != nil && ctx.Err() == nil {
		logf("warning", "Failed to %s: %v", action, err)
	}
}

func (s *server) controllerKubeconfig() string { return s.data("server/cred/supervisor.kubeconfig") }

func (s *server) apiserverArgs() []string {
	args := []string{
		"--bind-address=127.0.0.1", "--secure-port=" + s.apiPort(), "--cert-dir=" + s.tls("temporary-certs"),
		"--advertise-address=" + cmp.Or(s.cfg.text("advertise-address"), s.ips[0].String()),
		"--tls-cert-file=" + s.tls("serving-kube-apiserver.crt"),
		"--tls-private-key-file=" + s.tls("serving-kube-apiserver.key"),
		"--etcd-servers=" + s.store.clientURL(),
		"--service-cluster-ip-range=" + s.cfg.text("service-cidr"),
		"--service-node-port-range=" + s.cfg.text("service-node-port-range"),

		"--anonymous-auth=false", "--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction",
		"--enable-bootstrap-token-auth", "--allow-privileged", "--client-ca-file=" + s.tls("client-ca.crt"),
		"--requestheader-client-ca-file=" + s.tls("request-header-ca.crt"),
		"--requestheader-allowed-names=system:auth-proxy",
		"--requestheader-username-headers=" + userHeader, "--requestheader-group-headers=" + groupHeader,
		"--service-account-issuer=https://kubernetes.default.svc." + s.cfg.text("cluster-domain"),
		"--service-account-key-file=" + s.tls("service.key"),
		"--service-account-signing-key-file=" + s.tls("service.key"),
		"--kubelet-certificate-authority=" + s.tls("server-ca.crt"), "--kubelet-preferred-address-types=InternalIP",
		"--kubelet-client-certificate=" + s.tls("client-supervisor.crt"),
		"--kubelet-client-key=" + s.tls("client-supervisor.key"),

		// The rest is for slow, shared processors.
		"--runtime-config=autoscaling/v1=false,autoscaling/v2=false,resource.k8s.io/v1=false," +
			"flowcontrol.apiserver.k8s.io/v1=false",
		unusedFeatures + ",APIServerIdentity=false", "--disable-admission-plugins=MutatingAdmissionPolicy",
		"--enable-priority-and-fairness=false", "--watch-cache=false", "--profiling=false",
		"--endpoint-reconciler-type=none",
		"--etcd-count-metric-poll-period=0", "--etcd-db-metric-poll-interval=0",
		"--etcd-healthcheck-timeout=30s", "--etcd-readycheck-timeout=30s", "--kubelet-timeout=30s",
	}
	if s.store != loneStore {
		args = append(args, "--etcd-cafile="+s.tls("etcd/server-ca.crt"),
			"--etcd-certfile="+s.tls("etcd/client.crt"), "--etcd-keyfile="+s.tls("etcd/client.key"))
	}
	return append(args, s.cfg.extraArgs("kube-apiserver-arg")...)
}

// startControllers runs the controller manager and the scheduler until ctx ends.
func (s *server) startControllers(ctx context.Context, g *group) {
	start := func(name string, args ...string) {
		args = append(args, "--kubeconfig="+s.controllerKubeconfig(), "--leader-elect=false",
			"--secure-port=0", unusedFeatures)
		g.spawn(ctx, s.command(ctx, name, append(args, s.cfg.extraArgs(name+"-arg")...)...))
	}
	if !s.cfg.on("disable-controller-manager") {
		start("kube-controller-manager", "--controllers="+strings.Join(controllers, ","),
			"--root-ca-file="+s.tls("server-ca.crt"), "--node-monitor-grace-period=90s",
			"--allocate-node-cidrs", "--cluster-cidr="+s.cfg.text("cluster-cidr"))
	}
	if !s.cfg.on("disable-scheduler") {
		start("kube-scheduler")
	}
}

// followLeadership does the work of which a cluster needs one copy on etcd's
// leader. That spares the other servers two idle processes, and there is no
// lease to be lost for want of processor time.
func (s *server) followLeadership(g *group) {
	var resign context.CancelFunc
	learners := map[string]time.Time{}
	g.every(3*time.Second, func() {
		leads, err := s.leads(g.ctx)
		switch {
		case err != nil:
			warn(g.ctx, "check local etcd status", err)
		case leads && resign == nil:
			var term context.Context
			term, resign = context.WithCancel(g.ctx)
			s.startControllers(term, g)
		case !leads && resign != nil:
			resign()
			resign = nil
		}
		if leads {
			warn(g.ctx, "manage learners", s.promoteLearners(g.ctx, learners))
		}
	})
	g.every(15*time.Second, func() {
		if leads, _ := s.leads(g.ctx); leads {
			warn(g.ctx, "set etcd status conditions", s.reportVoters(g.ctx))
		}
	})
}
