//go:build linux

package containers

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// pod is a sandbox with its running containers. The runtime knows neither owners nor priorities,
// so what a pod is for is told from what it was given.
type pod struct {
	*cri.PodSandbox
	containers []*cri.Container

	privileged, hostNetwork bool
	// usesStorage is set if it has a volume that another pod may serve.
	usesStorage bool
	// servesStorage is set if its mounts reach the host, as a CSI driver's do.
	servesStorage bool
}

var networkVolume = regexp.MustCompile(`/volume-subpaths/pvc-|/(volumes|volumeDevices)/kubernetes\.io~(csi|nfs|iscsi|fc)/`)

func listPods(ctx context.Context, client cri.RuntimeServiceClient) ([]*pod, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	sandboxes, err := client.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	running, err := client.ListContainers(ctx, &cri.ListContainersRequest{
		Filter: &cri.ContainerFilter{State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING}},
	})
	if err != nil {
		return nil, err
	}
	var pods []*pod
	for _, sandbox := range sandboxes.Items {
		p := &pod{PodSandbox: sandbox}
		for _, c := range running.Containers {
			if c.PodSandboxId == sandbox.Id {
				// One that cannot be inspected counts as a workload.
				status, _ := client.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.Id, Verbose: true})
				p.add(c, status)
			}
		}
		if len(p.containers) > 0 {
			pods = append(pods, p)
		}
	}
	return pods, nil
}

func (p *pod) add(c *cri.Container, status *cri.ContainerStatusResponse) {
	p.containers = append(p.containers, c)
	// This is part of a cri.ContainerConfig, some of whose other fields differ between releases.
	var info struct {
		Config struct {
			Mounts  []*cri.Mount
			Devices []*cri.Device
			Linux   *cri.LinuxContainerConfig
		}
	}
	_ = json.Unmarshal([]byte(status.GetInfo()["info"]), &info) // what it lacks stays false
	security := info.Config.Linux.GetSecurityContext()
	p.privileged = p.privileged || security.GetPrivileged()
	p.hostNetwork = p.hostNetwork || security.GetNamespaceOptions().GetNetwork() == cri.NamespaceMode_NODE
	for _, m := range info.Config.Mounts {
		p.usesStorage = p.usesStorage || networkVolume.MatchString(m.HostPath)
		p.servesStorage = p.servesStorage || m.Propagation == cri.MountPropagation_PROPAGATION_BIDIRECTIONAL
	}
	for _, d := range info.Config.Devices {
		p.usesStorage = p.usesStorage || networkVolume.MatchString(d.HostPath)
	}
}

// daemon reports whether the pod is a DaemonSet's or a static one.
func (p *pod) daemon() bool {
	return p.Labels["pod-template-generation"] != "" || p.Annotations["kubernetes.io/config.source"] == "file"
}

// inOrder puts the pods in the groups in which they stop: workloads; then storage and other system pods;
// then the daemons on the host's network, which carry the traffic of both.
func inOrder(pods []*pod) (groups [3][]*pod) {
	for _, p := range pods {
		namespace := p.Metadata.GetNamespace()
		// A storage system has ordinary pods too, such as Ceph's monitors. They share a namespace with its driver.
		system := namespace == metav1.NamespaceSystem || namespace != metav1.NamespaceDefault &&
			slices.ContainsFunc(pods, func(other *pod) bool { return other.servesStorage && other.Metadata.GetNamespace() == namespace })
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
