package kubeconfig

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// ErrForbidden means that the API knows the user, but does not let it list the nodes.
var ErrForbidden = errors.New("the operator may not list nodes")

const (
	requestTimeout = 20 * time.Second
	vipTimeout     = 5 * time.Second
	// A new binding takes a moment to reach the API server's authoriser.
	bindingTries = 12
	bindingPause = 250 * time.Millisecond
)

// Check lists the nodes with l, as kubectl would.
func (l *Login) Check(ctx context.Context) error {
	err := l.listNodes(ctx)
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		// The server was reached on a second link or through NAT. Every API server has this name.
		l.cluster.TLSServerName = "kubernetes"
		err = l.listNodes(ctx)
	}
	for try := 1; errors.Is(err, ErrForbidden) && try < bindingTries; try++ {
		time.Sleep(bindingPause) // once ctx has ended, the next request says so
		err = l.listNodes(ctx)
	}
	if err == nil || errors.Is(err, ErrForbidden) {
		return err
	}
	err = fmt.Errorf("the new kubeconfig does not work: %w", err)
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return hint.With(err, "check the clocks of this computer and of the server")
	}
	return hint.With(err, "check that this computer can reach port %d of the server, and see `prole-image status`",
		apiPort)
}

// UseVIP moves l to the cluster's virtual IP, if it has one. Where the API does not answer there, l stays as it is.
func (l *Login) UseVIP(ctx context.Context) error {
	if !l.vip.IsValid() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, vipTimeout)
	defer cancel()
	moved := *l
	moved.cluster.Server, moved.cluster.TLSServerName = apiURL(l.vip), ""
	if err := moved.listNodes(ctx); err != nil && !errors.Is(err, ErrForbidden) {
		return fmt.Errorf("the API does not answer at the virtual IP %s: %w", l.vip, err)
	}
	*l = moved
	return nil
}

func (l *Login) listNodes(ctx context.Context) error {
	config, err := clientcmd.NewDefaultClientConfig(*l.alone(), nil).ClientConfig()
	if err != nil {
		return err
	}
	tls, err := rest.TLSConfigFor(config)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, l.Server()+"/api/v1/nodes?limit=1", nil)
	if err != nil {
		return err
	}
	// No proxy and no redirect, as with every call to a node.
	answer, err := (&http.Transport{TLSClientConfig: tls, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	switch answer.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusForbidden:
		return ErrForbidden
	}
	return fmt.Errorf("%s answered with status %d", l.Server(), answer.StatusCode)
}

// ProxiedHost returns the server's address if the environment would send kubectl there through a proxy, or else "".
func (l *Login) ProxiedHost() string {
	server, err := url.Parse(l.Server())
	if err != nil {
		return ""
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: server}); proxy == nil {
		return ""
	}
	return server.Hostname()
}
