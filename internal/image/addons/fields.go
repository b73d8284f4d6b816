package addons

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/json"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// builtIn has the API groups that most manifests use. The cluster checks the others.
var builtIn = sync.OnceValue(func() *runtime.Scheme {
	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(corev1.AddToScheme, appsv1.AddToScheme, batchv1.AddToScheme,
		networkingv1.AddToScheme, policyv1.AddToScheme, rbacv1.AddToScheme, storagev1.AddToScheme)
	utilruntime.Must(groups.AddToScheme(scheme))
	return scheme
})

var wrongType = regexp.MustCompile(`Go struct field \w*\.?(\S+) of type`)

// checkFields finds now what the API's strict validation would refuse later.
func checkFields(o addonfile.Object) error {
	scheme, kind := builtIn(), schema.FromAPIVersionAndKind(o.APIVersion, o.Kind)
	if !scheme.Recognizes(kind) {
		complete := kind.Version == "v1" || kind.Version == "v1beta1" && kind.Group != storagev1.GroupName
		if scheme.IsGroupRegistered(kind.Group) && complete || kind.Group == "extensions" {
			return hint.With(fmt.Errorf("is of no kind that %s has", o.APIVersion),
				"check kind and apiVersion against `kubectl api-resources`")
		}
		return nil
	}
	strict := json.SerializerOptions{Strict: true}
	_, _, err := json.NewSerializerWithOptions(json.DefaultMetaFactory, scheme, scheme, strict).Decode(o.Body, nil, nil)
	if err == nil {
		return nil
	}
	if runtime.IsStrictDecodingError(err) {
		return hint.With(errors.New("has an "+strings.TrimPrefix(err.Error(), "strict decoding error: ")),
			"check its spelling and its indentation")
	}
	if m := wrongType.FindStringSubmatch(err.Error()); m != nil {
		return hint.With(errors.New("has a value of the wrong type at "+m[1]),
			"text that looks like a number or a boolean needs quotes, and a number has none")
	}
	if o.IsSecret() {
		return hint.With(errors.New("has data that is not base64"), "put plain text under stringData")
	}
	return hint.With(fmt.Errorf("has a bad value: %w", err), "correct it")
}
