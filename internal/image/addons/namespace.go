package addons

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// clusterKinds are the usual kinds of Kubernetes that have no namespace.
const clusterKinds = `Namespace Node PersistentVolume ` + kindCRD + ` APIService.apiregistration.k8s.io
	ClusterRole.rbac.authorization.k8s.io ClusterRoleBinding.rbac.authorization.k8s.io
	StorageClass.storage.k8s.io CSIDriver.storage.k8s.io IngressClass.networking.k8s.io
	PriorityClass.scheduling.k8s.io RuntimeClass.node.k8s.io
	MutatingWebhookConfiguration.admissionregistration.k8s.io
	ValidatingWebhookConfiguration.admissionregistration.k8s.io
	ValidatingAdmissionPolicy.admissionregistration.k8s.io
	ValidatingAdmissionPolicyBinding.admissionregistration.k8s.io`

// place gives the parser's namespace to an object that names none, as `kubectl -n` does: by where it is
// sent, and not in its body. So the API has the last word on a kind that is not known here.
func (p *parser) place(o addonfile.Object) addonfile.Object {
	kind := kindOf(o.Ref)
	var crd struct {
		Spec struct {
			Group, Scope string
			Names        struct{ Kind string }
		}
	}
	if kind == kindCRD && json.Unmarshal(o.Body, &crd) == nil && crd.Spec.Scope == "Cluster" {
		p.clusterKinds = append(p.clusterKinds, crd.Spec.Names.Kind+"."+crd.Spec.Group)
	}
	if o.Namespace == "" && !slices.Contains(p.clusterKinds, kind) &&
		!slices.Contains(strings.Fields(clusterKinds), kind) {
		o.Namespace = p.namespace
	}
	return o
}

// withNamespace makes objects bring a namespace. Whichever entry comes first creates it,
// so it is as any of all defines it.
func withNamespace(name string, objects, all []addonfile.Object) []addonfile.Object {
	ref := refTo("v1", "Namespace", "", name)
	isIt := func(o addonfile.Object) bool { return o.Ref == ref }
	if name == "" || slices.ContainsFunc(objects, isIt) {
		return objects
	}
	namespace := object(ref, headOf(ref))
	if i := slices.IndexFunc(all, isIt); i >= 0 {
		namespace = all[i]
	}
	return append([]addonfile.Object{namespace}, objects...)
}
