// Package yamldoc parses the YAML that users give, within limits. A few lines of aliases can stand
// for gigabytes, so text is measured here before any library that expands them sees it.
package yamldoc

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode"

	"gopkg.in/yaml.v3"
)

// Limits bound a text, with each alias counted in full. Keys count as values.
type Limits struct{ Depth, Values, Text int }

// Standard is for all but the config. It leaves room for a list of the largest objects that Kubernetes stores.
var Standard = Limits{Depth: 100, Values: 1_000_000, Text: 16 << 20}

// Fault is what is wrong with a text. It quotes no value, which may be a secret.
type Fault struct {
	// Line counts from 1. It is 0 for a fault of the whole text.
	Line         int
	Message, Fix string
}

func (f *Fault) Error() string {
	if f.Line == 0 {
		return "it " + f.Message
	}
	return fmt.Sprintf("line %d %s", f.Line, f.Message)
}

// Reader also holds to its limits what aliases add to all the texts that it has read.
type Reader struct {
	Limits
	aliased size
}

type size struct{ values, text int }

// Read is Reader.Read for one text, within the standard limits.
func Read(text string) ([]*yaml.Node, *Fault) { return (&Reader{Limits: Standard}).Read(text) }

// Read returns the documents that hold something. They can be walked without care for alias loops.
func (r *Reader) Read(text string) ([]*yaml.Node, *Fault) {
	// Parsing alone takes a hundred bytes for each value, and hardly any value goes without one of these marks.
	marks := 0
	for _, mark := range ",:-?[{" {
		marks += strings.Count(text, string(mark))
	}
	if len(text) > r.Text || marks > max(r.Values, Standard.Values) {
		return nil, &Fault{0, "is past " + r.sizeLimit(), "split it"}
	}
	docs, err := parse(text)
	if err != nil {
		return nil, r.syntax(text, err)
	}
	var total size
	for _, doc := range docs {
		if fault := r.measure(doc, 1, 0, &total); fault != nil {
			return nil, fault
		}
	}
	return docs, nil
}

func parse(text string) ([]*yaml.Node, error) {
	var docs []*yaml.Node
	for dec := yaml.NewDecoder(strings.NewReader(text)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, err
		}
		if len(doc.Content) > 0 && !IsNull(doc.Content[0]) {
			docs = append(docs, doc.Content[0])
		}
	}
}

// measure adds n to total. alias is the line of the outermost alias that has led to n, or 0.
func (r *Reader) measure(n *yaml.Node, depth, alias int, total *size) *Fault {
	if alias == 0 && n.Kind == yaml.AliasNode {
		alias = n.Line
	}
	line := n.Line
	n = Resolve(n)
	total.add(n)
	if alias > 0 {
		r.aliased.add(n)
		line = alias
	}
	if depth > r.Depth {
		return &Fault{line, r.tooDeep(), "flatten it, and check that no alias is inside its own anchor"}
	}
	if r.exceeds(*total) || alias > 0 && r.exceeds(r.aliased) {
		return &Fault{line, "is past " + r.sizeLimit() + ", counting each alias in full",
			"use fewer values and aliases"}
	}
	for _, child := range n.Content {
		if fault := r.measure(child, depth+1, alias, total); fault != nil {
			return fault
		}
	}
	return nil
}

func (s *size) add(n *yaml.Node) { s.values, s.text = s.values+1, s.text+len(n.Value) }

func (l Limits) exceeds(s size) bool { return s.values > l.Values || s.text > l.Text }

func (l Limits) sizeLimit() string {
	values := fmt.Sprint(l.Values)
	for i := len(values) - 3; i > 0; i -= 3 {
		values = values[:i] + "," + values[i:]
	}
	return fmt.Sprintf("the limit of %s values or %d MiB", values, l.Text>>20)
}

func (l Limits) tooDeep() string {
	return fmt.Sprintf("is nested deeper than the limit of %d levels", l.Depth)
}

// maxSearch bounds the text in which failingLine looks, as it parses some twenty times.
const maxSearch = 1 << 20

// failingLine returns the line of a parser's error. The parser names the one on which the enclosing block
// began, so the real one is found as the shortest start of the text that fails in the same way.
func failingLine(text string, err error) (number int, line string) {
	lines := strings.SplitAfter(text, "\n")
	i := sort.Search(len(lines)-1, func(i int) bool {
		_, e := parse(strings.Join(lines[:i+1], ""))
		return e != nil && e.Error() == err.Error()
	})
	return i + 1, lines[i]
}

func (l Limits) syntax(text string, err error) *Fault {
	m := regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`).FindStringSubmatch(err.Error())
	message := m[2]
	f := &Fault{Message: "is not valid YAML: " + message,
		Fix: "check the indentation, and put quotes around a value that holds punctuation"}
	f.Line, _ = strconv.Atoi(m[1])
	line := ""
	if len(text) <= maxSearch {
		f.Line, line = failingLine(text, err)
	}
	switch indent := strings.TrimSuffix(line, strings.TrimLeftFunc(line, unicode.IsSpace)); {
	case strings.Contains(message, "unknown anchor"):
		// The parser quotes the name, which may be a password that begins with a star.
		f.Message = "is not valid YAML: a value that begins with * names no anchor"
		f.Fix = "put quotes around the value"
	case strings.Contains(message, "max depth"):
		f.Message, f.Fix = l.tooDeep(), "flatten it"
	case strings.Contains(message, "UTF-8"), strings.Contains(message, "control characters"):
		f.Fix = "save the file as plain text in UTF-8"
	case strings.Trim(indent, " \n") != "":
		f.Fix = "indent with plain spaces, not with tabs or no-break spaces"
	case strings.HasPrefix(line, "```"):
		f.Fix = "remove the lines of ```, which are Markdown's"
	case strings.Contains(text, ":\u00a0"):
		f.Fix = "a colon is followed by a no-break space, as in text from a web page; type a plain space there"
	case strings.Contains(message, "escape") || strings.Contains(message, "hexdecimal"):
		f.Fix = "use single quotes around a value that holds a backslash"
	}
	return f
}

// Resolve returns the node that an alias stands for, and any other node itself.
func Resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// Copy returns n with no comments and no aliases, so that any part can stand without the rest.
func Copy(n *yaml.Node) *yaml.Node {
	n = Resolve(n)
	copied := &yaml.Node{Kind: n.Kind, Style: n.Style, Tag: n.Tag, Value: n.Value}
	for _, child := range n.Content {
		copied.Content = append(copied.Content, Copy(child))
	}
	return copied
}

func IsNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// Nodes yields n and all that is written inside it, without following aliases.
func Nodes(n *yaml.Node) iter.Seq[*yaml.Node] {
	return func(yield func(*yaml.Node) bool) { visit(n, yield) }
}

func visit(n *yaml.Node, yield func(*yaml.Node) bool) bool {
	return yield(n) && !slices.ContainsFunc(n.Content, func(child *yaml.Node) bool { return !visit(child, yield) })
}
