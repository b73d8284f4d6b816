//go:build linux

package system

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// flashedName is "" for a boot disk that was given none.
func flashedName(h host.Host) string {
	if name := h.Read(paths.Name); name != "" && config.CheckName(name) == nil {
		return name
	}
	return ""
}

// chooseName asks the data disk, the boot disk, the entry that matches, and the hardware, in that order.
func (m *Machine) chooseName() string {
	own := m.state.Manifest
	if m.state.Enrolled() || own.InPlace != nil {
		return m.state.NodeName()
	}
	if m.remembered != "" { // a member whose data disk is not mounted yet
		saved, err := m.host.ReadWhole("/etc/hostname")
		m.state.BootDisk.Note("read the host name", err) // the data disk has the name too
		if name := strings.TrimSpace(saved); name != "" || err != nil {
			return cmp.Or(name, m.name)
		}
	}
	var listed string
	if m.entry.Match != "" {
		listed = m.entry.Name
	}
	sum := sha256.Sum256([]byte(m.hardware.uniqueID(m.host)))
	return cmp.Or(m.flashed, listed, fmt.Sprintf("%.54s-%x", own.Cluster, sum[:4]))
}

// IsNew is true until either of its disks knows the machine as a member.
func (m *Machine) IsNew() bool { return !m.state.Enrolled() && m.remembered == "" }

// CheckName stops a new machine whose boot disk and config disagree on which it is. To guess would be
// costly: a Node cannot be renamed, and an entry may hold another machine's address or role.
func (m *Machine) CheckName(context.Context) error {
	if m.flashed == "" || !m.IsNew() || m.entry.Name == m.flashed {
		return nil
	}
	nodes := m.state.Manifest.Nodes
	named := slices.IndexFunc(nodes, func(n config.Node) bool { return n.Name == m.flashed })
	conflict := func(format, match string) error {
		return reason.NameConflict.Errorf("It was flashed as %s, and "+format+".", m.flashed, match)
	}
	switch {
	case m.entry.Name != "":
		return conflict("the entry that matches it names it %s", m.entry.Name)
	case named < 0:
		return nil
	case nodes[named].Match != "":
		return conflict("the entry of that name is for %s", nodes[named].Match)
	}
	return conflict("has both the entry of that name and the one that matches %s", m.entry.Match)
}

// Warning tells of a name on the boot disk that has given way to the data disk's.
func (m *Machine) Warning() error {
	if m.flashed == "" || m.flashed == m.name || !m.state.Enrolled() {
		return nil
	}
	return reason.NameKept.Errorf("It is %s, and not %s.", m.name, m.flashed)
}

func (m *Machine) rename(name string) error {
	old := m.name
	m.name = name
	if name == "" || m.state.Manifest.InPlace != nil {
		return nil // there the host name is its owner's
	}
	if name != old {
		hosts, err := m.host.ReadWhole("/etc/hosts")
		if err == nil {
			err = m.host.Write("/etc/hosts", []byte(withHostname(strings.TrimSpace(hosts), name)), 0o644)
		}
		err = errors.Join(err, m.host.Write("/etc/hostname", []byte(name+"\n"), 0o644))
		m.state.BootDisk.Note("save the host name", err)
	}
	return m.host.SetHostname(name)
}

// withHostname sets Debian's line for the machine's own name, which sudo looks up.
func withHostname(hosts, name string) string {
	var out strings.Builder
	for line := range strings.Lines(hosts + "\n") {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] != "127.0.1.1" {
			out.WriteString(line)
		} else if slices.Contains(fields[1:], name) {
			return hosts + "\n"
		}
	}
	return out.String() + "127.0.1.1\t" + name + "\n"
}
