//go:build linux

package main

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"os"
	"runtime"
	"strings"
	"time"
)

const leasesPath = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"

// startBareNode does a kubelet's bookkeeping, with a kubelet's credentials, and
// runs no pods. Like a kubelet it registers only at start, so a deleted Node
// stays deleted until the next one.
func (a *agent) startBareNode(g *group) error {
	labels := map[string]string{
		"kubernetes.io/hostname": a.name, "kubernetes.io/os": "linux", "kubernetes.io/arch": runtime.GOARCH,
	}
	maps.Copy(labels, a.labels)
	fresh := nodeObject{
		Metadata: metadata{
			Name: a.name, Labels: labels, Annotations: map[string]string{"standin.test/kubelet": "none"},
		},
		Spec:   nodeSpec{Taints: a.taints},
		Status: a.bareStatus(),
	}
	if err := retry(g.ctx, 2*time.Second, "error", "Unable to register node with API server: ", func() error {
		if err := a.api.post(g.ctx, nodesPath, fresh, nil); !refusedWith(err, http.StatusConflict) {
			return err
		}
		return a.postStatus(g.ctx)
	}); err != nil {
		return err
	}
	g.every(10*time.Second, func() { warn(g.ctx, "update node status", a.heartbeat(g.ctx)) })
	return nil
}

func readyCondition() condition {
	return newCondition("Ready", "True", "KubeletReady", "the stand-in is posting ready status, and has no kubelet")
}

func (a *agent) bareStatus() nodeStatus {
	bootID, _ := os.ReadFile(a.path("/proc/sys/kernel/random/boot_id"))
	status := nodeStatus{
		Capacity:   map[string]string{"cpu": "4", "memory": "4Gi", "pods": "110"},
		Conditions: []condition{readyCondition()},
		NodeInfo: nodeInfo{
			Architecture: runtime.GOARCH, OperatingSystem: "linux", BootID: strings.TrimSpace(string(bootID)),
			KubeletVersion: version, ContainerRuntime: "none://stand-in",
		},
	}
	for _, ip := range a.ips {
		status.Addresses = append(status.Addresses, nodeAddress{"InternalIP", ip.String()})
	}
	for _, ip := range a.cfg.list("node-external-ip") {
		status.Addresses = append(status.Addresses, nodeAddress{"ExternalIP", ip})
	}
	status.Addresses = append(status.Addresses, nodeAddress{"Hostname", a.name})
	return status
}

func (a *agent) postStatus(ctx context.Context) error {
	return a.api.patch(ctx, nodesPath+"/"+a.name+"/status", nodeObject{Status: a.bareStatus()})
}

func (a *agent) heartbeat(ctx context.Context) error {
	var current nodeObject
	if err := a.api.get(ctx, nodesPath+"/"+a.name, &current); err != nil {
		return err
	}
	lease := leaseObject{Metadata: metadata{Name: a.name}}
	lease.Spec.Holder, lease.Spec.Seconds = a.name, 40
	lease.Spec.RenewTime = time.Now().UTC().Format("2006-01-02T15:04:05.000000Z")
	err := a.api.patch(ctx, leasesPath+"/"+a.name, lease)
	if refusedWith(err, http.StatusNotFound) {
		err = a.api.post(ctx, leasesPath, lease, nil)
	}
	if !current.Status.has(readyCondition()) {
		err = errors.Join(err, a.postStatus(ctx))
	}
	return errors.Join(err, a.releasePods(ctx))
}

// releasePods completes the deletion of this Node's pods, which have no
// containers to stop. A drain would otherwise wait for ever.
func (a *agent) releasePods(ctx context.Context) error {
	var pods list[object]
	err := a.api.get(ctx, "/api/v1/pods?fieldSelector=spec.nodeName%3D"+a.name, &pods)
	for _, pod := range pods.Items {
		if m := pod.Metadata; !m.DeletionTimestamp.IsZero() {
			err = errors.Join(err,
				a.api.remove(ctx, "/api/v1/namespaces/"+m.Namespace+"/pods/"+m.Name+"?gracePeriodSeconds=0"))
		}
	}
	return err
}
