package addonfile

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestObjectsAreFoundByTheirSteps(t *testing.T) {
	object := func(name string, size int) Object {
		return Object{Ref: Ref{Name: name}, Body: fmt.Appendf(nil, "{\n%q: %q}", name, strings.Repeat("x", size))}
	}
	addons := []Addon{
		{Name: "a", Steps: []Step{{Objects: []Object{object("large", 1<<20), object("small", 1)}}, {}}},
		{Name: "b", Steps: []Step{{Objects: []Object{object("last", 1)}}}},
	}
	file, err := Marshal(netip.Addr{}, addons)
	if err != nil {
		t.Fatal(err)
	}
	r, err := Open(bytes.NewReader(file))
	if err != nil {
		t.Fatal(err)
	}
	step := r.Addons[1].Steps[0]
	if o, err := r.Object(step.First); err != nil || step.Count != 1 || string(o.Body) != `{"last":"x"}` {
		t.Errorf("got %.40s of %d, %v", o.Body, step.Count, err)
	}
	for _, number := range []int{0, 3} {
		if _, err := r.Object(number); err == nil {
			t.Errorf("object %d was read after the last", number)
		}
	}

	addons[0].Steps[0].Objects[1] = object("small", 2)
	file, _ = Marshal(netip.Addr{}, addons)
	if other, err := Open(bytes.NewReader(file)); err != nil || other.ID == r.ID {
		t.Errorf("another object leaves the ID as it was: %v", err)
	}
}

func TestANewerFormatIsRefused(t *testing.T) {
	var file bytes.Buffer
	z := gzip.NewWriter(&file)
	fmt.Fprintln(z, `{"version": 2}`)
	z.Close()
	if _, err := Open(&file); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("got %v", err)
	}
}
