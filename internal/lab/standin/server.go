//go:build linux

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// A server is a supervisor, a datastore and a control plane, and an agent of itself.
type server struct {
	*node
	token, agentToken       string // as configured
	password, agentPassword string
	store                   storeKind
	shared                  sharedConfig
	serviceIP               netip.Addr

	serverCA, clientCA, etcdCA *authority
	serving, frontProxy        tls.Certificate
	etcdClient                 tls.Certificate

	api, etcd  *client
	memberName string
	stopKine   func()
	// sealedWith is the digest of the password that the data had when this server last ran.
	sealedWith string
	// rotated is the server password, once this server has been asked to change it.
	rotated    atomic.Pointer[string]
	ready      atomic.Bool
	apiservers atomic.Pointer[[]string]
}

func (s *server) tls(name string) string { return s.data("server/tls", name) }

func (s *server) port() string { return s.cfg.text("https-listen-port") }

// localURL is the supervisor, which passes API requests on.
func (s *server) localURL() string { return "https://127.0.0.1:" + s.port() }

// apiPort is where the API server itself listens, on loopback.
func (s *server) apiPort() string {
	port, _ := strconv.Atoi(s.port())
	return strconv.Itoa(port + 1)
}

func startServer(g *group, n *node) error {
	if n.tools == "" {
		return errors.New("the stand-in cannot be a server without its tools")
	}
	s := &server{node: n}
	for _, step := range []func() error{
		func() error { return s.readSettings(g.ctx) },
		func() error { return s.openSQLite(g) },
		func() error { return s.loadBootstrap(g.ctx) },
		func() error { return s.reconcile(g.ctx) },
		s.issueCertificates,
		s.saveBootstrap,
		s.writeAdminKubeconfig,
		func() error { return s.loadListenerCertificate(g.ctx) },
		func() error { return s.listen(g) },
		func() error { return s.startDatastore(g) },
		func() error { return s.migrate(g.ctx) },
		func() error { return s.checkSeal(g.ctx) },
		s.writeTokens,
		func() error { return s.startControlPlane(g) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	go s.followSeal(g.ctx)
	logf("info", "k3s is up and running")
	notifyReady()
	if n.cfg.on("disable-agent") {
		return nil
	}
	a := &agent{node: n, url: s.localURL()}
	return a.start(g, s.secureToken("node", s.agentPassword))
}

func (s *server) readSettings(ctx context.Context) (err error) {
	s.token, err = s.secret(ctx, "token")
	if err != nil {
		return err
	}
	s.agentToken, err = s.secret(ctx, "agent-token")
	if err != nil {
		return err
	}
	if s.token != "" {
		if t, err := parseToken(s.token); err != nil || t.bearer != "" {
			return errors.New("failed to normalize server token; " +
				"must be in format K10<CA-HASH>::<USERNAME>:<PASSWORD> or <PASSWORD>")
		}
	}
	saved, _ := os.ReadFile(s.data("server/token"))
	s.password = passwordFor("server", cmp.Or(s.token, strings.TrimSpace(string(saved)), randomHex(16)))
	s.agentPassword = cmp.Or(passwordFor("node", s.agentToken), s.password)

	var services netip.Prefix
	for _, name := range []string{"cluster-cidr", "service-cidr"} {
		first, _, _ := strings.Cut(s.cfg.text(name), ",")
		services, err = netip.ParsePrefix(first)
		if err != nil {
			return fmt.Errorf("invalid %s: %w", name, err)
		}
	}
	if err := s.checkFamilies(); err != nil {
		return err
	}
	s.serviceIP = services.Masked().Addr().Next()
	for name, choices := range map[string][]string{
		"flannel-backend":      {"vxlan", "host-gw", "wireguard-native", "none"},
		"egress-selector-mode": {"agent", "cluster", "pod", "disabled"},
	} {
		if !slices.Contains(choices, s.cfg.text(name)) {
			return fmt.Errorf("invalid %s %s", name, s.cfg.text(name))
		}
	}
	s.shared = newSharedConfig(s.cfg, s.serviceIP)
	if !s.cfg.on("cluster-reset") {
		if err := os.RemoveAll(s.data(resetFlag)); err != nil {
			return err
		}
	}
	s.store, err = s.chooseStore()
	return err
}

// checkFamilies wants pods and services to have the same IP families, and the node to have each.
func (s *server) checkFamilies() error {
	families := func(list string) (v6 []bool) {
		for item := range strings.SplitSeq(list, ",") {
			v6 = append(v6, strings.Contains(item, ":"))
		}
		return v6
	}
	pods := families(strings.Join(s.cfg.list("cluster-cidr"), ","))
	if !slices.Equal(pods, families(strings.Join(s.cfg.list("service-cidr"), ","))) {
		return errors.New("cluster-cidr and service-cidr must share the same IP version (IPv4, IPv6 or dual-stack)")
	}
	for _, v6 := range pods {
		if !slices.ContainsFunc(s.ips, func(ip netip.Addr) bool { return ip.Is6() == v6 }) {
			return errors.New("cluster-cidr and node-ip must share the same IP version (IPv4, IPv6 or dual-stack)")
		}
	}
	return nil
}

// issueCertificates makes any missing CA, and every leaf afresh.
func (s *server) issueCertificates() error {
	var failure error
	ca := func(stem, name string) *authority {
		a, err := ensureAuthority(s.tls(stem), name)
		failure = errors.Join(failure, err)
		return a
	}
	if err := os.MkdirAll(s.tls(""), 0o700); err != nil {
		return err
	}
	s.serverCA, s.clientCA = ca("server-ca", "k3s-server-ca"), ca("client-ca", "k3s-client-ca")
	s.etcdCA = ca("etcd/server-ca", "etcd-server-ca")
	headerCA, peerCA := ca("request-header-ca", "k3s-request-header-ca"), ca("etcd/peer-ca", "etcd-peer-ca")
	if !exists(s.tls("service.key")) {
		_, err := ensureKey(s.tls("service.key"))
		failure = errors.Join(failure, err)
	}
	if failure != nil {
		return failure
	}
	issue := func(a *authority, stem string, who subject) tls.Certificate {
		pair, err := a.issue(s.tls(stem), who)
		failure = errors.Join(failure, err)
		return pair
	}
	hosts := []string{"127.0.0.1", "::1", "localhost", s.name}
	for _, ip := range s.ips {
		hosts = append(hosts, ip.String())
	}
	apiHosts := slices.Concat(hosts, s.cfg.list("tls-san"), s.cfg.list("node-external-ip"), []string{
		s.cfg.text("advertise-address"), s.serviceIP.String(), "kubernetes", "kubernetes.default",
		"kubernetes.default.svc", "kubernetes.default.svc." + s.cfg.text("cluster-domain"),
	})
	masters := []string{"system:masters"}
	s.serving = issue(s.serverCA, "serving-kube-apiserver",
		subject{name: "kube-apiserver", usage: forServer, hosts: apiHosts})
	s.frontProxy = issue(headerCA, "client-auth-proxy", subject{name: "system:auth-proxy", usage: forClient})
	s.etcdClient = issue(s.etcdCA, "etcd/client", subject{name: "etcd-client", usage: forClient})
	issue(s.etcdCA, "etcd/server-client", subject{name: "etcd-server", usage: forBoth, hosts: hosts})
	issue(peerCA, "etcd/peer-server-client", subject{name: "etcd-peer", usage: forBoth, hosts: hosts})
	issue(s.clientCA, "client-admin", subject{name: "system:admin", groups: masters, usage: forClient})
	own := issue(s.clientCA, "client-supervisor",
		subject{name: "system:k3s-supervisor", groups: masters, usage: forClient})
	s.api = newClient("https://127.0.0.1:"+s.apiPort(), trusting(s.serverCA.bundle, own), apiTimeout)
	s.etcd = s.etcdAt(s.store.clientURL())
	if s.store == loneStore {
		s.etcd = kineGateway
	}
	return failure
}

func (s *server) secureToken(user, password string) string {
	return "K10" + caHash(s.serverCA.bundle) + "::" + user + ":" + password
}

func (s *server) writeTokens() error {
	file := s.data("server/token")
	link := func(name string) error {
		return errors.Join(os.RemoveAll(s.data("server", name)), os.Symlink(file, s.data("server", name)))
	}
	err := errors.Join(writeFile(file, []byte(s.secureToken("server", s.serverPassword())+"\n"), 0o600),
		link("node-token"))
	if err != nil {
		return err
	}
	if s.agentPassword == s.serverPassword() {
		return link("agent-token")
	}
	own := s.data("server/agent-token")
	if _, err := os.Readlink(own); err == nil {
		_ = os.Remove(own) // the write would follow it
	}
	return writeFile(own, []byte(s.secureToken("node", s.agentPassword)+"\n"), 0o600)
}

// writeAdminKubeconfig only logs a bad mode or group, and leaves the file private.
func (s *server) writeAdminKubeconfig() error {
	text, err := kubeconfig(s.localURL(), s.tls("server-ca.crt"), s.tls("client-admin"), true)
	if err != nil {
		return err
	}
	file := s.path(s.cfg.text("write-kubeconfig"))
	if err := writeFile(file, text, 0o600); err != nil {
		return err
	}
	mode, err := strconv.ParseUint(s.cfg.text("write-kubeconfig-mode"), 8, 9)
	if err == nil {
		err = os.Chmod(file, os.FileMode(mode))
	}
	if err != nil {
		logf("error", "Failed to set %s to mode %s: %v", file, s.cfg.text("write-kubeconfig-mode"), err)
	}
	if name := s.cfg.text("write-kubeconfig-group"); name != "" {
		if err := chgrp(file, name); err != nil {
			logf("error", "Failed to set %s to group %s: %v", file, name, err)
		}
	}
	return nil
}

func chgrp(file, name string) error {
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	gid, err := strconv.Atoi(name)
	if err != nil {
		return user.UnknownGroupError(name)
	}
	return os.Chown(file, -1, gid)
}
