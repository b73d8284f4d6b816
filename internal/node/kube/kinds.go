package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ErrNoKind means that the API does not serve a kind, or not yet.
var ErrNoKind = errors.New("the API has no kind")

// Locate asks the API where an object of a kind is. The namespace is dropped for a kind that has none, and is by default "default".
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
