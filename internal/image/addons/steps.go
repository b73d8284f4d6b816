package addons

import (
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func refTo(apiVersion, kind, namespace, name string) addonfile.Ref {
	return addonfile.Ref{APIVersion: apiVersion, Kind: kind, Namespace: namespace, Name: name}
}

// head begins every object that is made here.
type head struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta `json:"metadata"`
}

func headOf(r addonfile.Ref) head { return head{typeOf(r), metaOf(r)} }

func typeOf(r addonfile.Ref) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: r.APIVersion, Kind: r.Kind}
}

func metaOf(r addonfile.Ref) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: r.Namespace, Name: r.Name}
}

func object[T any](r addonfile.Ref, body T) addonfile.Object {
	data, err := json.Marshal(body)
	if err != nil {
		panic(err) // the types are fixed at compile time
	}
	return addonfile.Object{Ref: r, Body: data}
}

func withSpec[T any](r addonfile.Ref, spec T) addonfile.Object {
	return object(r, struct {
		head
		Spec T `json:"spec"`
	}{headOf(r), spec})
}

func secret(namespace, name string, kind corev1.SecretType, data map[string][]byte) addonfile.Object {
	r := refTo("v1", "Secret", namespace, name)
	return object(r, corev1.Secret{TypeMeta: typeOf(r), ObjectMeta: metaOf(r), Type: kind, Data: data})
}

func basicLogin(user string, password config.Secret) map[string][]byte {
	return map[string][]byte{"username": []byte(user), "password": []byte(password)}
}

func holdsSecret(objects []addonfile.Object) bool {
	return slices.ContainsFunc(objects, func(o addonfile.Object) bool { return o.IsSecret() })
}

// kindOf is the kind with its API group, such as Deployment.apps.
func kindOf(r addonfile.Ref) string {
	if group, _, ok := strings.Cut(r.APIVersion, "/"); ok {
		return r.Kind + "." + group
	}
	return r.Kind
}

const (
	kindCRD        = "CustomResourceDefinition.apiextensions.k8s.io"
	kindDeployment = "Deployment.apps"
)

func is(kind, status string) []addonfile.Condition {
	return []addonfile.Condition{{Type: kind, Status: status}}
}

// step creates objects, and waits for those whose kind has a known sign of being ready.
func step(name string, objects ...addonfile.Object) addonfile.Step {
	s := addonfile.Step{Name: name, Objects: objects}
	for _, o := range objects {
		w := addonfile.Wait{Ref: o.Ref}
		switch kindOf(o.Ref) {
		case kindCRD:
			w.Until, w.Failed = "Established", is("NamesAccepted", "False")
		case kindDeployment:
			w.Until, w.Failed = "Available", append(is("ReplicaFailure", "True"), is("Progressing", "False")...)
		case "Job.batch":
			w.Until, w.Failed = "Complete", is("Failed", "True")
		case "HelmChart.helm.cattle.io":
			// A HelmChart has no condition for success. Its Job has.
			w.Ref, w.Cause = refTo("batch/v1", "Job", o.Namespace, "helm-install-"+o.Name), o.Ref
			w.Until, w.Failed = "Complete", is("Failed", "True")
		case "GitRepository.source.toolkit.fluxcd.io", "Kustomization.kustomize.toolkit.fluxcd.io":
			w.Until, w.Failed = "Ready", is("Ready", "False")
		case "Installation.operator.tigera.io":
			// The optional API server has a TigeraStatus of its own, which is not waited for.
			w.Ref, w.Cause = refTo(o.APIVersion, "TigeraStatus", "", "calico"), o.Ref
			w.Until, w.Failed = "Available", is("Degraded", "True")
		default:
			continue
		}
		s.Waits = append(s.Waits, w)
	}
	return s
}

// definitionsFirst makes two steps, the first for the namespaces and CRDs on which the rest may depend.
func definitionsFirst(name string, objects []addonfile.Object) (definitions, rest addonfile.Step) {
	var first, second []addonfile.Object
	for _, o := range objects {
		if kind := kindOf(o.Ref); kind == kindCRD || kind == "Namespace" {
			first = append(first, o)
		} else {
			second = append(second, o)
		}
	}
	return step("definitions", first...), step(name, second...)
}

// addon leaves out the steps that have nothing to do.
func addon(name string, steps ...addonfile.Step) addonfile.Addon {
	steps = slices.DeleteFunc(steps, func(s addonfile.Step) bool { return len(s.Objects) == 0 })
	return addonfile.Addon{Name: name, Steps: steps}
}
