package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// field is one key of a struct.
type field struct {
	name string
	reflect.StructField
}

// fields lists t's keys, with those of inlined structs.
func fields(t reflect.Type) []field {
	var list []field
	for _, f := range reflect.VisibleFields(t) {
		if name, _, _ := strings.Cut(f.Tag.Get("yaml"), ","); name != "" && name != "-" {
			list = append(list, field{name, f})
		}
	}
	return list
}

// shortField returns the key for which a single value stands, if t is a struct that has one.
func shortField(t reflect.Type) (field, bool) {
	if t.Kind() == reflect.Struct {
		for _, f := range fields(t) {
			if f.Tag.Get("short") != "" {
				return f, true
			}
		}
	}
	return field{}, false
}

// decode stores n in v. Unlike yaml's own decoder it goes on after a fault,
// notes each key's line, and takes text as it was typed: NO stays NO and 007 stays 007.
func (l *loader) decode(n *yaml.Node, v reflect.Value, key string, tag reflect.StructTag) {
	n = yamldoc.Resolve(n)
	if !l.literal(n, key) {
		return
	}
	switch out := v.Addr().Interface().(type) {
	case *Secret:
		*out = Secret(l.secret(n, key, tag.Get("verbatim") != ""))
		return
	case *SSHKeys:
		*out = l.sshKeys(n, key)
		return
	case *Document:
		*out = l.decodeDocument(n, key)
		return
	case *K3sValue:
		*out = l.k3sValue(n, key)
		return
	}
	if yamldoc.IsNull(n) {
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		l.decode(n, v.Elem(), key, tag)
	case reflect.Slice:
		l.decodeList(n, v, key, tag)
	case reflect.Map, reflect.Struct:
		switch short, ok := shortField(v.Type()); {
		case ok && n.Kind == yaml.ScalarNode:
			l.decode(n, v.FieldByIndex(short.Index), key, short.Tag)
		case n.Kind != yaml.MappingNode:
			l.refuse(key, "must be a section of `key: value` lines", sectionFix(v.Type()))
		case v.Kind() == reflect.Map:
			l.decodeMap(n, v, key)
		default:
			l.decodeStruct(n, v, key)
		}
	default:
		if n.Kind != yaml.ScalarNode {
			l.refuse(key, "must be a single value", "give one value, in quotes if it holds punctuation")
			return
		}
		l.decodeScalar(n.Value, v, key, tag)
	}
}

// literal refuses text that YAML would silently read as something else.
func (l *loader) literal(n *yaml.Node, key string) bool {
	switch {
	case n.Style&yaml.TaggedStyle != 0 && n.Tag != "!!str":
		l.refuse(key, "begins with !, which YAML reads as a tag", "put quotes around the value")
	case n.Anchor != "" && yamldoc.IsNull(n):
		l.refuse(key, "begins with &, which YAML reads as an anchor", "put quotes around the value")
	case n.Style == 0 && strings.IndexAny(n.Value, "“”„‘’") == 0:
		l.refuse(key, "begins with a curly quote, which would become part of the value", `use straight quotes: "..."`)
	default:
		return true
	}
	return false
}

func sectionFix(t reflect.Type) string {
	if t.Kind() == reflect.Map {
		return "write each entry as `name: value`, with a space after the colon"
	}
	return "indent its keys under it: " + strings.Join(names(fields(t)), ", ")
}

func names(list []field) []string {
	out := make([]string, len(list))
	for i, f := range list {
		out[i] = f.name
	}
	return out
}

func (l *loader) decodeList(n *yaml.Node, v reflect.Value, key string, tag reflect.StructTag) {
	for i, element := range items(n) {
		k := item(key, i)
		if v.Type() == reflect.TypeFor[WiFiList]() && n.Kind != yaml.SequenceNode {
			k = key
		}
		l.lines[k] = cmp.Or(l.lines[k], element.Line)
		v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
		if yamldoc.IsNull(yamldoc.Resolve(element)) {
			l.refuse(k, "is an empty list item", "fill it in or remove it")
			continue
		}
		if l.whole(n, i, k, tag.Get("commas")) {
			l.decode(element, v.Index(i), k, tag)
		}
	}
}

// element is the key of a list's item, or of the one that stands in place of the list.
func (l *loader) element(key string, i int) string {
	if l.given(item(key, i)) {
		return item(key, i)
	}
	return key
}

// whole refuses a list's item that was typed as one word with the item before it. Where only the "values" of
// arguments hold commas, [quiet,splash] and [a=1,b=2] are two items, and [a=1,2] and [a=x=1,y=2] are one.
func (l *loader) whole(list *yaml.Node, i int, key, commas string) bool {
	if commas == "" || i == 0 || !splitAtComma(list.Content[i-1], list.Content[i]) {
		return true
	}
	signs := strings.Count(list.Content[i-1].Value, "=")
	if commas == "values" && (signs == 0 || signs == 1 && strings.Contains(list.Content[i].Value, "=")) {
		return true
	}
	l.refuse(key, "follows a comma, at which YAML has ended the item before it",
		"put quotes around an item that holds a comma, or a space after a comma between two items")
	return false
}

// splitAtComma reports whether only a comma stands between two pieces of text without quotes.
func splitAtComma(a, b *yaml.Node) bool {
	return a.Style == 0 && b.Style == 0 && a.Line == b.Line && b.Column == a.Column+utf8.RuneCountInString(a.Value)+1
}

func (l *loader) decodeMap(n *yaml.Node, v reflect.Value, key string) {
	for _, e := range l.entries(n, key) {
		// In other maps than k3s's a key may stand alone.
		i := slices.Index(n.Content, e.value)
		split := i > 2 && splitAtComma(n.Content[i-2], n.Content[i-1])
		if (split || v.Type() == reflect.TypeFor[K3sKeys]()) && l.strayText(n, e, key) {
			continue
		}
		k := child(key, e.name)
		l.lines[k] = e.line
		value := reflect.New(v.Type().Elem()).Elem()
		l.decode(e.value, value, k, "")
		if v.IsNil() {
			v.Set(reflect.MakeMap(v.Type()))
		}
		v.SetMapIndex(reflect.ValueOf(e.name), value)
	}
}

func (l *loader) decodeStruct(n *yaml.Node, v reflect.Value, key string) {
	known := fields(v.Type())
	for _, e := range l.entries(n, key) {
		i := slices.Index(names(known), e.name)
		if i < 0 {
			if !l.strayText(n, e, key) {
				l.at(e.line, child(key, e.name), "is not a known key", unknownKeyFix(e.name, names(known)))
			}
			continue
		}
		k := child(key, e.name)
		l.lines[k] = e.line
		l.decode(e.value, v.FieldByIndex(known[i].Index), k, known[i].Tag)
	}
	for _, f := range known {
		if f.Tag.Get("need") != "" && v.FieldByIndex(f.Index).IsZero() {
			l.refuse(child(key, f.name), "is missing", "add it. "+f.Tag.Get("doc"))
		}
	}
}

// strayText reports a key without a value between braces. That is what a comma
// or a missing space makes of a password, so the text is not shown.
func (l *loader) strayText(parent *yaml.Node, e entry, key string) bool {
	if parent.Style&yaml.FlowStyle == 0 || !yamldoc.IsNull(e.value) {
		return false
	}
	l.at(e.line, key, "has text between its braces that is not `key: value`",
		"put a space after each colon, and quotes around a value that holds a comma")
	return true
}

// unknownKeyFix also recognises a key that is indented wrongly.
func unknownKeyFix(name string, known []string) string {
	if nearest(name, known) == "" {
		for _, section := range fields(reflect.TypeFor[Config]()) {
			t := section.Type
			if t.Kind() == reflect.Pointer || t == reflect.TypeFor[WiFiList]() {
				t = t.Elem()
			}
			if section.name == name {
				return "it belongs at the top level, with no indentation"
			}
			if t.Kind() == reflect.Struct && name != "name" && slices.Contains(names(fields(t)), name) {
				return "it belongs under " + section.name
			}
		}
	}
	return choose(name, known)
}

func (l *loader) decodeScalar(text string, v reflect.Value, key string, tag reflect.StructTag) {
	if enum := tag.Get("enum"); enum != "" && !slices.Contains(strings.Split(enum, ","), text) {
		if n, err := strconv.Atoi(text); key == "servers" && err == nil && n > 0 && n%2 == 0 {
			const even = "%d is even: etcd needs a majority, so %d servers survive no more failures than %d"
			l.refuse(key, fmt.Sprintf(even, n, n, n-1), "use 1, 3 or 5")
		} else if v.Kind() == reflect.Int {
			l.refuse(key, "cannot be "+quote(text), "use one of: "+strings.ReplaceAll(enum, ",", ", "))
		} else {
			l.refuse(key, "cannot be "+quote(text), choose(text, strings.Split(enum, ",")))
		}
		return
	}
	if name := tag.Get("is"); name != "" && !l.hasFormat(key, text, name) {
		l.unread[key] = true
		return
	}
	switch out := v.Addr().Interface().(type) {
	case *time.Duration:
		if _, err := strconv.Atoi(text); err == nil {
			text += "s"
		}
		d, err := time.ParseDuration(text)
		*out = d
		if err != nil {
			l.refuse(key, quote(text)+" is not a duration", "write it like 90s, 5m or 48h")
		}
	case *int:
		n, err := strconv.Atoi(text)
		*out = n
		if err != nil {
			l.refuse(key, quote(text)+" is not a whole number", "write digits only")
		}
	case *bool:
		*out = l.boolean(key, text)
	default:
		v.SetString(text)
	}
}

func (l *loader) boolean(key, text string) bool {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
	default:
		l.refuse(key, quote(text)+" is neither true nor false", "write true or false")
	}
	return false
}

func (l *loader) k3sValue(n *yaml.Node, key string) K3sValue {
	v := K3sValue{List: n.Kind == yaml.SequenceNode}
	// k3s splits its other lists at commas too.
	name := strings.TrimSuffix(key[strings.LastIndex(key, ".")+1:], "+")
	commas := ""
	if _, known := k3sGroupOf(name); !known || strings.HasSuffix(name, "-arg") {
		commas = "values"
	}
	for i, element := range items(n) {
		if element := yamldoc.Resolve(element); l.whole(n, i, key, commas) && l.literal(element, key) {
			v.Items = append(v.Items, l.secret(element, key, false))
		}
	}
	return v
}
