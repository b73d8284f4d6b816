package bootloader

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Debian's raspi-firmware writes cmdline.txt and config.txt anew at each kernel update, and ends
// them with the content of debianExtra and debianCustom. Raspberry Pi OS leaves both alone, and
// Ubuntu's flash-kernel keeps them, or copies cmdline.txt from current/ to new/.
const (
	debianHook   = "/etc/kernel/postinst.d/z50-raspi-firmware"
	debianExtra  = "/etc/default/raspi-extra-cmdline"
	debianCustom = "/etc/default/raspi-firmware-custom"
)

// hasDebianHook goes by content, since Raspberry Pi OS has a hook of the same name.
func hasDebianHook(tree plan.Tree) bool {
	hook, _ := readIfThere(tree, debianHook)
	return strings.Contains(string(hook), path.Base(debianExtra))
}

// Files are what the Pi's firmware loads at an ordinary boot. Paths are as the
// running system sees them, and Initramfs is "" if there is none.
type Files struct {
	Kernel, Initramfs, Cmdline string
}

// Kernel returns the files that a Pi would load, going by config.txt.
func Kernel(tree plan.Tree, board boards.Board, fatDir string) (Files, error) {
	if board.Boot != boards.BootPi || fatDir == "" {
		return Files{}, fmt.Errorf("the image has no Raspberry Pi firmware for board %s to boot by", board.Name)
	}
	c, err := readConfig(tree, fatDir, "config.txt")
	if err != nil {
		return Files{}, err
	}
	files := c.loaded(machines(board)[0])
	if files.Kernel == "" {
		return files, fmt.Errorf("%s holds no kernel that board %s would load", fatDir, board.Name)
	}
	return files, nil
}

func (c *configTxt) loaded(m machine) Files {
	prefix := c.usable(m, c.value(m, "os_prefix", ""))
	files := Files{Kernel: c.kernel(m, prefix), Cmdline: c.prefixed(prefix, c.value(m, "cmdline", "cmdline.txt"))}
	name := c.value(m, "initramfs", c.value(m, "ramfsfile", ""))
	if name == "" && c.value(m, "auto_initramfs", "0") == "1" {
		kernel := path.Base(files.Kernel)
		name = strings.Replace(strings.TrimSuffix(kernel, path.Ext(kernel)), "kernel", "initramfs", 1)
	}
	if file := c.prefixed(prefix, name); name != "" && file != files.Kernel && exists(c.tree, file) {
		files.Initramfs = file
	}
	return files
}

// machines returns each model of the board in an ordinary boot, the plain
// model first, and then each in a trial boot.
func machines(board boards.Board) []machine {
	var all []machine
	for _, tryboot := range []bool{false, true} {
		for _, filter := range board.Filters {
			models := []string{board.Filters[0], filter}
			if filter == "cm3+" { // the one model that matches further filters
				models = append(models, "cm3", "pi3+")
			}
			all = append(all, machine{models, tryboot})
		}
	}
	return all
}

func (p *planner) pi() error {
	if err := p.addConfigTxt(); err != nil {
		return err
	}
	config, err := readConfig(p.tree, p.FATDir, "config.txt")
	if err != nil {
		return err
	}
	if p.Boot.CmdlineFiles, err = cmdlineFiles(p.tree, p.Board, p.FATDir); err != nil {
		return err
	}
	plain := machines(p.Board)[0]
	usual := config.loaded(plain)
	if usual.Kernel == "" {
		p.warn("%s holds no kernel that board %s would load, so the image is unlikely to boot", p.FATDir, p.Board.Name)
	}
	// A new file would replace the firmware's default line, and with it root=.
	if tokens, err := p.tokens(usual.Cmdline); err != nil {
		return err
	} else if len(tokens) == 0 {
		return hint.With(fmt.Errorf("the base's config.txt leads to %s for the kernel command line, which is missing or empty", usual.Cmdline),
			"restore that file, or correct cmdline= and os_prefix= in config.txt")
	}
	narrow := p.Arch == "arm" && config.value(plain, "arm_64bit", "") != "1" &&
		!slices.Contains([]string{"kernel8.img", "kernel_2712.img"}, path.Base(usual.Kernel))

	for _, file := range p.Boot.CmdlineFiles {
		if err := p.editCmdline(file, narrow); err != nil {
			return err
		}
	}
	if hasDebianHook(p.tree) {
		if _, err := p.edit(debianExtra, lineSyntax, "kernel arguments, after a kernel update"); err != nil {
			return err
		}
	}
	return p.pageSize(usual.Kernel)
}

func (p *planner) tokens(file string) ([]string, error) {
	content, err := readIfThere(p.tree, file)
	var tokens []string
	if err == nil {
		tokens, err = cmdline.Tokens(content)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s in the base: %w", file, err)
	}
	return tokens, nil
}

// editCmdline takes narrow to mean a 32-bit kernel.
func (p *planner) editCmdline(file string, narrow bool) error {
	content, err := p.edit(file, lineSyntax, "kernel arguments")
	if err != nil || !narrow {
		return err
	}
	if err := cmdline.Check32Bit(content); err != nil {
		return fmt.Errorf("add kernel arguments to %s, for a 32-bit kernel: %w", file, err)
	}
	return nil
}

const smallPagesMark = "# prole-image: the kernel with 4 KiB pages"

// smallPagesBlock matches what pageSize adds.
var smallPagesBlock = regexp.MustCompile(`(?m)^` + smallPagesMark + `\n\[all\]\n\[.*\]\nkernel=.*\n\[all\]$\n?`)

// pageSize adds the choice of kernel to config.txt, or takes an earlier one out.
func (p *planner) pageSize(kernel string) error {
	file := path.Join(p.FATDir, "config.txt")
	old, err := readText(p.tree, file)
	if err != nil {
		return err
	}
	text := smallPagesBlock.ReplaceAllString(old, "")
	if p.SmallPages && p.Board.Kernel4K != "" {
		switch name := strings.ToLower(path.Base(kernel)); {
		case text == old && name == p.Board.Kernel4K:
		case text == old && name != "kernel_2712.img":
			p.warn("the page size setting does nothing on this base: only Raspberry Pi OS has a kernel with 16 KiB pages to replace")
		case !exists(p.tree, path.Join(path.Dir(kernel), p.Board.Kernel4K)):
			return hint.With(fmt.Errorf("the base has no %s, the kernel with 4 KiB pages", p.Board.Kernel4K), "remove the page-size setting, or use a stock Raspberry Pi OS")
		default:
			text = fmt.Sprintf("%s\n%s\n[all]\n[%s]\nkernel=%s\n[all]\n", strings.TrimSuffix(text, "\n"), smallPagesMark, p.Board.Filters[0], p.Board.Kernel4K)
		}
	}
	if text == old {
		return nil
	}
	return p.write(file, []byte(text), "the kernel's page size")
}
