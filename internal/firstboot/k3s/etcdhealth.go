package k3s

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"time"
)

const (
	etcdClientPort = 2379
	etcdTimeout    = 8 * time.Second
	// healthRead is a gRPC frame of 8 bytes, with a RangeRequest for the key "health".
	healthRead = "\x00\x00\x00\x00\x08" + "\x0a\x06health"
)

// CheckEtcd asks the etcd member at an address for a read that needs the quorum, as `etcdctl endpoint health` does.
// The call is gRPC, since k3s serves etcd's /health on loopback only.
func (i Install) CheckEtcd(ctx context.Context, member netip.Addr) error {
	ca, err := os.ReadFile(i.Authority("etcd/server-ca.crt"))
	if err != nil {
		return err
	}
	pair, err := tls.LoadX509KeyPair(i.Authority("etcd/client.crt"), i.Authority("etcd/client.key"))
	if err != nil {
		return err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	config.RootCAs.AppendCertsFromPEM(ca)
	transport := &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true, DisableKeepAlives: true}

	url := fmt.Sprintf("https://%s/etcdserverpb.KV/Range", netip.AddrPortFrom(member, etcdClientPort))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(healthRead))
	if err != nil {
		return err
	}
	req.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	answer, err := (&http.Client{Transport: transport, Timeout: etcdTimeout}).Do(req)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if _, err := io.Copy(io.Discard, answer.Body); err != nil {
		return err
	}
	if answer.Trailer.Get("Grpc-Status") != "0" {
		return fmt.Errorf("etcd at %s serves no read: %s", member, answer.Header.Get("Grpc-Message"))
	}
	return nil
}
