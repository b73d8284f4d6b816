//go:build linux

package main

import "time"

// The few fields of Kubernetes objects that the stand-in uses. Empty fields are
// left out, so that a value also serves as a patch.

const (
	nodesPath   = "/api/v1/nodes"
	secretsPath = "/api/v1/namespaces/kube-system/secrets"
)

type metadata struct {
	Name              string            `json:"name,omitempty"`
	Namespace         string            `json:"namespace,omitempty"`
	UID               string            `json:"uid,omitempty"`
	ResourceVersion   string            `json:"resourceVersion,omitempty"`
	CreationTimestamp time.Time         `json:"creationTimestamp,omitzero"`
	DeletionTimestamp time.Time         `json:"deletionTimestamp,omitzero"`
	Labels            map[string]string `json:"labels,omitempty"`
	Annotations       map[string]string `json:"annotations,omitempty"`
	Finalizers        []string          `json:"finalizers,omitempty"`
	DropFinalizers    []string          `json:"$deleteFromPrimitiveList/finalizers,omitempty"`
}

type object struct {
	Metadata metadata `json:"metadata"`
}

type list[T any] struct {
	Metadata metadata `json:"metadata"`
	Items    []T      `json:"items"`
}

type nodeObject struct {
	Metadata metadata   `json:"metadata,omitzero"`
	Spec     nodeSpec   `json:"spec,omitzero"`
	Status   nodeStatus `json:"status,omitzero"`
}

type nodeSpec struct {
	Taints  []taint `json:"taints,omitempty"`
	PodCIDR string  `json:"podCIDR,omitempty"`
}

type taint struct {
	Key    string `json:"key"`
	Value  string `json:"value,omitempty"`
	Effect string `json:"effect"`
}

type nodeStatus struct {
	Addresses  []nodeAddress     `json:"addresses,omitempty"`
	Capacity   map[string]string `json:"capacity,omitempty"`
	Conditions []condition       `json:"conditions,omitempty"`
	NodeInfo   nodeInfo          `json:"nodeInfo,omitzero"`
}

type nodeAddress struct {
	Type    string `json:"type"`
	Address string `json:"address"`
}

type nodeInfo struct {
	Architecture     string `json:"architecture"`
	OperatingSystem  string `json:"operatingSystem"`
	BootID           string `json:"bootID"`
	KubeletVersion   string `json:"kubeletVersion"`
	ContainerRuntime string `json:"containerRuntimeVersion"`
}

type condition struct {
	Type       string    `json:"type"`
	Status     string    `json:"status"`
	Reason     string    `json:"reason"`
	Message    string    `json:"message"`
	Heartbeat  time.Time `json:"lastHeartbeatTime,omitzero"`
	Transition time.Time `json:"lastTransitionTime,omitzero"`
}

func newCondition(kind, status, reason, message string) condition {
	now := time.Now().UTC().Truncate(time.Second)
	return condition{Type: kind, Status: status, Reason: reason, Message: message, Heartbeat: now, Transition: now}
}

// has reports whether the Node already shows a condition.
func (s nodeStatus) has(want condition) bool {
	for _, c := range s.Conditions {
		if c.Type == want.Type {
			return c.Status == want.Status && c.Reason == want.Reason
		}
	}
	return false
}

type secretObject struct {
	Metadata  metadata          `json:"metadata"`
	Type      string            `json:"type"`
	Immutable bool              `json:"immutable"`
	Data      map[string][]byte `json:"data"`
}

type leaseObject struct {
	Metadata metadata `json:"metadata"`
	Spec     struct {
		Holder    string `json:"holderIdentity"`
		Seconds   int    `json:"leaseDurationSeconds"`
		RenewTime string `json:"renewTime"`
	} `json:"spec"`
}

type identity struct {
	Username string   `json:"username"`
	Groups   []string `json:"groups"`
}

type tokenReview struct {
	Spec struct {
		Token string `json:"token"`
	} `json:"spec"`
	Status struct {
		Authenticated bool     `json:"authenticated"`
		User          identity `json:"user"`
	} `json:"status,omitzero"`
}
