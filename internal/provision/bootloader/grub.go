package bootloader

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/provision/draft"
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

// headlessDropIn sorts before grubDropIn, so that a console in kernel-args has the last word.
const headlessDropIn = "/etc/default/grub.d/zy-prole-headless.cfg"

const headlessDefaults = `# Written by prole-image, so that the machine boots with no video device and no serial port.
GRUB_TERMINAL=$(echo "$GRUB_TERMINAL" | sed s/gfxterm/console/)
GRUB_TERMINAL_OUTPUT=$(echo "${GRUB_TERMINAL_OUTPUT:-console}" | sed s/gfxterm/console/)
`

// Headless lets a base with GRUB boot on any PC. With no video device, GRUB's graphical terminal never
// reaches the kernel. The last console= becomes /dev/console, and if that is a serial port which the
// machine lacks, the initramfs fails at its first message. A serial port that is there keeps its login.
func Headless(tree plan.Tree, fatDir string) ([]plan.Change, error) {
	const why = "boot with no screen or serial port"
	screen := []string{"console=tty0"}
	configs := grubConfigs(tree, fatDir)
	if len(configs) == 0 {
		return nil, nil
	}
	defaults, err := cmdline.GRUBDefaults(screen)
	if err != nil {
		return nil, err
	}
	changes := []plan.Change{plan.Write(headlessDropIn, []byte(headlessDefaults+defaults), why)}
	for _, file := range configs {
		old, err := tree.ReadFile(file[1:])
		var content []byte
		if err == nil {
			content, err = cmdline.AddGRUB(old, screen)
		}
		if errors.Is(err, cmdline.ErrNoLinuxLine) {
			content, err = old, nil
		}
		if err == nil {
			content, err = cmdline.TextGRUB(content)
		}
		if err != nil {
			return nil, fmt.Errorf("edit %s in the base: %w", file, err)
		}
		if !bytes.Equal(content, old) {
			changes = append(changes, draft.Rewrite(tree, file, content, why))
		}
	}
	return changes, nil
}
