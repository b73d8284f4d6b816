// Package kube is the few Kubernetes calls that a node makes. It uses
// client-go's REST client with one API group, where the generated clientset
// would link them all and double the node's memory.
package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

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
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	cfg.APIPath, cfg.GroupVersion = "/api", &corev1.SchemeGroupVersion
	cfg.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	cfg.QPS = -1 // callers are bounded already, and the server has its own fairness
	cfg.WarningHandler = rest.NoWarnings{}

	// client-go's own transports are cached for the life of the process; this one can be closed.
	own := &http.Transport{TLSClientConfig: tls, IdleConnTimeout: time.Minute}
	own.MaxConnsPerHost, own.MaxIdleConnsPerHost = 16, 16
	via = cmp.Or[http.RoundTripper](via, own)
	client, err := rest.RESTClientForConfigAndClient(cfg, &http.Client{Transport: via, Timeout: timeout})
	return &Client{client, own}, err
}

func (c *Client) Close() { c.transport.CloseIdleConnections() }

func (c *Client) Ready(ctx context.Context) error {
	return c.rest.Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
}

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

// PodsOn lists the pods of one node, which is all that a kubelet may list.
func (c *Client) PodsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := c.rest.Get().Resource("pods").Param("fieldSelector", "spec.nodeName="+node).Do(ctx).Into(&list)
	return list.Items, err
}

// Evict asks for this very pod, not a successor of the same name, to be evicted.
// A disruption budget refuses with status 429.
func (c *Client) Evict(ctx context.Context, pod *corev1.Pod) error {
	const eviction = `{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": %q, "namespace": %q},
		"deleteOptions": {"preconditions": {"uid": %q}}}`
	body := fmt.Appendf(nil, eviction, pod.Name, pod.Namespace, pod.UID)
	return c.rest.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		SetHeader("Content-Type", "application/json").Body(body).MaxRetries(0).Do(ctx).Error()
}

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

func Holds(node *corev1.Node, condition corev1.NodeConditionType) bool {
	return Condition(node, condition) == corev1.ConditionTrue
}
