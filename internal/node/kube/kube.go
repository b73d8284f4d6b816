// Package kube is the few Kubernetes calls that a node makes. It uses
// client-go's REST client with two API groups, where the generated clientset
// would link them all and double the node's memory.
package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// timeout bounds each request.
const timeout = 15 * time.Second

// Client talks to one API server with one identity.
type Client struct {
	rest      *rest.RESTClient
	transport *http.Transport
}

// Open reads a kubeconfig that authenticates by client certificate, as all of k3s's do.
// via, unless it is nil, takes the place of the connections.
func Open(kubeconfig string, via http.RoundTripper) (*Client, error) {
	file, err := clientcmd.LoadFromFile(kubeconfig)
	if err != nil {
		return nil, err
	}
	cfg, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err == nil {
		err = rest.LoadTLSFiles(cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", kubeconfig, err)
	}
	tls, err := rest.TLSConfigFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", kubeconfig, err)
	}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion,
		&corev1.Node{}, &corev1.Pod{}, &corev1.PodList{}, &corev1.ConfigMap{}, &corev1.Secret{})
	scheme.AddKnownTypes(policyv1.SchemeGroupVersion, &policyv1.Eviction{})
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	cfg.APIPath, cfg.GroupVersion = "/api", &corev1.SchemeGroupVersion
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.QPS = -1 // callers are bounded already, and the server has its own fairness
	cfg.WarningHandler = rest.NoWarnings{}

	// client-go's own transports are cached for the life of the process; this one can be closed.
	transport := &http.Transport{TLSClientConfig: tls, MaxConnsPerHost: 16, MaxIdleConnsPerHost: 16, IdleConnTimeout: time.Minute}
	client, err := rest.RESTClientForConfigAndClient(cfg, &http.Client{Transport: cmp.Or[http.RoundTripper](via, transport), Timeout: timeout})
	return &Client{client, transport}, err
}

// Close drops the client's connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Ready asks the API server's /readyz.
func (c *Client) Ready(ctx context.Context) error {
	return c.rest.Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}

// Node gets a Node.
func (c *Client) Node(ctx context.Context, name string) (*corev1.Node, error) {
	var node corev1.Node
	return &node, c.rest.Get().Resource("nodes").Name(name).MaxRetries(0).Do(ctx).Into(&node)
}

// NodePatch is a merge patch of a Node. A nil value removes its key.
type NodePatch struct {
	Metadata struct {
		// ResourceVersion, if set, makes the patch fail on a Node that has changed since.
		ResourceVersion string             `json:"resourceVersion,omitempty"`
		Labels          map[string]string  `json:"labels,omitempty"`
		Annotations     map[string]*string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Spec struct {
		Unschedulable *bool `json:"unschedulable,omitempty"`
	} `json:"spec"`
}

// PatchNode changes a Node.
func (c *Client) PatchNode(ctx context.Context, name string, patch NodePatch) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return c.rest.Patch(types.MergePatchType).Resource("nodes").Name(name).Body(body).Do(ctx).Error()
}

// PodsOn lists the pods of one node, which is all that a kubelet may list.
func (c *Client) PodsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := c.rest.Get().Resource("pods").Param("fieldSelector", "spec.nodeName="+node).Do(ctx).Into(&list)
	return list.Items, err
}

// Evict asks for this very pod, not a successor of the same name, to be evicted.
// A disruption budget refuses with status 429.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	body, err := json.Marshal(&policyv1.Eviction{
		TypeMeta:      metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		ObjectMeta:    metav1.ObjectMeta{Name: pod.Name, Namespace: pod.Namespace},
		DeleteOptions: metav1.NewPreconditionDeleteOptions(string(pod.UID)),
	})
	if err != nil {
		return err
	}
	return c.rest.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		SetHeader("Content-Type", "application/json").Body(body).MaxRetries(0).Do(ctx).Error()
}

// ConfigMap gets a ConfigMap of kube-system.
func (c *Client) ConfigMap(ctx context.Context, name string) (*corev1.ConfigMap, error) {
	var m corev1.ConfigMap
	return &m, c.rest.Get().Namespace(metav1.NamespaceSystem).Resource("configmaps").Name(name).Do(ctx).Into(&m)
}

// SwapConfigMap creates m in kube-system, or, if m was read, replaces it unless
// it has changed since. On success m is what the server now holds.
func (c *Client) SwapConfigMap(ctx context.Context, m *corev1.ConfigMap) error {
	req := c.rest.Post()
	if m.ResourceVersion != "" {
		req = c.rest.Put().Name(m.Name)
	}
	return req.Namespace(metav1.NamespaceSystem).Resource("configmaps").Body(m).Do(ctx).Into(m)
}

// CreateSecret creates a Secret in kube-system.
func (c *Client) CreateSecret(ctx context.Context, s *corev1.Secret) error {
	return c.rest.Post().Namespace(metav1.NamespaceSystem).Resource("secrets").Body(s).Do(ctx).Error()
}

// Condition returns the status of a Node's condition, or "" if it has none of that type.
func Condition(node *corev1.Node, condition corev1.NodeConditionType) corev1.ConditionStatus {
	for _, c := range node.Status.Conditions {
		if c.Type == condition {
			return c.Status
		}
	}
	return ""
}

// Holds reports whether a Node's condition is True.
func Holds(node *corev1.Node, condition corev1.NodeConditionType) bool {
	return Condition(node, condition) == corev1.ConditionTrue
}
