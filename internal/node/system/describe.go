//go:build linux

package system

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/provision/distro"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const dmiDir = "/sys/class/dmi/id/"

// Describe reads the machine as it is now. linkInUse is the name of an interface.
func Describe(h host.Host, linkInUse string) protocol.System {
	hw, _ := ReadHardware(h) // the steps report links that cannot be listed
	s := protocol.System{
		Model: cmp.Or(h.Read("/proc/device-tree/model"), dmiModel(h)),
		OS:    distro.Name(livefs.Tree(h.Root)), Kernel: h.Read("/proc/sys/kernel/osrelease"),
		UptimeSeconds: int64(h.Uptime() / time.Second),
	}
	for _, file := range serialFiles {
		id := filledIn(h.Read(file))
		if slices.Contains(hw.ids, strings.ToLower(id)) && file != dmiDir+"product_uuid" { // a UUID is on no label
			s.Serial = cmp.Or(s.Serial, id)
		}
	}
	// MAC addresses come first, since some makers give every PC the same numbers.
	for _, link := range hw.links {
		if link.MAC == nil {
			continue
		}
		s.IDs = append(s.IDs, link.MAC.String())
		if s.MAC == "" || link.Name == linkInUse {
			s.MAC = link.MAC.String()
		}
	}
	for _, id := range hw.ids {
		if !slices.Contains(s.IDs, id) {
			s.IDs = append(s.IDs, id)
		}
	}
	return s
}

// dmiModel names a PC, or else its mainboard.
func dmiModel(h host.Host) string {
	read := func(field string) string { return filledIn(h.Read(dmiDir + field)) }
	vendor, model := read("sys_vendor"), read("product_name")
	if vendor == "LENOVO" { // its product name is a part number
		model = cmp.Or(read("product_version"), model)
	}
	if model == "" {
		vendor, model = read("board_vendor"), read("board_name")
	}
	if brand, _, _ := strings.Cut(vendor, " "); strings.HasPrefix(model, brand) {
		return model
	}
	return strings.TrimSpace(vendor + " " + model)
}

// templateText is more than placeholders, which cannot grow without giving some machines another name.
var templateText = regexp.MustCompile(
	`(?i)serial|product ?name|manufacturer|\bo\.?e\.?m\b|^(default|invalid|not |type ?\d)|^0?1234567|^[x. -]+$`)

// filledIn is "" for a field that its vendor has left as it was in the firmware's template.
func filledIn(text string) string {
	if slices.Contains(placeholders, strings.ToLower(text)) || templateText.MatchString(text) {
		return ""
	}
	return text
}
