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

// askSupervisor calls this server's k3s with the server token.
func (i Install) askSupervisor(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	ca, err := os.ReadFile(i.Authority("server-ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	req, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("https://127.0.0.1:%d%s", Port, path), body)
	if err != nil {
		return nil, err
	}
	req.SetBasicAuth("server", Password(i.Tokens().Token))
	client := http.Client{Timeout: 15 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
	return client.Do(req)
}
