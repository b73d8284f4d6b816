// Package kube is the few Kubernetes calls that a node makes. It uses
// client-go's REST client with one API group, where the generated clientset
// would link them all and double the node's memory.
package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/csaupgrade"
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

const fieldManager = "prole-image"

// Ref names an object of any API group, or without Name all of its kind.
type Ref struct {
	APIVersion, Resource, Namespace, Name string
	// Selector narrows a list by labels.
	Selector string
}

func System(resource, name string) Ref {
	return Ref{APIVersion: "v1", Resource: resource, Namespace: metav1.NamespaceSystem, Name: name}
}

func NodeRef(name string) Ref { return Ref{APIVersion: "v1", Resource: "nodes", Name: name} }

func (c *Client) request(verb string, ref Ref) *rest.Request {
	prefix := "/api"
	if strings.Contains(ref.APIVersion, "/") {
		prefix = "/apis"
	}
	req := c.rest.Verb(verb).AbsPath(prefix, ref.APIVersion).Resource(ref.Resource)
	req = req.NamespaceIfScoped(ref.Namespace, ref.Namespace != "")
	if ref.Name != "" {
		req = req.Name(ref.Name)
	}
	if ref.Selector != "" {
		req = req.Param("labelSelector", ref.Selector)
	}
	return req
}

// Get reads an object or a list into a type that has the fields which the caller needs.
func Get[T any](ctx context.Context, c *Client, ref Ref) (object T, err error) {
	result := c.request(http.MethodGet, ref).Do(ctx)
	if err := result.Error(); err != nil {
		return object, err
	}
	data, _ := result.Raw() // its error is the one above
	return object, json.Unmarshal(data, &object)
}

// Create creates an object, whose name is in the object itself. A field that the server does not know is an error.
func Create[T any](ctx context.Context, c *Client, ref Ref, object T) error {
	ref.Name = ""
	return send(ctx, c.request(http.MethodPost, ref), "application/json", object)
}

// Apply makes the fields of object so, by server-side apply, and creates it if need be.
func Apply[T any](ctx context.Context, c *Client, ref Ref, object T) error {
	return send(ctx, c.request(http.MethodPatch, ref).Param("force", "true"), string(types.ApplyPatchType), object)
}

// TakeOver lets Apply drop the fields that Create or Merge has set, which the API keeps apart.
func (c *Client) TakeOver(ctx context.Context, ref Ref) error {
	object, err := Get[metav1.PartialObjectMetadata](ctx, c, ref)
	if err != nil {
		return err
	}
	patch, err := csaupgrade.UpgradeManagedFieldsPatch(&object, sets.New(fieldManager), fieldManager)
	if err != nil || patch == nil {
		return err
	}
	return send(ctx, c.request(http.MethodPatch, ref), string(types.JSONPatchType), json.RawMessage(patch))
}

func Merge[T any](ctx context.Context, c *Client, ref Ref, patch T) error {
	return send(ctx, c.request(http.MethodPatch, ref), string(types.MergePatchType), patch)
}

// SetConditions replaces or adds conditions of a Node, and leaves its others as they are.
func (c *Client) SetConditions(ctx context.Context, node string, conditions []corev1.NodeCondition) error {
	var patch struct {
		Status struct {
			Conditions []corev1.NodeCondition `json:"conditions"`
		} `json:"status"`
	}
	patch.Status.Conditions = conditions
	req := c.request(http.MethodPatch, NodeRef(node)).SubResource("status")
	return send(ctx, req, string(types.StrategicMergePatchType), patch)
}

func send[T any](ctx context.Context, req *rest.Request, contentType string, object T) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return req.Param("fieldManager", fieldManager).Param("fieldValidation", "Strict").
		SetHeader("Content-Type", contentType).Body(body).Do(ctx).Error()
}

// Delete deletes an object, or those that a selector matches. One that is not there is no error.
func (c *Client) Delete(ctx context.Context, ref Ref) error {
	if ref.Name == "" && ref.Selector == "" {
		return errors.New("refusing to delete all " + ref.Resource)
	}
	if err := c.request(http.MethodDelete, ref).Do(ctx).Error(); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// ErrNoKind means that the API does not serve a kind, or not yet.
var ErrNoKind = errors.New("the API has no kind")

// Locate asks the API where an object of a kind is.
// The namespace is dropped for a kind that has none, and is by default "default".
func (c *Client) Locate(ctx context.Context, apiVersion, kind, namespace, name string) (Ref, error) {
	list, err := Get[metav1.APIResourceList](ctx, c, Ref{APIVersion: apiVersion})
	if err != nil && !apierrors.IsNotFound(err) {
		return Ref{}, err
	}
	for _, r := range list.APIResources {
		if r.Kind == kind && !strings.Contains(r.Name, "/") {
			ref := Ref{APIVersion: apiVersion, Resource: r.Name, Name: name}
			if r.Namespaced {
				ref.Namespace = cmp.Or(namespace, metav1.NamespaceDefault)
			}
			return ref, nil
		}
	}
	return Ref{}, fmt.Errorf("%w %s in %s", ErrNoKind, kind, apiVersion)
}
