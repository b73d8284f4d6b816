package addons

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"strings"

	"gopkg.in/yaml.v3"
	kubeyaml "sigs.k8s.io/yaml"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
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
