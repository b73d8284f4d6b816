package config

import (
	"encoding/json"
	"reflect"
	"strings"
	"time"
)

// schema is the part of JSON Schema, draft 7, that the config needs.
type schema struct {
	Dialect       string             `json:"$schema,omitempty"`
	Title         string             `json:"title,omitempty"`
	Description   string             `json:"description,omitempty"`
	Ref           string             `json:"$ref,omitempty"`
	Type          []string           `json:"type,omitempty"`
	Enum          []json.RawMessage  `json:"enum,omitempty"`
	Pattern       string             `json:"pattern,omitempty"`
	AnyOf         []*schema          `json:"anyOf,omitempty"`
	Items         *schema            `json:"items,omitempty"`
	Required      []string           `json:"required,omitempty"`
	MinProperties int                `json:"minProperties,omitempty"`
	MaxProperties int                `json:"maxProperties,omitempty"`
	Properties    map[string]*schema `json:"properties,omitempty"`
	// Additional is false or a *schema.
	Additional  any                `json:"additionalProperties,omitempty"`
	Definitions map[string]*schema `json:"definitions,omitempty"`
}

func typed(types ...string) *schema { return &schema{Type: types} }

func ref(name string) *schema { return &schema{Ref: "#/definitions/" + name} }

func anyOf(choices ...*schema) *schema { return &schema{AnyOf: choices} }

// textSchema allows numbers and booleans, because the loader takes them as they were typed.
func textSchema() *schema { return typed("string", "number", "boolean") }

func listOf(element *schema) *schema {
	return anyOf(&schema{Type: []string{"array", "null"}, Items: element}, element)
}

// Schema returns the JSON Schema of prole.yaml, for editors. The loader checks
// more: what depends on two keys, on local files or on the environment.
func Schema() []byte {
	root := structSchema(reflect.TypeFor[Config]())
	root.Dialect, root.Title, root.Type = "http://json-schema.org/draft-07/schema#", "prole.yaml", []string{"object"}
	root.Definitions = map[string]*schema{
		"value": anyOf(textSchema(), &schema{
			Type: []string{"object"}, MinProperties: 1, MaxProperties: 1, Additional: false,
			Properties: map[string]*schema{"file": typed("string"), "env": typed("string")},
		}),
		"values": anyOf(&schema{Type: []string{"array"}, Items: ref("value")}, ref("value")),
		"board":  structSchema(reflect.TypeFor[System]()),
		"server": k3sSchema(RoleServer),
		"agent":  k3sSchema(RoleAgent),
	}
	data, err := json.MarshalIndent(root, "", "  ")
	if err != nil {
		panic(err) // the input is fixed at compile time
	}
	return append(data, '\n')
}

func structSchema(t reflect.Type) *schema {
	s := &schema{Type: []string{"object", "null"}, Properties: map[string]*schema{}, Additional: false}
	for _, f := range fields(t) {
		p := typeSchema(f.Type, f)
		if p.Ref != "" {
			p = anyOf(p) // draft 7 ignores a description beside $ref
		}
		p.Description = f.Tag.Get("doc")
		s.Properties[f.name] = p
		if f.Tag.Get("need") != "" {
			s.Required = append(s.Required, f.name)
		}
	}
	return s
}

func typeSchema(t reflect.Type, f field) *schema {
	switch t {
	case reflect.TypeFor[Secret]():
		return ref("value")
	case reflect.TypeFor[SSHKeys]():
		return listOf(ref("value"))
	case reflect.TypeFor[WiFiList]():
		single := structSchema(t.Elem())
		single.Required = append(single.Required, "country")
		return anyOf(&schema{Type: []string{"array"}, Items: structSchema(t.Elem())}, single)
	case reflect.TypeFor[Document]():
		return typed("object", "null")
	case reflect.TypeFor[Boards]():
		s := &schema{Type: []string{"object", "null"}, Properties: map[string]*schema{}, Additional: false}
		for _, name := range boardNames() {
			s.Properties[name] = ref("board")
		}
		return s
	case reflect.TypeFor[K3sKeys]():
		return ref(f.name)
	case reflect.TypeFor[time.Duration]():
		return &schema{Type: []string{"string", "integer"}, Pattern: `^([0-9]+|([0-9.]+(h|m|s|ms))+)$`}
	}
	switch t.Kind() {
	case reflect.Pointer:
		return typeSchema(t.Elem(), f)
	case reflect.Struct:
		if short, ok := shortField(t); ok {
			return anyOf(typeSchema(short.Type, short), structSchema(t))
		}
		return structSchema(t)
	case reflect.Slice:
		return listOf(typeSchema(t.Elem(), f))
	case reflect.Map:
		return &schema{Type: []string{"object", "null"}, Additional: typeSchema(t.Elem(), field{})}
	case reflect.Bool:
		return boolSchema()
	}
	if enum := f.Tag.Get("enum"); enum != "" {
		return enumSchema(strings.Split(enum, ","), t.Kind() == reflect.String)
	}
	if t.Kind() == reflect.Int {
		return typed("integer")
	}
	s := typed("string", "number", "boolean", "null")
	if name := f.Tag.Get("is"); name != "" {
		s.Pattern = formatNamed(name).pattern
	}
	return s
}

func boolSchema() *schema {
	return &schema{Type: []string{"boolean", "string"}, Pattern: `^(true|false|yes|no|on|off)$`}
}

func enumSchema(values []string, quoted bool) *schema {
	s := &schema{}
	for _, v := range values {
		if quoted {
			v = `"` + v + `"`
		}
		s.Enum = append(s.Enum, json.RawMessage(v))
	}
	return s
}

// k3sSchema must let unknown keys through, since new-keys may name them.
func k3sSchema(role Role) *schema {
	s := &schema{Type: []string{"object", "null"}, Properties: map[string]*schema{}, Additional: ref("values")}
	for _, name := range k3sKeysFor(role) {
		switch group, _ := k3sGroupOf(name); {
		case k3sChoices(name) != nil:
			s.Properties[name] = enumSchema(k3sChoices(name), true)
		case group.kind == k3sList:
			s.Properties[name] = ref("values")
		case group.kind == k3sBool:
			s.Properties[name] = boolSchema()
		case group.kind == k3sInt:
			s.Properties[name] = &schema{Type: []string{"integer", "string"}, Pattern: `^[0-9]+$`}
		default:
			s.Properties[name] = ref("value")
		}
	}
	return s
}
