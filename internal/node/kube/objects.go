package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/csaupgrade"
)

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
