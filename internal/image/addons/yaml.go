package addons

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"regexp"
	"strings"
	"sync"

	"gopkg.in/yaml.v3"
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
	kubeyaml "sigs.k8s.io/yaml"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// maxDocuments bounds the documents of one file.
const maxDocuments = 20_000

// document is a part of a file, and the line on which it begins.
type document struct {
	line int
	text string
}

var separator = regexp.MustCompile(`(?m)^---[ \t]*(#.*)?$`)

// documents splits a file as kubectl does: at the lines of ---, or else as JSON values in a row.
func (p *parser) documents(file, text string) (docs []document) {
	parts := jsonValues(text)
	if parts == nil {
		parts = separator.Split(text, maxDocuments+1)
	}
	if len(parts) > maxDocuments {
		p.fault(file, 0, "is past the limit of 20,000 documents", "split it")
		return nil
	}
	line := 1
	for _, part := range parts {
		rest := strings.TrimLeft(part, "\n")
		docs = append(docs, document{line + len(part) - len(rest), rest})
		line += strings.Count(part, "\n")
	}
	return docs
}

// jsonValues returns nil for text that is not all JSON objects.
func jsonValues(text string) (values []string) {
	if !strings.HasPrefix(strings.TrimSpace(text), "{") {
		return nil
	}
	for dec := json.NewDecoder(strings.NewReader(text)); len(values) <= maxDocuments; {
		start := dec.InputOffset()
		if err := dec.Decode(new(json.RawMessage)); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil
		}
		values = append(values, asYAML(text[start:dec.InputOffset()]))
	}
	return values
}

// jsonEscape finds the escapes that JSON has and YAML lacks, and the one that could be taken for their start.
var jsonEscape = regexp.MustCompile(`\\\\|\\/|(\\u[dD][89a-fA-F]..)+`)

// asYAML respells a JSON document so that the YAML libraries read it rightly.
func asYAML(text string) string {
	text = jsonEscape.ReplaceAllStringFunc(text, func(escape string) string {
		var plain string
		if escape == `\\` || json.Unmarshal([]byte(`"`+escape+`"`), &plain) != nil {
			return escape
		}
		return plain
	})
	return strings.ReplaceAll(text, "\t", " ")
}

// read returns the YAML documents in d that hold something, or nil after a fault.
func (p *parser) read(file string, d document) []*yaml.Node {
	p.yaml.Limits = yamldoc.Standard
	nodes, fault := p.yaml.Read(d.text)
	if fault != nil {
		p.yamlFault(file, d, fault)
	}
	for _, n := range nodes {
		for key := range repeatedKeys(n) {
			p.warnings = append(p.warnings,
				fmt.Sprintf("%s:%d sets a key for the second time, so the first value is lost", file,
					d.line+key.Line-1))
			break
		}
	}
	return nodes
}

func (p *parser) yamlFault(file string, d document, f *yamldoc.Fault) {
	if strings.Contains(f.Message, "not valid") && strings.Contains(d.text, "{{") {
		f.Fix = "if it is a template, render it first, or list its chart under addons.charts"
	}
	p.fault(file, d.line+max(f.Line, 1)-1, f.Message, f.Fix)
}

// repeatedKeys yields each key that its mapping has had before, with that mapping. A key that << brings is not one.
func repeatedKeys(root *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, mapping *yaml.Node) bool) {
		for n := range yamldoc.Nodes(root) {
			seen := map[string]bool{}
			for i := 0; n.Kind == yaml.MappingNode && i < len(n.Content); i += 2 {
				key := n.Content[i]
				if seen[key.Value] && !yield(key, n) {
					return
				}
				seen[key.Value] = key.Value != "<<"
			}
		}
	}
}

// toJSON converts a document that has been read, with the library of kubectl and Helm. It returns nil after a fault.
func (p *parser) toJSON(file string, d document) []byte {
	body, err := kubeyaml.YAMLToJSON([]byte(d.text))
	if err != nil {
		// The library's message may quote a value.
		p.yamlFault(file, d, &yamldoc.Fault{Message: "is not valid YAML for Kubernetes, which takes what JSON can say",
			Fix: "use plain keys and finite numbers, and merge only mappings with <<"})
	}
	return body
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
