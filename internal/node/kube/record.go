package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

// RecordKey is the key of a Record's ConfigMap.
const RecordKey = "v1"

// Record is a value kept as JSON in a ConfigMap of kube-system, where no node may write.
// It changes only by compare-and-swap.
type Record[T any] struct {
	Value  T
	client *Client
	object corev1.ConfigMap
}

// Load gives the zero value for a record that does not exist yet.
func Load[T any](ctx context.Context, c *Client, name string) (*Record[T], error) {
	object, err := Get[corev1.ConfigMap](ctx, c, System("configmaps", name))
	object.Name = name
	r := &Record[T]{client: c, object: object}
	if err == nil {
		err = json.Unmarshal([]byte(object.Data[RecordKey]), &r.Value)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("read ConfigMap %s: %w", name, err)
	}
	return r, nil
}

// Version changes with each write. It is empty for a record that does not exist yet.
func (r *Record[T]) Version() string { return r.object.ResourceVersion }

// Swap stores a value that has changed, unless another server has changed the record since it was loaded.
func (r *Record[T]) Swap(ctx context.Context) error {
	data, err := json.Marshal(r.Value)
	if err != nil || r.object.Data[RecordKey] == string(data) {
		return err
	}
	if r.object.Data == nil {
		r.object.Data = map[string]string{}
	}
	r.object.Data[RecordKey] = string(data)
	name, req := r.object.Name, r.client.rest.Post()
	if r.Version() != "" {
		req = r.client.rest.Put().Name(name)
	}
	req = req.Namespace(metav1.NamespaceSystem).Resource("configmaps").Body(&r.object)
	if err := req.Do(ctx).Into(&r.object); err != nil {
		return fmt.Errorf("write ConfigMap %s: %w", name, err)
	}
	return nil
}

// Update applies change to a record, anew if another server was quicker, and returns what is stored.
func Update[T any](ctx context.Context, c *Client, name string, change func(*T) error) (stored T, _ error) {
	err := Retry(func() error {
		r, err := Load[T](ctx, c, name)
		if err != nil {
			return err
		}
		if err := change(&r.Value); err != nil {
			return err
		}
		stored = r.Value
		return r.Swap(ctx)
	})
	return stored, err
}

// LostRace reports whether a write has failed because someone else's came first.
func LostRace(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

// Retry runs f again while it loses a race. Each has a winner, so there are tries for more rivals than a cluster has.
func Retry(f func() error) error {
	return retry.OnError(wait.Backoff{Steps: 1000, Duration: 5 * time.Millisecond, Jitter: 1}, LostRace, f)
}
