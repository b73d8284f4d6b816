package fakek3s

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

type objectKey struct{ resource, namespace, name string }

func nodeKey(name string) objectKey   { return objectKey{"nodes", "", name} }
func secretKey(name string) objectKey { return objectKey{"secrets", metav1.NamespaceSystem, name} }

type apiObject interface {
	metav1.Object
	runtime.Object
}

// An object is never changed once it is stored, so that copies of a datastore can share it.
type object struct {
	value   apiObject
	encoded []byte
}

// kinds are those of the core group that the fake looks into.
var kinds = map[string]string{"nodes": "Node", "pods": "Pod", "secrets": "Secret", "configmaps": "ConfigMap"}

func decode(resource string, data []byte) (value apiObject, _ error) {
	switch resource {
	case "nodes":
		value = &corev1.Node{}
	case "pods":
		value = &corev1.Pod{}
	case "secrets":
		value = &corev1.Secret{}
	case "configmaps":
		value = &corev1.ConfigMap{}
	default:
		value = &unstructured.Unstructured{}
	}
	return value, json.Unmarshal(data, value)
}

// get returns nil for an object that does not exist.
func get[T apiObject](c *Cluster, key objectKey) (value T) {
	if o := c.objects[key]; o != nil {
		return o.value.(T)
	}
	return value
}

// keys lists those of a resource, by name.
func (c *Cluster) keys(resource string) (keys []objectKey) {
	for key := range c.objects {
		if key.resource == resource {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, func(a, b objectKey) int { return cmp.Compare(a.name, b.name) })
	return keys
}

func list[T apiObject](c *Cluster, resource string) (values []T) {
	for _, key := range c.keys(resource) {
		values = append(values, get[T](c, key))
	}
	return values
}

// put stores value, which the caller gives up. The resourceVersion stays if nothing changes.
func (c *Cluster) put(key objectKey, value apiObject) *object {
	value.SetName(key.name)
	value.SetNamespace(key.namespace)
	if kind, ok := kinds[key.resource]; ok {
		value.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kind))
	}
	if secret, ok := value.(*corev1.Secret); ok && len(secret.StringData) > 0 {
		if secret.Data == nil {
			secret.Data = map[string][]byte{}
		}
		for name, text := range secret.StringData {
			secret.Data[name] = []byte(text)
		}
		secret.StringData = nil
	}
	version := strconv.Itoa(c.world.next())
	if old := c.objects[key]; old == nil {
		value.SetUID(types.UID(version))
		value.SetCreationTimestamp(metav1.Now())
	} else {
		value.SetUID(old.value.GetUID())
		value.SetResourceVersion(old.value.GetResourceVersion())
		if bytes.Equal(must(json.Marshal(value)), old.encoded) {
			return old
		}
	}
	value.SetResourceVersion(version)
	o := &object{value, must(json.Marshal(value))}
	c.objects[key] = o
	// A pod is there until its kubelet has ended it.
	if value.GetDeletionTimestamp() != nil && len(value.GetFinalizers()) == 0 && key.resource != "pods" {
		delete(c.objects, key)
		if key.resource == "nodes" {
			delete(c.objects, passwordKey(key.name))
		}
	}
	if key.resource == "nodes" {
		c.world.changed()
	}
	return o
}

// delete begins the deletion of an object, if there is one.
func (c *Cluster) delete(key objectKey) {
	o := c.objects[key]
	if o == nil || o.value.GetDeletionTimestamp() != nil {
		return
	}
	value, at := o.value.DeepCopyObject().(apiObject), time.Now()
	if pod, ok := value.(*corev1.Pod); ok && pod.Spec.TerminationGracePeriodSeconds != nil {
		at = at.Add(time.Duration(*pod.Spec.TerminationGracePeriodSeconds) * time.Second)
	}
	value.SetDeletionTimestamp(&metav1.Time{Time: at})
	c.put(key, value)
}

// policyRefuses reports whether a ValidatingAdmissionPolicy that is bound under its own name names a kubelet.
// The fake has no CEL, and takes any such policy for one that denies.
func (c *Cluster) policyRefuses(node string) bool {
	user := []byte(`\"` + kubeletUser(node) + `\"`)
	return slices.ContainsFunc(c.keys("validatingadmissionpolicies"), func(key objectKey) bool {
		bound := c.objects[objectKey{resource: "validatingadmissionpolicybindings", name: key.name}] != nil
		return bound && bytes.Contains(c.objects[key].encoded, user)
	})
}

// mergePatch is that of RFC 7386.
func mergePatch(target, patch json.RawMessage) json.RawMessage {
	var changes map[string]json.RawMessage
	if json.Unmarshal(patch, &changes) != nil {
		return patch
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(target, &fields) != nil || fields == nil {
		fields = map[string]json.RawMessage{}
	}
	for name, change := range changes {
		if string(change) == "null" {
			delete(fields, name)
		} else {
			fields[name] = mergePatch(fields[name], change)
		}
	}
	return must(json.Marshal(fields))
}
