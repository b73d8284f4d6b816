//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

const nodePasswordFile = "/etc/rancher/node/password"

// An agent makes this machine a Node of the cluster that it reaches at url: the
// local load balancer, or on a server the supervisor itself.
type agent struct {
	*node
	url      string
	balancer *balancer // nil on a server
	token    token
	bundle   []byte
	shared   sharedConfig
	api      *client
}

func (a *agent) file(name string) string { return a.data("agent", name) }

func notifyReady() {
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		logf("warning", "Failed to notify systemd: %v", err)
	}
}

func startAgent(g *group, n *node) error {
	a := &agent{node: n}
	text, err := n.secret(g.ctx, "token")
	if err != nil {
		return err
	}
	if _, err := loadPair(a.file("client-kubelet")); text == "" && err != nil {
		return errors.New("--token is required")
	}
	if n.cfg.text("server") == "" {
		return errors.New("--server is required")
	}
	address := "127.0.0.1:" + n.cfg.text("lb-server-port")
	a.balancer, err = startBalancer(g, address, n.cfg.text("server"), a.file("etc/k3s-agent-load-balancer.json"))
	if err != nil {
		return err
	}
	a.url = "https://" + address
	if err := a.start(g, text); err != nil {
		return err
	}
	logf("info", "k3s agent is up and running")
	notifyReady()
	a.followServers(g)
	return nil
}

// start returns once the Node exists. Until the server accepts it, it retries
// without end, so that a bad token leaves the unit activating.
func (a *agent) start(g *group, text string) error {
	err := retry(g.ctx, 2*time.Second, "error",
		"Failed to validate connection to cluster at "+a.cfg.text("server")+": ", func() error {
			return a.trust(g.ctx, text)
		})
	if err != nil {
		return err
	}
	err = retry(g.ctx, 5*time.Second, "info",
		"Waiting to retrieve agent configuration; server is not ready: ", func() error {
			err := a.enrol(g.ctx)
			if a.balancer != nil && refusedWith(err, http.StatusServiceUnavailable) {
				a.balancer.failOver()
			}
			return err
		})
	if err != nil {
		return err
	}
	// Flannel ignores node-ip. Namespaces are excused, as they carry no pods.
	if !a.native() && a.hasFlannel() && a.cfg.text("flannel-iface") == "" && defaultInterface() == "" {
		return errors.New("flannel exited: failed to get default interface: Unable to find default route")
	}
	resolvConf, err := a.resolvConf()
	if err != nil {
		return err
	}
	if a.bare() {
		err = a.startBareNode(g)
	} else {
		err = a.startKubelet(g, resolvConf)
	}
	if err == nil && a.hasFlannel() && (!a.bare() || os.Getenv("STANDIN_FLANNEL") != "") {
		err = a.startFlannel(g)
	}
	if err != nil {
		return err
	}
	// Labels are merged at every start, and never removed.
	return retry(g.ctx, 2*time.Second, "info", "Waiting to set labels on node "+a.name+": ", func() error {
		return a.api.patch(g.ctx, nodesPath+"/"+a.name, object{metadata{
			Labels:      a.labels,
			Annotations: map[string]string{"k3s.io/hostname": a.name, "k3s.io/internal-ip": a.joinedIPs()},
		}})
	})
}

func (a *agent) joinedIPs() string {
	var texts []string
	for _, ip := range a.ips {
		texts = append(texts, ip.String())
	}
	return strings.Join(texts, ",")
}

func (a *agent) trust(ctx context.Context, text string) (err error) {
	a.token, err = parseToken(text)
	if err != nil {
		return err
	}
	a.bundle, err = trustServer(ctx, a.url, a.token)
	return err
}

// enrol fetches the configuration and new certificates. The last certificate
// stands in for an expired token; once that is refused, the token must do.
func (a *agent) enrol(ctx context.Context) error {
	pair, err := loadPair(a.file("client-kubelet"))
	if err != nil {
		return a.fetch(ctx)
	}
	if err := a.fetch(ctx, pair); !refusedWith(err, http.StatusUnauthorized) {
		return err
	}
	return a.fetch(ctx)
}

func (a *agent) fetch(ctx context.Context, own ...tls.Certificate) error {
	c := newClient(a.url, trusting(a.bundle, own...), supervisorTimeout)
	defer c.close()
	c.header.Set("Authorization", a.token.authorization("node"))
	if err := c.get(ctx, "/v1-k3s/config", &a.shared); err != nil {
		return fmt.Errorf("failed to retrieve configuration from server: %w", err)
	}
	for _, name := range []string{"client-ca.crt", "server-ca.crt"} {
		if err := a.download(ctx, c, http.MethodGet, name, nil); err != nil {
			return err
		}
	}
	password, err := readOrCreate(a.path(nodePasswordFile), randomHex(16)+"\n")
	if err != nil {
		return err
	}
	c.header.Set("k3s-Node-Name", a.name)
	c.header.Set("k3s-Node-Password", password)
	c.header.Set("k3s-Node-IP", a.joinedIPs())
	for _, stem := range []string{"serving-kubelet", "client-kubelet", "client-k3s-controller"} {
		key, err := ensureKey(a.file(stem + ".key"))
		if err != nil {
			return err
		}
		request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
		if err != nil {
			return err
		}
		err = a.download(ctx, c, http.MethodPost, stem+".crt", request)
		if refusedWith(err, http.StatusForbidden) {
			return fmt.Errorf("%s: Node password rejected, "+
				"duplicate hostname or contents of '%s' may not match server node-passwd entry, "+
				"try enabling a unique node name with the --with-node-id flag", a.file(stem+".crt"), nodePasswordFile)
		}
		if err != nil {
			return err
		}
	}
	pair, err := loadPair(a.file("client-kubelet"))
	if err != nil {
		return err
	}
	a.api = newClient(a.url, trusting(a.bundle, pair), apiTimeout)
	return writeKubeconfig(a.file("kubelet.kubeconfig"), a.url, a.file("server-ca.crt"), a.file("client-kubelet"))
}

func (a *agent) download(ctx context.Context, c *client, method, name string, body []byte) error {
	data, err := c.raw(ctx, method, "/v1-k3s/"+name, body)
	if err != nil {
		return err
	}
	return writeFile(a.file(name), data, 0o600)
}

// followServers keeps the balancer's list current, and is its health check.
func (a *agent) followServers(g *group) {
	g.every(10*time.Second, func() {
		ctx, cancel := context.WithTimeout(g.ctx, 15*time.Second)
		defer cancel()
		var addresses []string
		if err := a.api.get(ctx, "/v1-k3s/apiservers", &addresses); err != nil {
			warn(g.ctx, "reach a server", err)
			a.balancer.failOver()
		} else if len(addresses) > 0 {
			warn(g.ctx, "save the server list", a.balancer.update(addresses))
		}
	})
}
