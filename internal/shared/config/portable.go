package config

import (
	"fmt"
	"maps"
	"slices"

	"gopkg.in/yaml.v3"
)

// Portable is a loaded config in YAML, as a node is given it.
// It has no add-ons, which an agent must not see, and names no local file.
type Portable []byte

// Portable gives each extra file that has a source what carry returns for it as its source.
// It does so for every file of a board or a node too, whose content the other nodes need not have.
func (c Config) Portable(carry func(File) (string, error)) (Portable, error) {
	c.Addons, c.CloudInit, c.K3s.Images = Addons{}, CloudInit{}, nil
	if c.Tailscale != nil {
		c.Tailscale = &Tailscale{AuthKey: c.Tailscale.AuthKey, ControlURL: c.Tailscale.ControlURL}
	}
	c.Files, c.Boards, c.Nodes = slices.Clone(c.Files), maps.Clone(c.Boards), slices.Clone(c.Nodes)
	for name, board := range c.Boards {
		board.Files = slices.Clone(board.Files)
		c.Boards[name] = board
	}
	for i, n := range c.Nodes {
		c.Nodes[i].Files = slices.Clone(n.Files)
	}
	for f, narrow := range c.AllFiles() {
		if f.Source != "" || narrow {
			carried, err := carry(*f)
			if err != nil {
				return nil, err
			}
			f.Source, f.Content = carried, ""
		}
	}
	return yaml.Marshal(c)
}

// Open gives the config back, with the path that locate returns for each carried source.
// It ignores keys of a later release.
func (p Portable) Open(locate func(carried string) string) (*Config, error) {
	var c Config
	if err := yaml.Unmarshal(p, &c); err != nil {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	for f := range c.AllFiles() {
		if f.Source != "" {
			f.Source = locate(f.Source)
		}
	}
	return &c, nil
}
