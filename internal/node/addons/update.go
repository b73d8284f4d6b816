package addons

import (
	"context"
	"encoding/json"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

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
