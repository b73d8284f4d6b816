//go:build linux

package system

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestFlashedNameAndTheEntries(t *testing.T) {
	const own, other, address = "00:00:5e:00:53:01", "00:00:5e:00:53:02", "192.0.2.3/24"
	for _, c := range []struct {
		flashed        string
		nodes          []config.Node
		name, conflict string
		applies        bool
	}{
		{flashed: "pi3   \n", name: "pi3"},
		{flashed: "      \n", name: "prole-87924582"},
		{flashed: "pi3\n127.0.0.1 x", name: "prole-87924582"},
		{flashed: "pi3", nodes: []config.Node{{Name: "pi2"}, {Name: "pi3", Address: address}}, name: "pi3",
			applies: true},
		{flashed: "pi3", nodes: []config.Node{{Match: own, Address: address}}, name: "pi3", applies: true},
		{flashed: "pi3", nodes: []config.Node{{Match: own, Name: "pi3", Address: address}}, name: "pi3", applies: true},
		{nodes: []config.Node{{Name: "prole-87924582", Address: address}}, name: "prole-87924582", applies: true},
		// The base's host name is nobody's.
		{nodes: []config.Node{{Name: "raspberrypi", Address: address}}, name: "prole-87924582"},
		{flashed: "pi3", nodes: []config.Node{{Match: own, Name: "attic"}}, name: "pi3", conflict: "names it attic"},
		{flashed: "pi3", nodes: []config.Node{{Match: other, Name: "pi3", Address: address}}, name: "pi3",
			conflict: "is for " + other},
		{flashed: "pi3", nodes: []config.Node{{Name: "pi3"}, {Match: own}}, name: "pi3", conflict: "has both"},
	} {
		m := machineWith(t, own, paths.Name, c.flashed, "/etc/hostname", "raspberrypi\n")
		m.state.Manifest.Nodes = c.nodes
		name, err := nameOf(t, m), m.CheckName(t.Context())
		if name != c.name || (m.Entry().Address == address) != c.applies || (err == nil) != (c.conflict == "") ||
			err != nil && (!reason.Is(err, reason.NameConflict) || !strings.Contains(err.Error(), c.conflict)) {
			t.Errorf("%+v: it is %s, with %+v: %v", c, name, m.Entry(), err)
		}
	}
}
