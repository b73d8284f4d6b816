package yamldoc

import (
	"testing"

	"gopkg.in/yaml.v3"
)

// What is read can be walked within the limits, through its aliases too.
func FuzzRead(f *testing.F) {
	for _, seed := range []string{"a: &a [1, 2]\nb: [*a, *a]\n---\n- c\n", "&a [*a]", "a:\n\tb: 1", "a: \"b\nc: 1"} {
		f.Add(seed)
	}
	limits := Limits{Depth: 5, Values: 50, Text: 1000}
	f.Fuzz(func(t *testing.T, text string) {
		docs, fault := (&Reader{Limits: limits}).Read(text)
		if fault != nil && (fault.Message == "" || fault.Fix == "") {
			t.Errorf("the fault is %#v", fault)
		}
		values := 0
		var walk func(nodes []*yaml.Node, depth int)
		walk = func(nodes []*yaml.Node, depth int) {
			for _, n := range nodes {
				if values++; values > limits.Values || depth > limits.Depth {
					t.Fatalf("value %d is at depth %d", values, depth)
				}
				walk(Resolve(n).Content, depth+1)
			}
		}
		walk(docs, 1)
	})
}
