package provision

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// ImageConfig is the config in an image. It is there only if an entry has settings of its own.
const ImageConfig = paths.NodeSettings + "/config.yaml"

// entries puts the config into an image, for each machine to plan again once it knows which entry is its own.
func (p *planner) entries() ([]plan.Change, error) {
	const why = "the nodes' own settings"
	cfg, replaced := manifest.ForRole(p.boardConfig, p.Node.Role), map[string]bool{}
	own := slices.DeleteFunc(slices.Clone(cfg.Nodes), func(n config.Node) bool { return n.Empty() })
	if len(own) == 0 {
		return nil, nil
	}
	for _, entry := range own {
		if err := p.tryEntry(entry); err != nil {
			return nil, fmt.Errorf("for the node %s: %w", cmp.Or(entry.Name, entry.Match), err)
		}
		for _, f := range entry.Files {
			replaced[f.Path] = true
		}
	}
	changes := []plan.Change{plan.Mkdir(paths.NodeSettings, 0o700, why)}
	text, err := cfg.Portable(func(f config.File) (string, error) {
		if !replaced[f.Path] {
			return f.Path, nil // the image has it there, and it may be large
		}
		c := plan.WriteSecret(fmt.Sprint(paths.NodeSettings, "/", len(changes)), nil, why)
		if c.Source = f.Source; c.Source == "" {
			c.Data = []byte(f.Content)
		}
		changes = append(changes, c)
		return c.Path, nil
	})
	return plan.Last(append(changes, plan.WriteSecret(ImageConfig, text, why))...), err
}

// tryEntry has the build fail with what the machine would fail with.
func (p *planner) tryEntry(entry config.Node) error {
	s := p.Spec
	s.Config, s.Entry = p.boardConfig, entry
	machine := newPlanner(p.tree, s)
	return run(machine.tree.Apply, machine.files, machine.host, machine.kernelArgs, machine.node)
}

// ReadImageConfig opens the ImageConfig of the system at root.
func ReadImageConfig(root string) (*config.Config, error) {
	locate := func(file string) string { return filepath.Join(root, file) }
	text, err := os.ReadFile(locate(ImageConfig))
	if err != nil {
		return nil, err
	}
	return config.Portable(text).Open(locate)
}
