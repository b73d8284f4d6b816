package bootloader

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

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
