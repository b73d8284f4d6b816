package addons

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const (
	// maxObject is the most that etcd stores under one key.
	maxObject = 1536 << 10
	maxFaults = 1000
)

// parser reads manifests as kubectl does, and collects their faults. No fault quotes a value, which may be a secret.
type parser struct {
	// strict is for the user's own: it also checks the fields of Kubernetes's kinds, and that no object comes twice.
	strict bool
	// namespace is for the objects that name none.
	namespace string
	yaml      yamldoc.Reader
	faults    []config.Fault
	warnings  []string
	seen      map[addonfile.Ref]sighting
	// clusterKinds are the kinds without a namespace that the CRDs so far define.
	clusterKinds []string
}

// sighting is where an object first came.
type sighting struct {
	where string
	body  []byte
}

func (p *parser) fault(file string, line int, message, fix string) {
	if len(p.faults) < maxFaults {
		p.faults = append(p.faults, config.Fault{File: file, Line: line, Message: message, Fix: fix})
	}
}

func (p *parser) err() error {
	if len(p.faults) == 0 {
		return nil
	}
	return hint.Usage(&config.Faults{List: p.faults})
}

// inlineDocument is one that kubectl refuses, and that the YAML library would drop without a word.
var inlineDocument = regexp.MustCompile(`(?m)^---[ \t]+\S`)

func (p *parser) parse(file string, data []byte) (objects []addonfile.Object) {
	for _, d := range p.documents(file, text.Plain(data)) {
		if at := inlineDocument.FindStringIndex(d.text); at != nil {
			p.fault(file, d.line+strings.Count(d.text[:at[0]], "\n"), "has text behind ---",
				"begin the document on the next line")
			continue
		}
		nodes := p.read(file, d)
		if len(nodes) == 0 || p.lacksSeparator(file, d, nodes[0]) {
			continue
		}
		if body := p.toJSON(file, d); body != nil {
			objects = append(objects, p.objects(file, d.line, body)...)
		}
	}
	return objects
}

// lacksSeparator reports two objects in one document, of which kubectl would drop the first without a word.
func (p *parser) lacksSeparator(file string, d document, root *yaml.Node) bool {
	for key, mapping := range repeatedKeys(root) {
		if mapping == root && key.Value == "kind" {
			p.fault(file, d.line+key.Line-1, "has a kind that is already set", "put a line of --- between two objects")
			return true
		}
	}
	return false
}

// wantObjects reports a source that has given neither objects nor faults since there were so many faults.
func (p *parser) wantObjects(source string, objects []addonfile.Object, faults int) {
	if len(objects) == 0 && len(p.faults) == faults {
		p.fault(source, 0, "holds no Kubernetes object", "fill it in, or leave it out")
	}
}

// objects returns one object, or the items of a list.
func (p *parser) objects(file string, line int, body []byte) (objects []addonfile.Object) {
	var o struct {
		APIVersion, Kind string
		Metadata         struct{ Name, Namespace string }
		Items            []json.RawMessage
		SOPS             json.RawMessage
	}
	err := json.Unmarshal(body, &o)
	ref := refTo(o.APIVersion, o.Kind, o.Metadata.Namespace, o.Metadata.Name)
	switch wrong, mistyped := errors.AsType[*json.UnmarshalTypeError](err); {
	case mistyped && wrong.Field != "":
		p.fault(file, line, "has a value of the wrong type at "+wrong.Field,
			"put quotes around a name that looks like a number")
	case err != nil || o.APIVersion == "" || o.Kind == "":
		p.fault(file, line, "is not a Kubernetes object, which has apiVersion and kind",
			"add them, or keep the file apart from the manifests")
	case strings.HasPrefix(o.APIVersion, "kustomize.config.k8s.io/"):
		p.fault(file, line, "is for kustomize, which is not run",
			"give the output of `kubectl kustomize`, or let Flux apply it")
	case o.SOPS != nil:
		p.fault(file, line, "is encrypted with SOPS", "let Flux apply it, with addons.flux.sops-age-key")
	case strings.HasSuffix(o.Kind, "List") && ref.Name == "":
		for _, item := range o.Items {
			objects = append(objects,
				p.objects(file, line, withKind(item, o.APIVersion, strings.TrimSuffix(o.Kind, "List")))...)
		}
	case ref.Name == "":
		p.fault(file, line, "has a "+o.Kind+" without metadata.name",
			"add it; generateName would make another object at each try")
	case len(body) > maxObject:
		p.fault(file, line, fmt.Sprintf("the %s is larger than the 1.5 MiB that Kubernetes stores", ref), "split it")
	default:
		objects = []addonfile.Object{p.place(addonfile.Object{Ref: ref, Body: body})}
		if p.strict {
			p.checkOwn(file, line, objects[0])
		}
	}
	return objects
}

// withKind gives an item the kind of its list, as the API leaves it out of the lists that it returns.
func withKind(item json.RawMessage, apiVersion, kind string) []byte {
	var keys map[string]json.RawMessage
	if kind == "" || json.Unmarshal(item, &keys) != nil || keys == nil || keys["kind"] != nil ||
		keys["apiVersion"] != nil {
		return item
	}
	keys["apiVersion"], _ = json.Marshal(apiVersion) // text and JSON are always encoded
	keys["kind"], _ = json.Marshal(kind)
	item, _ = json.Marshal(keys)
	return item
}

func (p *parser) checkOwn(file string, line int, o addonfile.Object) {
	if err := checkFields(o); err != nil {
		p.fault(file, line, fmt.Sprintf("the %s %v", o.Ref, err), hint.Next(err))
	}
	id := addonfile.Ref{Kind: kindOf(o.Ref), Namespace: cmp.Or(o.Namespace, "default"), Name: o.Name}
	if first, twice := p.seen[id]; twice && !bytes.Equal(first.body, o.Body) {
		p.fault(file, line, fmt.Sprintf("the %s is already at %s, with other content", o.Ref, first.where),
			"keep one of the two; an object that exists is left as it is")
	}
	if p.seen == nil {
		p.seen = map[addonfile.Ref]sighting{}
	}
	p.seen[id] = sighting{fmt.Sprintf("%s:%d", file, line), o.Body}
}
