package scrub

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

var comment = regexp.MustCompile(`(?m)^[ \t]*#.*`)

// editYAML lets edit work on each document, and rewrites the file if edit reports a change. Its comments
// go then, since they often quote an earlier value. A file that is not YAML is refused if it looks private.
func (s *scrubber) editYAML(file, text string, edit func(top *yaml.Node) bool) {
	docs, fault := yamldoc.Read(text)
	if fault != nil {
		if private.MatchString(comment.ReplaceAllString(text, "")) {
			what := fmt.Sprintf("logins, tokens or addresses in text that is not valid YAML (%v)", fault)
			s.refuse(file, what, "fix or remove that file, or build from the vendor's image")
		}
		return
	}
	var out []string
	changed := false
	for _, doc := range docs {
		doc = yamldoc.Copy(doc)
		changed = edit(doc) || changed
		data, err := yaml.Marshal(doc)
		if err != nil {
			s.check(fmt.Errorf("rewrite %s in the base: %w", file, err))
		}
		out = append(out, string(data))
	}
	if !changed {
		return
	}
	header := ""
	if strings.HasPrefix(text, cloudConfig) {
		header = cloudConfig + "\n"
	}
	s.rewrite(file, header+strings.Join(out, "---\n"))
}

// value returns what a mapping has under key, or an empty node.
func value(mapping *yaml.Node, key string) *yaml.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if mapping.Kind == yaml.MappingNode && pair[0].Value == key {
			return pair[1]
		}
	}
	return &yaml.Node{}
}

// drop removes keys from a mapping, and reports whether it had any.
func drop(mapping *yaml.Node, keys ...string) bool {
	if mapping.Kind != yaml.MappingNode {
		return false
	}
	all := mapping.Content
	mapping.Content = nil
	for pair := range slices.Chunk(all, 2) {
		if !slices.Contains(keys, pair[0].Value) {
			mapping.Content = append(mapping.Content, pair...)
		}
	}
	return len(mapping.Content) < len(all)
}

func set(mapping *yaml.Node, key, text string) {
	mapping.Content = append(mapping.Content,
		&yaml.Node{Kind: yaml.ScalarNode, Value: key}, &yaml.Node{Kind: yaml.ScalarNode, Value: text})
}

// words joins all the keys and values in n.
func words(n *yaml.Node) string {
	var all []string
	for child := range yamldoc.Nodes(n) {
		if child.Value != "" {
			all = append(all, child.Value)
		}
	}
	return strings.Join(all, " ")
}
