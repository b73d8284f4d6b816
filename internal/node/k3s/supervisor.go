package k3s

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"
)

// pool holds the certificates of one of a server's authorities.
func (i Install) pool(authority string) (*x509.CertPool, error) {
	bundle, err := os.ReadFile(i.Authority(authority))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)
	return roots, err
}

// askSupervisor calls this server's k3s with the server token.
func (i Install) askSupervisor(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	client := http.Client{Timeout: 15 * time.Second, Transport: i.HTTP}
	if i.HTTP == nil {
		roots, err := i.pool("server-ca.crt")
		if err != nil {
			return nil, err
		}
		client.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	}
	req, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://127.0.0.1:%d%s", Port, path), body)
	if err != nil {
		return nil, err
	}
	req.SetBasicAuth("server", i.Tokens().Password())
	return client.Do(req)
}
