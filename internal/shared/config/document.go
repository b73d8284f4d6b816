package config

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// document returns the top mapping of a config, or nil after a fault. The
// result is within the limits, so it can be walked without care for alias loops.
func (r *report) document(data []byte) *yaml.Node {
	if len(data) > maxFileSize {
		r.at(0, "", "is larger than the limit of 1 MiB",
			"check that this is the config; give long content as {file: PATH}")
		return nil
	}
	text := text.Plain(data)
	if i := strings.IndexFunc(text, notText); i >= 0 {
		r.at(1+strings.Count(text[:i], "\n"), "", "has a control character, or bytes that are not UTF-8",
			"save the file as plain text in UTF-8")
		return nil
	}
	reader := yamldoc.Reader{Limits: yamldoc.Limits{Depth: maxDepth, Values: maxValues, Text: maxText}}
	docs, fault := reader.Read(text)
	switch {
	case fault != nil:
		r.at(fault.Line, "", fault.Message, fault.Fix)
	case len(docs) == 0:
		r.at(0, "", "holds no settings", "write `version: 1`, or delete the file and run `prole-image init`")
	case len(docs) > 1:
		r.at(docs[1].Line, "", "has a second YAML document", "remove the --- above this line")
	case docs[0].Kind != yaml.MappingNode:
		r.at(docs[0].Line, "", "is not a set of `key: value` lines",
			"check that this is the config; `prole-image init` writes one")
	case r.knownVersion(docs[0]):
		return docs[0]
	}
	return nil
}

func notText(c rune) bool {
	return c == utf8.RuneError || unicode.IsControl(c) && c != '\n' && c != '\t'
}

// knownVersion stops at a later format, whose keys would all look like mistakes.
func (r *report) knownVersion(root *yaml.Node) bool {
	for pair := range slices.Chunk(root.Content, 2) {
		var version int
		if pair[0].Value == "version" && pair[1].Decode(&version) == nil && version > formatVersion {
			message := fmt.Sprintf("is %d, and this release reads version %d", version, formatVersion)
			r.at(pair[0].Line, "version", message, "install a newer prole-image")
			return false
		}
	}
	return true
}

type entry struct {
	name  string
	line  int
	value *yaml.Node
}

// entries lists a mapping's keys, with those that << merges in, each once.
func (r *report) entries(n *yaml.Node, key string) []entry {
	var own, merged []entry
	seen := map[string]int{}
	for i := 0; i < len(n.Content); i += 2 {
		line, k, v := n.Content[i].Line, yamldoc.Resolve(n.Content[i]), yamldoc.Resolve(n.Content[i+1])
		switch {
		case k.Kind != yaml.ScalarNode:
			r.at(line, key, "has a key that is not a plain word", "put quotes around a value that begins with { or [")
		case k.ShortTag() == "!!merge":
			for _, m := range items(v) {
				if m := yamldoc.Resolve(m); m.Kind == yaml.MappingNode {
					merged = append(merged, r.entries(m, key)...)
				} else {
					r.at(line, child(key, "<<"), "can merge only a mapping",
						"name an anchor that is set on `key: value` lines")
				}
			}
		case seen[k.Value] > 0:
			r.at(line, child(key, k.Value), fmt.Sprintf("is already set on line %d", seen[k.Value]),
				"join the two, or remove one")
		default:
			seen[k.Value] = line
			own = append(own, entry{k.Value, line, v})
		}
	}
	for _, e := range merged {
		if seen[e.name] == 0 {
			seen[e.name] = e.line
			own = append(own, e)
		}
	}
	return own
}

// items takes a single value as a list of one.
func items(n *yaml.Node) []*yaml.Node {
	if n.Kind == yaml.SequenceNode {
		return n.Content
	}
	return []*yaml.Node{n}
}
