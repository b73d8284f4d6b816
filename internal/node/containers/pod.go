//go:build linux

package containers

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

// pod is a sandbox with its running containers. The runtime knows neither owners nor priorities,
// so what a pod is for is told from what it was given.
type pod struct {
	id, name, namespace string
	labels, annotations map[string]string
	containers          []container

	privileged, hostNetwork bool
	// usesStorage is set if it has a volume that another pod may serve.
	usesStorage bool
	// servesStorage is set if its mounts reach the host, as a CSI driver's do.
	servesStorage bool
}

var networkVolume = regexp.MustCompile(
	`/volume-subpaths/pvc-|/(volumes|volumeDevices)/kubernetes\.io~(csi|nfs|iscsi|fc)/`)

func listPods(ctx context.Context, client criClient) ([]*pod, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pods, err := client.sandboxes(ctx)
	if err != nil {
		return nil, err
	}
	running, err := client.running(ctx)
	for _, c := range running {
		if i := slices.IndexFunc(pods, func(p *pod) bool { return p.id == c.sandbox }); i >= 0 {
			pods[i].add(c, client.inspect(ctx, c.id))
		}
	}
	return slices.DeleteFunc(pods, func(p *pod) bool { return len(p.containers) == 0 }), err
}

// add takes a container that could not be inspected for a workload.
func (p *pod) add(c container, inspected string) {
	const networkOfNode, bidirectional = 2, 2
	// This is part of the CRI's ContainerConfig.
	var info struct {
		Config struct {
			Mounts, Devices []struct {
				HostPath    string `json:"host_path"`
				Propagation int
			}
			Linux struct {
				Security struct {
					Privileged bool
					Namespaces struct{ Network int } `json:"namespace_options"`
				} `json:"security_context"`
			}
		}
	}
	_ = json.Unmarshal([]byte(inspected), &info) // what it lacks stays false
	security := info.Config.Linux.Security
	p.containers = append(p.containers, c)
	p.privileged = p.privileged || security.Privileged
	p.hostNetwork = p.hostNetwork || security.Namespaces.Network == networkOfNode
	for _, m := range slices.Concat(info.Config.Mounts, info.Config.Devices) {
		p.usesStorage = p.usesStorage || networkVolume.MatchString(m.HostPath)
		p.servesStorage = p.servesStorage || m.Propagation == bidirectional
	}
}

// daemon reports whether the pod is a DaemonSet's or a static one.
func (p *pod) daemon() bool {
	return p.labels["pod-template-generation"] != "" || p.annotations["kubernetes.io/config.source"] == "file"
}

// inOrder puts the pods in the groups in which they stop: workloads; then storage and other system pods;
// then the daemons on the host's network, which carry the traffic of both.
func inOrder(pods []*pod) (groups [3][]*pod) {
	for _, p := range pods {
		// A storage system has ordinary pods too, such as Ceph's monitors. They share a namespace with its driver.
		storage := slices.ContainsFunc(pods, func(o *pod) bool { return o.servesStorage && o.namespace == p.namespace })
		system := p.namespace == metav1.NamespaceSystem || p.namespace != metav1.NamespaceDefault && storage
		group := 0
		switch {
		case p.usesStorage:
		case p.daemon() && p.hostNetwork:
			group = 2
		case p.daemon() || p.privileged || system:
			group = 1
		}
		groups[group] = append(groups[group], p)
	}
	return groups
}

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

// criClient makes the calls of the Container Runtime Interface. The numbers are those of the fields in its
// api.proto. The tests check them against the generated code, which the node does not link.
type criClient struct{ *http.Transport }

type container struct {
	id, sandbox, name string
	annotations       map[string]string
}

func dialCRI(socket string) criClient {
	c := criClient{&http.Transport{Protocols: new(http.Protocols)}}
	c.Protocols.SetUnencryptedHTTP2(true)
	c.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	return c
}

func (c criClient) call(ctx context.Context, method string, request rpc.Message) (rpc.Message, error) {
	var answer rpc.Message
	err := rpc.Call(ctx, c, "http://localhost/runtime.v1.RuntimeService/"+method, request, func(m rpc.Message) error {
		answer = m
		return nil
	})
	return answer, err
}

func byID(id string) rpc.Message { return rpc.Message{}.With(1, id) }

func (c criClient) sandboxes(ctx context.Context) (all []*pod, _ error) {
	list, err := c.call(ctx, "ListPodSandbox", nil)
	for m := range list.All(1) {
		metadata := m.Get(2)
		all = append(all, &pod{
			id: m.Text(1), name: metadata.Text(1), namespace: metadata.Text(3), labels: m.Map(5), annotations: m.Map(6),
		})
	}
	return all, err
}

func (c criClient) running(ctx context.Context) (all []container, _ error) {
	const stateRunning = 1
	filter := rpc.Message{}.With(2, string(rpc.Message{}.WithInt(1, stateRunning)))
	list, err := c.call(ctx, "ListContainers", rpc.Message{}.With(1, string(filter)))
	for m := range list.All(1) {
		all = append(all, container{id: m.Text(1), sandbox: m.Text(2), name: m.Get(3).Text(1), annotations: m.Map(9)})
	}
	return all, err
}

// inspect returns the JSON that `crictl inspect` shows as info, or "".
func (c criClient) inspect(ctx context.Context, id string) string {
	const verbose = 2
	status, _ := c.call(ctx, "ContainerStatus", byID(id).WithInt(verbose, 1))
	return status.Map(2)["info"]
}

// address is empty for a pod on the host's network.
func (c criClient) address(ctx context.Context, sandbox string) (string, error) {
	const status, network, ip = 1, 5, 1
	answer, err := c.call(ctx, "PodSandboxStatus", byID(sandbox))
	return answer.Get(status).Get(network).Text(ip), err
}

func (c criClient) exec(ctx context.Context, id string, command []string) error {
	request := byID(id)
	for _, word := range command {
		request = request.With(2, word)
	}
	result, err := c.call(ctx, "ExecSync", request)
	if code := result.Int(3); code != 0 {
		return fmt.Errorf("exit status %d", code)
	}
	return err
}

func (c criClient) stop(ctx context.Context, id string, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace+callTimeout)
	defer cancel()
	_, err := c.call(ctx, "StopContainer", byID(id).WithInt(2, int64(grace.Seconds())))
	return err
}
