//go:build linux

package containers

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// The annotations in which the kubelet leaves itself what it needs to stop a container whose pod it no longer knows.
const (
	deletionGraceKey    = "io.kubernetes.pod.deletionGracePeriod"
	terminationGraceKey = "io.kubernetes.pod.terminationGracePeriod"
	preStopKey          = "io.kubernetes.container.preStopHandler"
	portsKey            = "io.kubernetes.container.ports"
)

func gracePeriod(c container) time.Duration {
	text := cmp.Or(c.annotations[deletionGraceKey], c.annotations[terminationGraceKey])
	seconds, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return defaultGrace
	}
	return time.Duration(min(seconds, 1<<31)) * time.Second
}

// preStop runs a container's hook, if it has one.
func preStop(ctx context.Context, client criClient, c container, deadline time.Time) error {
	var hook corev1.LifecycleHandler
	if err := json.Unmarshal([]byte(cmp.Or(c.annotations[preStopKey], "{}")), &hook); err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	switch {
	case hook.Exec != nil:
		return client.exec(ctx, c.id, hook.Exec.Command)
	case hook.HTTPGet != nil:
		return httpGet(ctx, client, c, hook.HTTPGet)
	case hook.Sleep != nil:
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(hook.Sleep.Seconds) * time.Second):
		}
	}
	return nil
}

func httpGet(ctx context.Context, client criClient, c container, get *corev1.HTTPGetAction) error {
	address, err := client.address(ctx, c.sandbox)
	if err != nil {
		return err
	}
	host, port := cmp.Or(get.Host, address, "localhost"), get.Port.String()
	var ports []corev1.ContainerPort
	_ = json.Unmarshal([]byte(c.annotations[portsKey]), &ports) // absent where the container lists none
	for _, p := range ports {
		if p.Name == port {
			port = strconv.Itoa(int(p.ContainerPort))
		}
	}
	scheme := strings.ToLower(string(cmp.Or(get.Scheme, corev1.URISchemeHTTP)))
	url := scheme + "://" + net.JoinHostPort(host, port) + "/" + strings.TrimPrefix(get.Path, "/")
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	for _, h := range get.HTTPHeaders {
		req.Header.Add(h.Name, h.Value)
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	// The kubelet does not verify a pod's certificate either.
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}
