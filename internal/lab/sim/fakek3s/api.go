package fakek3s

import (
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// A call is a request to the Kubernetes API.
type call struct {
	*http.Request
	body []byte
	objectKey
	subresource string
	// kubelet is the name of the caller's Node, or empty for the administrator.
	kubelet string
}

func parseCall(r *http.Request, body []byte, kubelet string) call {
	c := call{Request: r, body: body, kubelet: kubelet}
	parts, prefix := strings.Split(r.URL.Path, "/"), 3 // /api/v1
	if strings.HasPrefix(r.URL.Path, "/apis/") {
		prefix++
	}
	parts = parts[min(prefix, len(parts)):]
	if len(parts) > 2 && parts[0] == "namespaces" {
		c.namespace, parts = parts[1], parts[2:]
	}
	parts = append(parts, "", "", "")
	c.resource, c.name, c.subresource = parts[0], parts[1], parts[2]
	return c
}

func (r call) group() schema.GroupResource { return schema.GroupResource{Resource: r.resource} }

func (r call) notFound() answer { return refusal(apierrors.NewNotFound(r.group(), r.name)) }

func (r call) forbidden() answer {
	return refusal(apierrors.NewForbidden(r.group(), r.name, errors.New(kubeletUser(r.kubelet)+" may not")))
}

func refusal(err *apierrors.StatusError) answer {
	status := err.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	return answer{status: int(status.Code), body: must(json.Marshal(status))}
}

var success = ok([]byte(`{"apiVersion": "v1", "kind": "Status", "status": "Success"}`))

func (c *Cluster) serveAPI(r call) answer {
	switch {
	case r.URL.Path == "/readyz":
		return ok([]byte("ok"))
	case r.kubelet != "" && !c.kubeletMay(r):
		return r.forbidden()
	case r.resource == "":
		return r.notFound()
	case r.Method == http.MethodPost && r.subresource == "eviction":
		return c.evict(r)
	case r.Method == http.MethodPost:
		return c.create(r)
	case r.name == "":
		return c.serveCollection(r)
	}
	old, patchType := c.objects[r.objectKey], types.PatchType(r.Header.Get("Content-Type"))
	switch {
	case old == nil && patchType == types.ApplyPatchType:
		return c.create(r)
	case old == nil:
		return r.notFound()
	case r.Method == http.MethodGet:
		return ok(old.encoded)
	case r.Method == http.MethodDelete:
		c.delete(r.objectKey)
		return success
	case r.Method == http.MethodPut:
		return c.update(r, old, r.body)
	case r.resource == "nodes" && r.subresource == "status" && patchType == types.StrategicMergePatchType:
		return c.patchConditions(r, old.value.(*corev1.Node).DeepCopy())
	// The fake keeps no owners of fields, so an apply drops none.
	case patchType == types.MergePatchType, patchType == types.ApplyPatchType:
		return c.update(r, old, mergePatch(old.encoded, r.body))
	}
	return refusal(apierrors.NewMethodNotSupported(r.group(), r.Method+" "+string(patchType)))
}

// kubeletMay is the Node authorizer.
func (c *Cluster) kubeletMay(r call) bool {
	switch {
	case r.resource == "nodes":
		return r.name == r.kubelet && r.Method != http.MethodDelete
	case r.resource == "events":
		return r.Method == http.MethodPost
	case r.resource != "pods":
		return false
	case r.name == "":
		return r.Method == http.MethodGet && r.URL.Query().Get("fieldSelector") == "spec.nodeName="+r.kubelet
	}
	pod := get[*corev1.Pod](c, r.objectKey)
	return pod == nil || pod.Spec.NodeName == r.kubelet
}

// restricted is what NodeRestriction keeps a kubelet from changing in its Node.
func restricted(node *corev1.Node) []any {
	reserved := map[string]string{}
	maps.Copy(reserved, node.Labels)
	maps.DeleteFunc(reserved, func(key, _ string) bool { return !reservedLabel(key) })
	return []any{reserved, node.Spec.Taints}
}

func (c *Cluster) create(r call) answer {
	value, err := decode(r.resource, r.body)
	if err != nil {
		return refusal(apierrors.NewBadRequest(err.Error()))
	}
	r.name = value.GetName()
	switch {
	case r.name == "" || value.GetResourceVersion() != "":
		return refusal(apierrors.NewBadRequest("a new object needs a name, and has no resourceVersion"))
	case c.objects[r.objectKey] != nil:
		return refusal(apierrors.NewAlreadyExists(r.group(), r.name))
	}
	return answer{status: http.StatusCreated, body: c.put(r.objectKey, value).encoded}
}

func (c *Cluster) update(r call, old *object, data []byte) answer {
	value, err := decode(r.resource, data)
	if err != nil {
		return refusal(apierrors.NewBadRequest(err.Error()))
	}
	if version := value.GetResourceVersion(); version != "" && version != old.value.GetResourceVersion() {
		return refusal(apierrors.NewConflict(r.group(), r.name, errors.New("the object has been modified")))
	}
	if node, isNode := value.(*corev1.Node); isNode {
		was := old.value.(*corev1.Node)
		if r.kubelet != "" && !reflect.DeepEqual(restricted(node), restricted(was)) {
			return r.forbidden()
		}
		node.Status = was.Status
	}
	value.SetCreationTimestamp(old.value.GetCreationTimestamp())
	return ok(c.put(r.objectKey, value).encoded)
}

// patchConditions merges them by their type. The fake takes no other change of a Node's status.
func (c *Cluster) patchConditions(r call, node *corev1.Node) answer {
	var patch corev1.Node
	if err := json.Unmarshal(r.body, &patch); err != nil {
		return refusal(apierrors.NewBadRequest(err.Error()))
	}
	for _, next := range patch.Status.Conditions {
		same := func(old corev1.NodeCondition) bool { return old.Type == next.Type }
		node.Status.Conditions = append(slices.DeleteFunc(node.Status.Conditions, same), next)
	}
	return ok(c.put(r.objectKey, node).encoded)
}

func (c *Cluster) evict(r call) answer {
	pod := get[*corev1.Pod](c, r.objectKey)
	if pod == nil {
		return r.notFound()
	}
	if _, held := pod.Labels[budgetLabel]; held {
		const why = "Cannot evict pod as it would violate the pod's disruption budget."
		return refusal(apierrors.NewTooManyRequests(why, 0))
	}
	c.delete(r.objectKey)
	return success
}

// serveCollection lists or deletes the objects that the selectors match.
func (c *Cluster) serveCollection(r call) answer {
	query := r.URL.Query()
	selector, err := labels.Parse(query.Get("labelSelector"))
	if err != nil {
		return refusal(apierrors.NewBadRequest(err.Error()))
	}
	node, byNode := strings.CutPrefix(query.Get("fieldSelector"), "spec.nodeName=")
	var items []string
	for _, key := range c.keys(r.resource) {
		o := c.objects[key]
		pod, isPod := o.value.(*corev1.Pod)
		switch {
		case r.namespace != "" && key.namespace != r.namespace, !selector.Matches(labels.Set(o.value.GetLabels())):
		case byNode && isPod && pod.Spec.NodeName != node:
		case r.Method == http.MethodDelete:
			c.delete(key)
		default:
			items = append(items, string(o.encoded))
		}
	}
	kind := kinds[r.resource] + "List"
	return ok([]byte(`{"apiVersion": "v1", "kind": "` + kind + `", "items": [` + strings.Join(items, ",") + "]}"))
}
