package config

import (
	"fmt"
	"slices"

	"gopkg.in/yaml.v3"
)

// Portable is a loaded config in YAML, as a node is given it.
// It has no add-ons, which an agent must not see, and names no local file.
type Portable []byte

// Portable replaces the path of each extra file's source with what carry returns for it.
func (c Config) Portable(carry func(local string) (string, error)) (Portable, error) {
	c.Addons, c.CloudInit, c.K3s.Images, c.Files = Addons{}, CloudInit{}, nil, slices.Clone(c.Files)
	if c.Tailscale != nil {
		c.Tailscale = &Tailscale{AuthKey: c.Tailscale.AuthKey, ControlURL: c.Tailscale.ControlURL}
	}
	for i, f := range c.Files {
		if f.Source != "" {
			carried, err := carry(f.Source)
			if err != nil {
				return nil, err
			}
			c.Files[i].Source = carried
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
	for i, f := range c.Files {
		if f.Source != "" {
			c.Files[i].Source = locate(f.Source)
		}
	}
	return &c, nil
}
