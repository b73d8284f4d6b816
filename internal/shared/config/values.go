package config

import "gopkg.in/yaml.v3"

// Secret is text that must not be shown. In prole.yaml it is a plain value,
// {file: PATH} or {env: NAME}; once loaded it is always the value itself.
type Secret string

// K3sValue is the value of one k3s key. k3s turns every item into --key=item,
// so all are kept as the text that the user wrote.
type K3sValue struct {
	Items []string
	List  bool
}

// Scalar returns a single value.
func Scalar(s string) K3sValue { return K3sValue{Items: []string{s}} }

// List returns a list value.
func List(items ...string) K3sValue { return K3sValue{Items: items, List: true} }

// MarshalYAML writes every item as a string, so that 0644 does not become 420.
func (v K3sValue) MarshalYAML() (any, error) {
	if !v.List && len(v.Items) == 1 {
		return v.Items[0], nil
	}
	return v.Items, nil
}

// UnmarshalYAML reads a scalar or a list of scalars.
func (v *K3sValue) UnmarshalYAML(n *yaml.Node) error {
	v.List = n.Kind == yaml.SequenceNode
	if v.List {
		return n.Decode(&v.Items)
	}
	v.Items = make([]string, 1)
	return n.Decode(&v.Items[0])
}
