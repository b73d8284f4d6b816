package addons

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

func (r *renderer) manifests(ctx context.Context) ([]addonfile.Addon, error) {
	p := &parser{strict: true}
	var entries [][]addonfile.Object
	for _, m := range r.cfg.Addons.Manifests {
		p.namespace = m.Namespace
		objects, err := r.load(ctx, p, m.Source)
		if err != nil {
			return nil, err
		}
		entries = append(entries, objects)
	}
	r.Warnings = append(r.Warnings, p.warnings...)
	var addons []addonfile.Addon
	all := slices.Concat(entries...)
	for entry, m := range r.cfg.Addons.Manifests {
		objects := withNamespace(m.Namespace, entries[entry], all)
		base := "manifests/" + path.Base(filepath.ToSlash(m.Source))
		name := base
		for i := 2; slices.ContainsFunc(addons, func(a addonfile.Addon) bool { return a.Name == name }); i++ {
			name = fmt.Sprintf("%s#%d", base, i)
		}
		definitions, rest := definitionsFirst("objects", objects)
		addons = append(addons, addon(name, definitions, rest))
	}
	return r.inTurn(addons...), nil
}

// components loads what a project publishes, and makes sure that it is the right thing.
func (r *renderer) components(ctx context.Context, key string, sources []string,
	needs []addonfile.Ref) (all []addonfile.Object, err error) {
	const next = "check %s.version or %[1]s.source"
	for _, source := range sources {
		objects, err := r.load(ctx, &parser{}, source)
		if err != nil && hint.Next(err) == "" {
			err = hint.With(err, next, key)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, objects...)
	}
	if err := lacks(all, needs); err != nil {
		return nil, hint.Usage(hint.With(fmt.Errorf("%s: its source %w", key, err), next, key))
	}
	return all, nil
}

func lacks(objects []addonfile.Object, needs []addonfile.Ref) error {
	for _, need := range needs {
		if !slices.ContainsFunc(objects, func(o addonfile.Object) bool { return o.Ref == need }) {
			return fmt.Errorf("lacks the %s", need)
		}
	}
	return nil
}

// load returns the objects of a URL, a file or a directory.
func (r *renderer) load(ctx context.Context, p *parser, source string) (objects []addonfile.Object, err error) {
	if config.IsURL(source) {
		data, err := r.fetch(ctx, source, nil)
		if err != nil {
			return nil, err
		}
		objects = p.parse(source, data)
		p.wantObjects(source, objects, 0)
		return objects, p.err()
	}
	// Even a checksum would let a short secret be guessed.
	objects = p.parseLocal(source, func(file string, data []byte, objects []addonfile.Object) {
		if !holdsSecret(objects) {
			r.note(file, data)
		}
	})
	return objects, p.err()
}

// parseLocal reads a file, or the manifests below a directory in the order of their paths.
// each, unless it is nil, is given every file with its content and its objects.
func (p *parser) parseLocal(source string, each func(string, []byte, []addonfile.Object)) (all []addonfile.Object) {
	faults := len(p.faults)
	files, err := manifestFiles(source)
	if err != nil {
		p.fault(source, 0, "cannot be read: "+err.Error(), "check its permissions")
	} else if len(files) == 0 {
		p.fault(source, 0, "holds no .yaml, .yml or .json file", "name the directory that has the manifests")
	}
	for _, file := range files {
		data, err := readFile(file)
		if err != nil {
			p.fault(file, 0, "cannot be read: "+err.Error(), "check the file")
			continue
		}
		objects := p.parse(file, data)
		all = append(all, objects...)
		if each != nil {
			each(file, data, objects)
		}
	}
	p.wantObjects(source, all, faults)
	return all
}

func manifestFiles(source string) (files []string, err error) {
	if info, err := os.Stat(source); err != nil || !info.IsDir() {
		return []string{source}, nil //nolint:nilerr // reading it will tell
	}
	hidden := func(name string, _ bool) bool { return strings.HasPrefix(path.Base(name), ".") }
	err = walk(source, hidden, func(name string) error {
		if slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(path.Ext(name))) {
			files = append(files, filepath.Join(source, name))
		}
		return nil
	})
	return files, err
}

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

// walk visits the files below dir in the order of their paths, which it gives with slashes and from dir.
func walk(dir string, skip func(name string, isDir bool) bool, visit func(name string) error) error {
	return fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case !skip(name, entry.IsDir()):
			if !entry.IsDir() {
				return visit(name)
			}
		case entry.IsDir():
			return fs.SkipDir
		}
		return nil
	})
}
