package site

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The operators cannot be had here. What follows stands in for their manifests: it has
// their names and their order, and Deployments of an image that does not exist.

// definition returns the real CRD from dir, or where dir is empty one that takes any field.
func (s *Site) definition(dir, group, plural, kind, scope string) string {
	if dir == "" {
		return fmt.Sprintf(`---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %[2]s.%[1]s}
spec:
  group: %[1]s
  names: {plural: %[2]s, kind: %[3]s}
  scope: %[4]s
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
`, group, plural, kind, scope)
	}
	data, err := os.ReadFile(filepath.Join(dir, group+"_"+plural+".yaml"))
	if err != nil {
		s.t.Fatal(err)
	}
	return "---\n" + string(data) + "\n"
}

func operators(namespace string, names ...string) string {
	text := "---\n{apiVersion: v1, kind: Namespace, metadata: {name: " + namespace + "}}\n"
	for _, name := range names {
		text += strings.NewReplacer("NAMESPACE", namespace, "NAME", name).Replace(`---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: NAME, namespace: NAMESPACE}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: NAME, namespace: NAMESPACE}
spec:
  selector: {matchLabels: {app: NAME}}
  template:
    metadata: {labels: {app: NAME}}
    spec:
      containers: [{name: stand-in, image: stand-in.invalid/NAME, args: [NAME.NAMESPACE.svc.cluster.local.]}]
`)
	}
	return text
}

// Calico publishes a stand-in for a release. crds is a directory of the real CRDs, or empty.
func (s *Site) Calico(version, crds string) {
	dir := "https://raw.githubusercontent.com/projectcalico/calico/" + version + "/manifests/"
	s.Put(dir+"v1_crd_projectcalico_org.yaml", []byte(
		s.definition(crds, "crd.projectcalico.org", "felixconfigurations", "FelixConfiguration", "Cluster")+
			s.definition(crds, "operator.tigera.io", "installations", "Installation", "Cluster")+
			s.definition("", "operator.tigera.io", "tigerastatuses", "TigeraStatus", "Cluster")))
	s.Put(dir+"tigera-operator.yaml", []byte(operators("tigera-operator", "tigera-operator")))
}

// Flux publishes a stand-in for a release. crds is a directory of the real CRDs, or empty.
func (s *Site) Flux(version, crds string) {
	stored := "https://release-assets.githubusercontent.com/flux2/" + version + "/install.yaml"
	s.Redirect("https://github.com/fluxcd/flux2/releases/download/"+version+"/install.yaml", stored+"?sig=temporary")
	s.Put(stored, []byte(operators("flux-system", "source-controller", "kustomize-controller")+
		s.definition(crds, "source.toolkit.fluxcd.io", "gitrepositories", "GitRepository", "Namespaced")+
		s.definition(crds, "kustomize.toolkit.fluxcd.io", "kustomizations", "Kustomization", "Namespaced")))
}

// ChartArchive returns a packaged chart, with values as its values.yaml.
func (s *Site) ChartArchive(name, version, values string) []byte {
	var archive bytes.Buffer
	z := gzip.NewWriter(&archive)
	w := tar.NewWriter(z)
	var errs []error
	for _, file := range [][2]string{
		{"Chart.yaml", fmt.Sprintf("apiVersion: v2\nname: %s\nversion: %s\n", name, version)}, {"values.yaml", values},
	} {
		errs = append(errs,
			w.WriteHeader(&tar.Header{Name: name + "/" + file[0], Mode: 0o644, Size: int64(len(file[1]))}))
		_, err := w.Write([]byte(file[1]))
		errs = append(errs, err)
	}
	if err := errors.Join(append(errs, w.Close(), z.Close())...); err != nil {
		s.t.Fatal(err)
	}
	return archive.Bytes()
}

// Charts publishes a Helm repository with versions of one chart.
func (s *Site) Charts(repo, name, values string, versions ...string) {
	index := "apiVersion: v1\nentries:\n  " + name + ":\n"
	for _, version := range versions {
		file, archive := "charts/"+name+"-"+version+".tgz", s.ChartArchive(name, version, values)
		s.Put(repo+"/"+file, archive)
		index += fmt.Sprintf("    - {name: %s, version: %s, digest: %x, urls: [%s]}\n",
			name, version, sha256.Sum256(archive), file)
	}
	s.Put(repo+"/index.yaml", []byte(index))
}
