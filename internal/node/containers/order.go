//go:build linux

package containers

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
