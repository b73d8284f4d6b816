// Package kubeconfig gets the operator a certificate for the Kubernetes API, and puts it where kubectl looks.
//
// A kubeconfig can run programs and name files, so none is ever taken from a node: it is built here
// from a key that never leaves this computer, two kinds of parsed certificate, and a proven address.
package kubeconfig

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// apiPort is k3s's, which a config cannot change.
const apiPort = 6443

type Login struct {
	Context string
	// Expires is when the certificate ends.
	Expires time.Time

	// clusterName holds the cluster key's fingerprint, so that the entries are no other cluster's.
	// earlierNames are those that it had under the keys which this one has replaced.
	clusterName  string
	earlierNames []string
	operator     string
	cluster      api.Cluster
	user         api.AuthInfo
	// vip is only what the server says, until UseVIP has seen the API answer there.
	vip netip.Addr
}

// Request makes a key and has the server certify it. The context is named for the cluster.
func Request(ctx context.Context, cred *trust.Credential, server protocol.Peer, cluster string, rights protocol.Rights,
) (*Login, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return nil, err
	}
	l, call := loginOf(cred, cluster), protocol.GrantAccess
	if rights == protocol.View {
		// With names of its own, it stands beside the administrator's in one file.
		l.Context, l.operator, call = cluster+"-read-only", cred.Name+":read-only", protocol.GrantViewing
	}
	access, err := call.Call(ctx, cred, server, protocol.AccessRequest{CSR: csr})
	if err != nil {
		return nil, err
	}
	l.cluster.Server = apiURL(server.Addr.Addr())
	l.vip = access.VIP.WithZone("")
	if err := l.accept(access, key, rights.User(cred.Name, cred)); err != nil {
		return nil, fmt.Errorf("its answer is unusable: %w", err)
	}
	return l, nil
}

func loginOf(cred *trust.Credential, cluster string) *Login {
	nameUnder := func(key string) string { return fmt.Sprintf("%s-%.8s", cluster, key) }
	l := &Login{Context: cluster, clusterName: nameUnder(cred.KeyFingerprint()), operator: cred.Name}
	for _, key := range cred.Earlier() {
		l.earlierNames = append(l.earlierNames, nameUnder(key))
	}
	return l
}

func (l *Login) userName() string { return l.operator + "@" + l.clusterName }

func apiURL(addr netip.Addr) string {
	return (&url.URL{Scheme: "https", Host: netip.AddrPortFrom(addr, apiPort).String()}).String()
}

// accept encodes the certificates afresh, so that nothing else of the answer reaches the file.
func (l *Login) accept(access protocol.Access, key *ecdsa.PrivateKey, user string) error {
	leaf, err := x509.ParseCertificate(access.Certificate)
	switch {
	case err != nil:
		return err
	case !key.PublicKey.Equal(leaf.PublicKey):
		return errors.New("the certificate is for another key")
	case !protocol.IsUserOf(leaf.Subject.CommonName, user) || len(leaf.Subject.Organization) > 0:
		return fmt.Errorf("the certificate is for %.80q, not for %s alone", leaf.Subject, user)
	}
	authorities, err := cert.ParseCertsPEM(access.CA)
	if err != nil {
		return err
	}
	ca, caErr := cert.EncodeCertificates(authorities...)
	own, ownErr := cert.EncodeCertificates(leaf)
	private, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	l.cluster.CertificateAuthorityData, l.Expires = ca, leaf.NotAfter
	l.user.ClientCertificateData, l.user.ClientKeyData = own, private
	return errors.Join(caErr, ownErr, keyErr)
}

func (l *Login) Server() string { return l.cluster.Server }

// YAML returns a kubeconfig that holds only l.
func (l *Login) YAML() ([]byte, error) { return clientcmd.Write(*l.alone()) }

func (l *Login) alone() *api.Config {
	config := api.NewConfig()
	l.addTo(config)
	config.CurrentContext = l.Context
	return config
}

// addTo keeps what the user has set on the context, such as a namespace.
func (l *Login) addTo(config *api.Config) {
	config.Clusters[l.clusterName], config.AuthInfos[l.userName()] = &l.cluster, &l.user
	if config.Contexts[l.Context] == nil {
		config.Contexts[l.Context] = api.NewContext()
	}
	config.Contexts[l.Context].Cluster, config.Contexts[l.Context].AuthInfo = l.clusterName, l.userName()
}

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
