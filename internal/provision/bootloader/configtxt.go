package bootloader

import (
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// filterKind groups config.txt's [filters]. One replaces the last of its own
// kind, and combines with those of other kinds.
type filterKind string

const (
	kindModel   filterKind = "model"
	kindNone    filterKind = "none"
	kindTryboot filterKind = "tryboot"
)

var modelFilter = regexp.MustCompile(`^(pi|cm)\d`)

func kindOf(filter string) filterKind {
	switch {
	case modelFilter.MatchString(filter):
		return kindModel
	case strings.HasPrefix(filter, "0x"):
		return "serial"
	}
	// none, tryboot, and tests such as gpio4=1 or edid=..., named by their first letters.
	return filterKind(filter[:len(filter)-len(strings.TrimLeft(filter, "abcdefghijklmnopqrstuvwxyz"))])
}

// setting is one assignment, with the filters in force at its line.
type setting struct {
	key, value string
	filters    map[filterKind]string
}

// configTxt is the firmware's configuration, with its includes spliced in.
type configTxt struct {
	tree     plan.Tree
	dir      string
	settings []setting
	filters  map[filterKind]string // in force after the last line read
}

func readConfig(tree plan.Tree, dir, name string) (*configTxt, error) {
	c := &configTxt{tree: tree, dir: dir}
	return c, c.read(name, nil)
}

func (c *configTxt) read(name string, including []string) error {
	file := c.path(name)
	if slices.Contains(including, strings.ToLower(file)) {
		return hint.With(fmt.Errorf("%s in the base includes itself", file), "remove that include line")
	}
	text, err := readText(c.tree, file)
	if err != nil {
		return err
	}
	for line := range strings.Lines(text) {
		const maxLine = 98 // the firmware ignores the rest
		line = strings.TrimSpace(line[:min(len(line), maxLine)])
		end := strings.IndexAny(line, "= \t")
		switch {
		case strings.HasPrefix(line, "["):
			filter, _, _ := strings.Cut(line[1:], "]")
			c.setFilter(strings.ToLower(strings.TrimSpace(filter)))
		case end <= 0 || line[0] == '#':
		default:
			key := strings.ToLower(line[:end])
			// File names have no spaces: what follows one is a load address or a comment.
			value := ""
			if words := strings.Fields(strings.TrimLeft(line[end:], "= \t")); len(words) > 0 && words[0][0] != '#' {
				value = words[0]
			}
			if key != "include" {
				c.settings = append(c.settings, setting{key, value, c.filters})
			} else if value != "" {
				if err := c.read(value, append(including, strings.ToLower(file))); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c *configTxt) setFilter(filter string) {
	next := map[filterKind]string{}
	if filter != "all" {
		maps.Copy(next, c.filters)
		next[kindOf(filter)] = filter
	}
	c.filters = next
}

// path returns the file that a name means, which cannot be outside the partition.
func (c *configTxt) path(name string) string { return path.Join(c.dir, path.Join("/", name)) }

// machine is one case in which the firmware may read the configuration.
type machine struct {
	// models are the model filters that it matches.
	models  []string
	tryboot bool
}

// values returns what key may be on m. The first is what it is when no filter
// on a serial number, pin or monitor matches; only the machine can tell those.
func (c *configTxt) values(m machine, key, byDefault string) []string {
	values := []string{byDefault}
	for _, s := range c.settings {
		if s.key != key {
			continue
		}
		applies, certain := true, true
		for kind, filter := range s.filters {
			switch kind {
			case kindModel:
				applies = applies && slices.Contains(m.models, filter)
			case kindTryboot:
				applies = applies && m.tryboot
			case kindNone:
				applies = false
			default:
				certain = false
			}
		}
		if applies && certain {
			values = nil
		}
		if applies {
			values = append(values, s.value)
		}
	}
	return values
}

func (c *configTxt) value(m machine, key, byDefault string) string {
	return c.values(m, key, byDefault)[0]
}

// prefixed returns the file that the firmware loads for name under an os_prefix.
func (c *configTxt) prefixed(prefix, name string) string {
	if strings.HasPrefix(name, "/") {
		prefix = ""
	}
	return c.path(prefix + name)
}

// kernel returns the kernel's file under a prefix, or "" if there is none.
func (c *configTxt) kernel(m machine, prefix string) string {
	names := []string{c.value(m, "kernel", "")}
	if names[0] == "" {
		names = c.defaultKernels(m)
	}
	for _, name := range names {
		if file := c.prefixed(prefix, name); exists(c.tree, file) {
			return file
		}
	}
	return ""
}

// defaultKernels lists the names that the firmware tries, in order.
func (c *configTxt) defaultKernels(m machine) []string {
	wide := c.value(m, "arm_64bit", "")
	switch pi4 := slices.Contains(m.models, "pi4"); {
	case slices.Contains(m.models, "pi5"):
		return []string{"kernel_2712.img", "kernel8.img"}
	case wide == "1":
		return []string{"kernel8.img"}
	case pi4 && wide == "0":
		return []string{"kernel7l.img", "kernel7.img", "kernel.img"}
	case pi4:
		return []string{"kernel8.img", "kernel7l.img", "kernel7.img", "kernel.img"}
	}
	return []string{"kernel7.img", "kernel.img", "kernel8.img"}
}

// usable returns prefix, or "" if the firmware would drop it for want of a kernel there.
func (c *configTxt) usable(m machine, prefix string) string {
	if c.kernel(m, prefix) == "" && c.kernel(m, "") != "" {
		return ""
	}
	return prefix
}

// loaded returns the kernel, or "", and the command line file that m loads when no other filter matches.
func (c *configTxt) loaded(m machine) (kernel, cmdline string) {
	prefix := c.usable(m, c.value(m, "os_prefix", ""))
	return c.kernel(m, prefix), c.prefixed(prefix, c.value(m, "cmdline", "cmdline.txt"))
}

// cmdlines returns the command line files that exist and that m may read.
func (c *configTxt) cmdlines(m machine) []string {
	var files []string
	for _, prefix := range c.values(m, "os_prefix", "") {
		for _, name := range c.values(m, "cmdline", "cmdline.txt") {
			for _, file := range []string{c.prefixed(c.usable(m, prefix), name), c.prefixed(prefix, name)} {
				if info, err := c.tree.Stat(file[1:]); err == nil && !info.IsDir() {
					files = append(files, file)
				}
			}
		}
	}
	return files
}

const configTxtBlock = "config-txt"

// setBlock puts the config's lines at the end of a config.txt, or takes earlier ones out.
func (p *planner) setBlock(file, why string) {
	old, err := readText(p.tree, file)
	p.check(err)
	text := strings.Join(textblock.Without(strings.Split(old, "\n"), configTxtBlock), "\n")
	if len(p.ConfigTxt) > 0 {
		// [all] ends the filter that the file ends in, and then any among these lines.
		lines := textblock.New(configTxtBlock, "[all]\n"+strings.Join(p.ConfigTxt, "\n")+"\n[all]\n")
		block := strings.Join(lines, "\n") + "\n"
		if strings.Contains(old, block) {
			return
		}
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		text += block
	}
	switch {
	case text == old:
	case text == "" && file == debianCustom:
		p.add(plan.Remove(file, why))
	default:
		p.write(file, []byte(text), why)
	}
}
