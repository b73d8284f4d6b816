package addons

import (
	"bytes"
	"context"
	"errors"
	"strings"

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
	if err = kube.Create(ctx, s.Client, ref, o.Body); err != nil {
		// The API judges an object before it looks for the name: a Service's own port is taken, for one.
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
	case !apierrors.IsInvalid(err) && !apierrors.IsBadRequest(err) && !apierrors.IsForbidden(err) && !apierrors.IsRequestEntityTooLargeError(err):
		return waiting("the %s has not been taken yet: %s", o.Ref, explain(o.Ref, err))
	}
	return failed("the API refuses the %s: %s", o.Ref, explain(o.Ref, err))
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
