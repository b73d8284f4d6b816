package bootloader

import (
	"strings"

	"github.com/prole-image/prole-image/internal/lib/textblock"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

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
