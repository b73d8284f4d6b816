package addons

import (
	"encoding/json"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// head begins every object that is made here.
type head struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta `json:"metadata"`
}

func headOf(r addonfile.Ref) head {
	return head{metav1.TypeMeta{APIVersion: r.APIVersion, Kind: r.Kind}, metav1.ObjectMeta{Namespace: r.Namespace, Name: r.Name}}
}

// object makes an object of a body that begins with headOf(r).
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
	r := addonfile.Ref{APIVersion: "v1", Kind: "Secret", Namespace: namespace, Name: name}
	h := headOf(r)
	return object(r, corev1.Secret{TypeMeta: h.TypeMeta, ObjectMeta: h.Metadata, Type: kind, Data: data})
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

func isTrue(kind string) addonfile.Condition { return addonfile.Condition{Type: kind, Status: "True"} }
func isFalse(kind string) addonfile.Condition {
	return addonfile.Condition{Type: kind, Status: "False"}
}

// step creates objects, and waits for those whose kind has a known sign of being ready.
func step(name string, objects ...addonfile.Object) addonfile.Step {
	s := addonfile.Step{Name: name, Objects: objects}
	for _, o := range objects {
		w := addonfile.Wait{Ref: o.Ref}
		switch kindOf(o.Ref) {
		case kindCRD:
			w.Until, w.Failed = "Established", []addonfile.Condition{isFalse("NamesAccepted")}
		case kindDeployment:
			w.Until, w.Failed = "Available", []addonfile.Condition{isTrue("ReplicaFailure"), isFalse("Progressing")}
		case "Job.batch":
			w.Until, w.Failed = "Complete", []addonfile.Condition{isTrue("Failed")}
		case "HelmChart.helm.cattle.io":
			// A HelmChart has no condition for success. Its Job has.
			w = addonfile.Wait{Ref: addonfile.Ref{APIVersion: "batch/v1", Kind: "Job", Namespace: o.Namespace, Name: "helm-install-" + o.Name},
				Until: "Complete", Failed: []addonfile.Condition{isTrue("Failed")}, Cause: o.Ref}
		case "GitRepository.source.toolkit.fluxcd.io", "Kustomization.kustomize.toolkit.fluxcd.io":
			w.Until, w.Failed = "Ready", []addonfile.Condition{isFalse("Ready")}
		case "Installation.operator.tigera.io":
			// The optional API server has a TigeraStatus of its own, which is not waited for.
			w = addonfile.Wait{Ref: addonfile.Ref{APIVersion: o.APIVersion, Kind: "TigeraStatus", Name: "calico"},
				Until: "Available", Failed: []addonfile.Condition{isTrue("Degraded")}, Cause: o.Ref}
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
	return addonfile.Addon{Name: name, Steps: slices.DeleteFunc(steps, func(s addonfile.Step) bool { return len(s.Objects) == 0 })}
}
