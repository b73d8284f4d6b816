package manifest

import (
	"maps"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// ForAgents returns cfg without what only servers need. Of their k3s keys it keeps those that describe
// the cluster, such as its address ranges and where its volumes are. None of those is a secret.
func ForAgents(cfg config.Config) *config.Config {
	cfg.Addons, cfg.K3s.Server, cfg.Nodes = config.Addons{}, publicKeys(cfg.K3s.Server), slices.Clone(cfg.Nodes)
	for i, n := range cfg.Nodes {
		cfg.Nodes[i].K3s.Server = publicKeys(n.K3s.Server)
	}
	return &cfg
}

// ForRole is ForAgents for an image or a bundle whose machines can only be agents.
func ForRole(cfg *config.Config, role config.Role) *config.Config {
	if role == config.RoleAgent || cfg.External != nil {
		return ForAgents(*cfg)
	}
	return cfg
}

func publicKeys(server config.K3sKeys) config.K3sKeys {
	keys := maps.Clone(server)
	maps.DeleteFunc(keys, func(key string, _ config.K3sValue) bool {
		return !config.IsSharedKey(key) && strings.TrimSuffix(key, "+") != "default-local-storage-path"
	})
	return keys
}
