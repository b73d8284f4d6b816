package addons

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

func locate(ctx context.Context, client *kube.Client, r addonfile.Ref) (kube.Ref, error) {
	return client.Locate(ctx, r.APIVersion, r.Kind, r.Namespace, r.Name)
}

// create makes an object. One of its name is left alone, unless changed is set.
func create(ctx context.Context, s Server, o addonfile.Object, changed bool) *obstacle {
	ref, err := locate(ctx, s.Client, o.Ref)
	if err != nil {
		return waiting("the %s cannot be created yet: %v", o.Ref, err)
	}
	if o.Addressed {
		o.Body = bytes.ReplaceAll(o.Body, []byte(addonfile.ServerAddress), []byte(s.Address.String()))
	}
	err = kube.Create(ctx, s.Client, ref, o.Body)
	if err != nil {
		// The API checks an object before it looks for the name: a Service's own port is taken, for one.
		_, absent := kube.Get[struct{}](ctx, s.Client, ref)
		switch {
		case absent != nil && !apierrors.IsAlreadyExists(err):
		case changed && !o.Addressed: // the address in an object is that of whichever server made it, and stays
			err = update(ctx, s.Client, ref, o)
		default:
			err = nil
		}
	}
	switch {
	case err == nil:
		return nil
	case apierrors.IsNotFound(err):
		return waiting("the %s cannot be created yet: %v", o.Ref, err)
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err), apierrors.IsForbidden(err),
		apierrors.IsRequestEntityTooLargeError(err):
		return failed("the API refuses the %s: %s", o.Ref, explain(o.Ref, err))
	}
	return waiting("the %s has not been taken yet: %s", o.Ref, explain(o.Ref, err))
}

// explain names only the fields of a Secret, since the API's message may quote their values.
func explain(r addonfile.Ref, err error) string {
	refusal, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !r.IsSecret() {
		return err.Error()
	}
	words := []string{string(refusal.ErrStatus.Reason)}
	if details := refusal.ErrStatus.Details; details != nil {
		for _, cause := range details.Causes {
			words = append(words, cause.Field)
		}
	}
	return strings.Join(words, " ")
}

// update gives an object the fields of o, and takes away those that we gave it before and o lacks.
// Fields that only others have set stay.
func update(ctx context.Context, client *kube.Client, ref kube.Ref, o addonfile.Object) error {
	if err := client.TakeOver(ctx, ref); err != nil {
		return err
	}
	body, err := asStored(o)
	if err == nil {
		err = kube.Apply(ctx, client, ref, body)
	}
	// Server-side apply answers so to a list that repeats a key, such as a variable, which the API otherwise takes;
	// and to an unknown field, which a merge patch then names.
	if apierrors.IsInternalError(err) {
		return kube.Merge(ctx, client, ref, body)
	}
	return err
}

// asStored moves a Secret's stringData to data, since only there does server-side apply drop a key.
func asStored(o addonfile.Object) (json.RawMessage, error) {
	if !o.IsSecret() {
		return o.Body, nil
	}
	var secret corev1.Secret
	if err := json.Unmarshal(o.Body, &secret); err != nil || secret.StringData == nil {
		return o.Body, nil //nolint:nilerr // the API says what is wrong with it
	}
	if secret.Data == nil {
		secret.Data = map[string][]byte{}
	}
	for key, text := range secret.StringData {
		secret.Data[key] = []byte(text)
	}
	secret.StringData = nil
	return json.Marshal(secret)
}

// compare reads the cluster's record, and the index of the bundle at path. A missing one is empty.
func compare(ctx context.Context, client *kube.Client, path string) (*kube.Record[record], *addonfile.Index, error) {
	index, err := readIndex(path)
	if err != nil {
		return nil, nil, err
	}
	stored, err := kube.Load[record](ctx, client, recordName)
	return stored, cmp.Or(index, &addonfile.Index{}), err
}

func Changes(ctx context.Context, client *kube.Client, path string) (changes []string, _ error) {
	stored, index, err := compare(ctx, client, path)
	if err != nil {
		return nil, err
	}
	for _, a := range index.Addons {
		if before := stored.Value.find(a.Name); before == nil {
			changes = append(changes, "install the add-on "+a.Name)
		} else if before.Digest != a.Digest {
			changes = append(changes, "patch the objects of the add-on "+a.Name+", over any changes to the same fields")
		}
	}
	for _, p := range stored.Value.Addons {
		if !slices.ContainsFunc(index.Addons, func(a addonfile.Addon) bool { return a.Name == p.Name }) {
			changes = append(changes, "forget the add-on "+p.Name+"; its objects stay until you delete them")
		}
	}
	return changes, nil
}

// Replace makes the bundle at path the cluster's, or with no file there, leaves it with none.
// An add-on that is the same keeps its progress.
func Replace(ctx context.Context, client *kube.Client, path string) error {
	return kube.Retry(func() error {
		stored, index, err := compare(ctx, client, path)
		switch {
		case err != nil || stored.Value.ID == index.ID:
			return err
		case index.ID == "":
			stored.Value = record{}
			return stored.Swap(ctx)
		}
		return store(ctx, client, path, index, stored)
	})
}
