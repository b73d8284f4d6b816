package bootloader

import (
	"path"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const configTxtBlock = "config-txt"

// addConfigTxt puts the config's lines at the end of config.txt, or takes earlier ones out.
func (p *planner) addConfigTxt() error {
	if err := p.setBlock(path.Join(p.FATDir, "config.txt"), "config-txt"); err != nil || !hasDebianHook(p.tree) {
		return err
	}
	return p.setBlock(debianCustom, "config-txt, after a kernel update")
}

func (p *planner) setBlock(file, why string) error {
	old, err := readText(p.tree, file)
	if err != nil {
		return err
	}
	text := strings.Join(textblock.Without(strings.Split(old, "\n"), configTxtBlock), "\n")
	if len(p.ConfigTxt) > 0 {
		// [all] ends the filter that the file ends in, and then any among these lines.
		lines := textblock.New(configTxtBlock, "[all]\n"+strings.Join(p.ConfigTxt, "\n")+"\n[all]\n")
		block := strings.Join(lines, "\n") + "\n"
		if strings.Contains(old, block) {
			return nil
		}
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		text += block
	}
	switch {
	case text == old:
		return nil
	case text == "" && file == debianCustom:
		return p.add(plan.Remove(file, why))
	}
	return p.write(file, []byte(text), why)
}
