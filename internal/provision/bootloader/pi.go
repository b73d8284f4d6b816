package bootloader

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/provision/draft"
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

func (p *planner) pi() {
	p.Boot.ConfigTxt, p.Boot.SmallPages = p.ConfigTxt, p.SmallPages
	p.setBlock(path.Join(p.FATDir, "config.txt"), "config-txt")
	if hasDebianHook(p.tree) {
		p.setBlock(debianCustom, "config-txt, after a kernel update")
	}
	config, err := readConfig(p.tree, p.FATDir, "config.txt")
	p.check(err)
	p.Boot.CmdlineFiles, err = cmdlineFiles(p.tree, p.Board, p.FATDir)
	p.check(err)
	plain := machines(p.Board)[0]
	kernel, line := config.loaded(plain)
	if kernel == "" {
		p.warn("%s holds no kernel that board %s would load, so the image is unlikely to boot", p.FATDir, p.Board.Name)
	}
	p.check(p.needTokens(line))

	is32Bit := p.Arch == "arm" && config.value(plain, "arm_64bit", "") != "1" &&
		!slices.Contains([]string{"kernel8.img", "kernel_2712.img"}, path.Base(kernel))
	for _, file := range p.Boot.CmdlineFiles {
		content, err := p.edit(file, cmdline.Replace, "kernel arguments")
		p.check(err)
		if err := cmdline.Check32Bit(content); err != nil && is32Bit {
			p.check(fmt.Errorf("add kernel arguments to %s, for a 32-bit kernel: %w", file, err))
		}
	}
	if hasDebianHook(p.tree) {
		_, err := p.edit(debianExtra, cmdline.Replace, "kernel arguments, after a kernel update")
		p.check(err)
	}
	p.pageSize(kernel)
}

// needTokens refuses an empty command line. Ours would replace the firmware's default line, and with it root=.
func (p *planner) needTokens(file string) error {
	content, readErr := readIfThere(p.tree, file)
	tokens, err := cmdline.Tokens(content)
	if err := cmp.Or(readErr, err); err != nil {
		return fmt.Errorf("read %s in the base: %w", file, err)
	}
	if len(tokens) > 0 {
		return nil
	}
	err = fmt.Errorf("the base's config.txt leads to %s for the kernel command line, which is missing or empty", file)
	return hint.With(err, "restore that file, or correct cmdline= and os_prefix= in config.txt")
}

const smallPagesMark = "# prole-image: the kernel with 4 KiB pages"

// smallPagesBlock matches what pageSize adds.
var smallPagesBlock = regexp.MustCompile(`(?m)^` + smallPagesMark + `\n\[all\]\n\[.*\]\nkernel=.*\n\[all\]$\n?`)

// pageSize adds the choice of kernel to config.txt, or takes an earlier one out.
func (p *planner) pageSize(kernel string) {
	file := path.Join(p.FATDir, "config.txt")
	old, err := readText(p.tree, file)
	p.check(err)
	text := smallPagesBlock.ReplaceAllString(old, "")
	if p.SmallPages && p.Board.Kernel4K != "" {
		switch name := strings.ToLower(path.Base(kernel)); {
		case text == old && name == p.Board.Kernel4K:
		case text == old && name != "kernel_2712.img":
			p.warn("the page size setting does nothing on this base: " +
				"only Raspberry Pi OS has a kernel with 16 KiB pages to replace")
		case !exists(p.tree, path.Join(path.Dir(kernel), p.Board.Kernel4K)):
			p.check(hint.With(fmt.Errorf("the base has no %s, the kernel with 4 KiB pages", p.Board.Kernel4K),
				"remove the page-size setting, or use a stock Raspberry Pi OS"))
		default:
			text = fmt.Sprintf("%s\n%s\n[all]\n[%s]\nkernel=%s\n[all]\n",
				strings.TrimSuffix(text, "\n"), smallPagesMark, p.Board.Filters[0], p.Board.Kernel4K)
		}
	}
	if text != old {
		p.write(file, []byte(text), "the kernel's page size")
	}
}

// features are what k3s needs of a kernel. One without a module name can only be built in.
var features = []struct{ name, option, module string }{
	{"the memory cgroup", "CONFIG_MEMCG", ""},
	{"the cpuset cgroup", "CONFIG_CPUSETS", ""},
	{"overlay", "CONFIG_OVERLAY_FS", "overlay"},
	{"br_netfilter", "CONFIG_BRIDGE_NETFILTER", "br_netfilter"},
	{"veth", "CONFIG_VETH", "veth"},
	{"vxlan", "CONFIG_VXLAN", "vxlan"},
	{"nf_conntrack", "CONFIG_NF_CONNTRACK", "nf_conntrack"},
}

// checkKernel returns warnings about the installed kernels. It checks them all,
// since the image may boot any of them on some model or after an update.
func checkKernel(tree plan.Tree) []string {
	releases := kernelReleases(tree)
	if len(releases) == 0 {
		return []string{"cannot check that the kernel suits k3s: " +
			"the base has neither /boot/config-* nor modules under /lib/modules"}
	}
	// Kernels with the same finding share a warning.
	var findings []string
	kernels := map[string][]string{}
	for _, release := range releases {
		for _, finding := range checkRelease(tree, release) {
			if kernels[finding] == nil {
				findings = append(findings, finding)
			}
			kernels[finding] = append(kernels[finding], release)
		}
	}
	for i, finding := range findings {
		findings[i] = fmt.Sprintf("kernel %s: %s", strings.Join(kernels[finding], ", "), finding)
	}
	return findings
}

func kernelReleases(tree plan.Tree) []string {
	var releases []string
	modules, _ := tree.ReadDir("lib/modules")
	for _, entry := range modules {
		// A removed kernel can leave an all but empty directory behind.
		if exists(tree, "/lib/modules/"+entry.Name()+"/kernel") {
			releases = append(releases, entry.Name())
		}
	}
	for _, file := range draft.Glob(tree, "/boot/config-[0-9]*") {
		releases = append(releases, strings.TrimPrefix(file, "/boot/config-"))
	}
	slices.Sort(releases)
	return slices.Compact(releases)
}

func checkRelease(tree plan.Tree, release string) (findings []string) {
	// What cannot be read is reported below as not checked.
	config, _ := readText(tree, "/boot/config-"+release)
	loadable, _ := readText(tree, "/lib/modules/"+release+"/modules.dep")
	builtIn, _ := readText(tree, "/lib/modules/"+release+"/modules.builtin")
	var lacking, unknown []string
	for _, f := range features {
		set := func(value string) bool { return strings.Contains("\n"+config+"\n", "\n"+f.option+"="+value+"\n") }
		switch listed := f.module != "" && loadable != ""; {
		case set("y"):
		case listed && strings.Contains(loadable+"\n"+builtIn, "/"+f.module+".ko"):
		case listed || config != "" && !set("m"):
			lacking = append(lacking, f.name)
		default:
			unknown = append(unknown, f.name)
		}
	}
	if len(lacking) > 0 {
		findings = append(findings, "lacks "+strings.Join(lacking, ", ")+
			", which k3s needs; install the vendor's extra modules package or another kernel")
	}
	if len(unknown) > 0 {
		findings = append(findings, "cannot check for "+strings.Join(unknown, ", ")+
			", which k3s needs: the base lacks the kernel's config or its list of modules")
	}
	return findings
}
