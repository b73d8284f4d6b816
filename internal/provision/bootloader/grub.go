package bootloader

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// grubDropIn sorts after the vendors' files, some of which assign rather than append.
const grubDropIn = "/etc/default/grub.d/zz-prole.cfg"

// grubConfigs returns the scripts that GRUB may read, under /boot and on the
// EFI partition. A symlink is left out: its target is found by its own name.
func grubConfigs(tree plan.Tree, fatDir string) []string {
	var found []string
	for _, top := range []string{"/boot", fatDir} {
		if top == "" {
			continue
		}
		// A directory that cannot be read holds nothing that could be edited either.
		_ = fs.WalkDir(tree, top[1:], func(name string, d fs.DirEntry, err error) error {
			base := strings.ToLower(path.Base(name))
			if err == nil && d.Type().IsRegular() && (base == "grub.cfg" || base == "custom.cfg") {
				found = append(found, "/"+name)
			}
			return nil
		})
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func (p *planner) grub() {
	configs := grubConfigs(p.tree, p.FATDir)
	for _, file := range configs {
		_, err := p.edit(file, cmdline.ReplaceGRUB, "kernel arguments")
		if !errors.Is(err, cmdline.ErrNoLinuxLine) {
			p.check(err)
			p.Boot.GrubFiles = append(p.Boot.GrubFiles, file)
		}
	}
	if len(p.Boot.GrubFiles) == 0 {
		p.check(unsuited("the base's %s has no linux line to put kernel arguments on; "+
			"boot loader entries (blscfg) are not supported", strings.Join(configs, " and ")))
	}
	defaults, err := cmdline.GRUBDefaults(p.Boot.KernelArgs)
	p.check(err)
	const header = "# Written by prole-image, so that update-grub keeps these kernel arguments.\n"
	p.write(grubDropIn, []byte(header+defaults), "kernel arguments, after a kernel update")
}
