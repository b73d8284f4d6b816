//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/network"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// serialFiles are where firmware gives a machine a number, best first.
var serialFiles = []string{
	"/proc/device-tree/serial-number",
	"/sys/class/dmi/id/product_uuid",
	"/sys/class/dmi/id/product_serial",
	"/sys/class/dmi/id/board_serial",
}

// placeholders are what vendors leave in those fields on every unit they make.
var placeholders = []string{
	"03000200-0400-0500-0006-000700080009", "00020003-0004-0005-0006-000700080009",
	"default string", "not specified", "not applicable", "none", "n/a", "unknown", "to be filled by o.e.m.",
	"system serial number", "base board serial number", "0123456789", "123456789", "1234567890",
}

// hardwareIDs lists the machine's serial numbers, and then its MAC addresses.
func (n *node) hardwareIDs() ([]string, error) {
	var ids []string
	for _, file := range serialFiles {
		id := strings.ToLower(n.read(file))
		// Unwritten flash reads as 0xff, which ToLower has made the replacement character.
		if strings.Trim(id, "0-") != "" && strings.Trim(id, "f-\ufffd") != "" && !slices.Contains(placeholders, id) {
			ids = append(ids, id)
		}
	}
	links, err := network.HardwareLinks(n.Root)
	for _, link := range links {
		if link.MAC != nil {
			ids = append(ids, link.MAC.String())
		}
	}
	return ids, err
}

// recognise finds this machine among the config's nodes. It is done at every
// pass, since the interface whose MAC matches may appear late.
func (n *node) recognise() (ids []string, err error) {
	if ids, err = n.hardwareIDs(); err != nil {
		return nil, err
	}
	if own := entryOf(n.manifest, ids); own.Match != "" && n.own.Match == "" {
		n.own, n.disks = own, nil
	}
	if n.disks == nil {
		n.disks = n.Storage(storageOf(n.manifest, n.own), n.image.FirstKey(), n.manifest.InPlace)
	}
	return ids, nil
}

// entryOf is zero for a machine that the config does not list. One that was installed in place keeps its own name and address.
func entryOf(m *manifest.Manifest, ids []string) (own config.Node) {
	if i := slices.IndexFunc(m.Nodes, func(c config.Node) bool { return slices.ContainsFunc(ids, c.Matches) }); i >= 0 {
		own = m.Nodes[i]
	}
	if m.InPlace != nil {
		own.Name, own.Address, own.Gateway, own.DNS = "", "", "", nil
	}
	return own
}

func storageOf(m *manifest.Manifest, own config.Node) config.Storage {
	s := *cmp.Or(own.Storage, &m.Storage)
	s.AllowSD = s.AllowSD || m.Adopted() != nil && m.Adopted().AllowSD
	keys := []config.K3sKeys{m.K3s.Server, m.K3s.Agent, own.K3s.Server, own.K3s.Agent}
	if m.Adopted() != nil {
		keys = append(keys, m.Adopted().Keys)
	}
	// Whichever server sets the volumes' path, it holds on every node.
	for _, other := range m.Nodes {
		const volumes = "default-local-storage-path"
		keys = append(keys, config.K3sKeys{volumes: other.K3s.Server[volumes]})
	}
	s.Paths = slices.Concat(s.Paths, storage.K3sPaths(keys...))
	return s
}

// identify names the machine. A member keeps the name on its data disk, whatever the hardware.
func (n *node) identify(context.Context) error {
	ids, err := n.recognise()
	if err != nil {
		return err
	}
	if n.card, err = n.disks.BootRecord(); err != nil {
		return err
	}
	// An entry that is matched by MAC may change the storage, so nothing is chosen before one is there.
	links, _ := network.HardwareLinks(n.Root) // recognise has reported a failure
	if len(links) == 0 && n.own.Match == "" && (len(ids) == 0 || len(n.manifest.Nodes) > 0) {
		return reason.NoNetwork.Errorf("The machine has no network hardware yet.")
	}
	saved, err := n.readWhole("/etc/hostname")
	switch saved = strings.TrimSpace(saved); {
	case n.cred != nil:
		return n.rename(n.cred.Name)
	case n.manifest.InPlace != nil:
		return n.rename(n.manifest.InPlace.Name)
	case n.card.ClusterID != "" && err != nil:
		n.onCard("read the host name", err) // the data disk has the name too
		return nil
	case n.card.ClusterID != "" && saved != "":
		return n.rename(saved) // a member whose data disk is not mounted yet
	case n.own.Name != "":
		return n.rename(n.own.Name)
	}
	sum := sha256.Sum256([]byte(n.uniqueID(ids, links)))
	return n.rename(fmt.Sprintf("%.54s-%x", n.manifest.Cluster, sum[:4]))
}

// uniqueID is what a new machine's name is made from. A board's serial number is its own, but some makers give every
// PC the same DMI numbers, so those count only with a permanent MAC address, or else with the card's machine ID.
func (n *node) uniqueID(ids []string, links []network.Link) string {
	if len(ids) > 0 && ids[0] == strings.ToLower(n.read(serialFiles[0])) {
		return ids[0]
	}
	own := n.read("/etc/machine-id")
	if i := slices.IndexFunc(links, func(l network.Link) bool { return l.MAC != nil }); i >= 0 {
		own = links[i].MAC.String()
	}
	if len(ids) == 0 || ids[0] == own {
		return own
	}
	return ids[0] + " " + own
}

// readWhole is for a file that is to be written again. Only one that does not exist is empty.
func (n *node) readWhole(name string) (string, error) {
	data, err := os.ReadFile(n.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(data), err
}

func (n *node) rename(name string) error {
	if n.manifest.InPlace != nil {
		n.name = name // the host name is its owner's
		return nil
	}
	if name != n.name {
		n.onCard("save the host name", n.saveHostname(name))
		n.name = name
	}
	return n.SetHostname(name)
}

func (n *node) saveHostname(name string) error {
	hosts, err := n.readWhole("/etc/hosts")
	if err == nil {
		_, err = atomicfile.Write(n.path("/etc/hosts"), []byte(withHostname(strings.TrimSpace(hosts), name)), 0o644)
	}
	_, nameErr := atomicfile.Write(n.path("/etc/hostname"), []byte(name+"\n"), 0o644)
	return errors.Join(err, nameErr)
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
