//go:build linux

package containers

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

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
