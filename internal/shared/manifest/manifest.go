// Package manifest is the one file in which the builder and the node meet.
package manifest

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/shared/config"
)

// Version is the format that this release writes. Every later release reads it.
const Version = 1

// Manifest tells a node what it is. It holds secrets, so it is root-only.
type Manifest struct {
	Version int    `yaml:"version"`
	Cluster string `yaml:"cluster"`
	// ClusterID, when set, pins the cluster: the node joins no other and never starts one.
	ClusterID string            `yaml:"cluster-id,omitempty"`
	Role      config.Role       `yaml:"role"`
	Servers   int               `yaml:"servers"`
	Join      config.JoinPolicy `yaml:"join"`
	Peers     []string          `yaml:"peers,omitempty"`
	Board     string            `yaml:"board"`
	// Arch is the userland's architecture: amd64, arm64 or arm.
	Arch string `yaml:"arch"`
	// Base is the checksum of the base, if the lock pins that.
	Base string `yaml:"base,omitempty"`
	// Epoch is a time that is known to have passed. It repeats between builds.
	Epoch time.Time `yaml:"epoch"`
	User  string    `yaml:"user"`
	Boot  Boot      `yaml:"boot"`
	// NetworkManager is connman, networkmanager, dhcpcd or networkd; empty if none was found.
	NetworkManager string            `yaml:"network-manager,omitempty"`
	Network        config.Network    `yaml:"network,omitempty"`
	Tailscale      *Tailscale        `yaml:"tailscale,omitempty"`
	WiFi           config.WiFiList   `yaml:"wifi,omitempty"`
	Packages       []string          `yaml:"packages,omitempty"`
	Host           config.Host       `yaml:"host,omitempty"`
	Updates        *config.Updates   `yaml:"updates,omitempty"`
	Storage        config.Storage    `yaml:"storage"`
	K3s            K3s               `yaml:"k3s"`
	Registries     config.Registries `yaml:"registries,omitempty"`
	Drain          config.Drain      `yaml:"drain"`
	Backups        *config.Backups   `yaml:"backups,omitempty"`
	Nodes          []config.Node     `yaml:"nodes,omitempty"`
	// AgentsOnly is true on a machine that may serve, once `apply` has taken the servers' settings off it.
	AgentsOnly bool `yaml:"agents-only,omitempty"`
	// SSHKeys are those that the config has given the user.
	SSHKeys  []string         `yaml:"ssh-keys,omitempty"`
	External *config.External `yaml:"external,omitempty"`
	InPlace  *InPlace         `yaml:"in-place,omitempty"`
}

// InPlace is set on a machine that was not flashed.
// It keeps its own users, name and addresses, and formats nothing unasked.
type InPlace struct {
	Name    string   `yaml:"name"`
	Adopted *Adopted `yaml:"adopted,omitempty"`
}

// Adopted is the k3s that such a machine already ran.
type Adopted struct {
	Role    config.Role `yaml:"role"`
	DataDir string      `yaml:"data-dir"`
	// URL is the server that it had joined. It is empty on a first server.
	URL string `yaml:"url,omitempty"`
	// Keys are its settings, from its unit and its config.yaml, less its name, server and tokens.
	Keys config.K3sKeys `yaml:"keys,omitempty"`
	// Shared are those that all servers must share, with what its drop-ins say.
	Shared config.K3sKeys `yaml:"shared,omitempty"`
	// AllowSD is set where its data was found on an SD card or removable media.
	AllowSD bool `yaml:"allow-sd,omitempty"`
}

// Adopted returns nil unless the machine ran k3s before it became a node.
func (m *Manifest) Adopted() *Adopted {
	if m.InPlace == nil {
		return nil
	}
	return m.InPlace.Adopted
}

// Boot says where the kernel command line is, so that the node can repair it.
// Paths are as the running system sees them.
type Boot struct {
	// Dir is the mount point of the FAT partition, which any laptop can read.
	Dir string `yaml:"dir,omitempty"`
	// KernelArgs are the tokens that the build added.
	KernelArgs   []string `yaml:"kernel-args"`
	CmdlineFiles []string `yaml:"cmdline-files,omitempty"`
	GrubFiles    []string `yaml:"grub-files,omitempty"`
	// ConfigTxt and SmallPages are the config's settings in a Pi's config.txt.
	ConfigTxt  []string `yaml:"config-txt,omitempty"`
	SmallPages bool     `yaml:"small-pages,omitempty"`
}

// K3s says which k3s the image has and how to configure it.
type K3s struct {
	// Version is a release. With AtBoot it may be a channel; for a local binary it is empty.
	Version string `yaml:"version,omitempty"`
	// SHA256 is the checksum of the binary in the image, or of the one to fetch if the lock pins it.
	SHA256 string `yaml:"sha256,omitempty"`
	// AtBoot leaves the download to the node.
	AtBoot bool `yaml:"at-boot,omitempty"`
	// Mirror replaces the upstream download sites for AtBoot.
	Mirror             string `yaml:"mirror,omitempty"`
	config.K3sSettings `yaml:",inline"`
}

// Tailscale puts the cluster's traffic on a tailnet. The auth key is in a file of its own.
type Tailscale struct {
	// Version is empty for a local archive.
	Version    string `yaml:"version,omitempty"`
	ControlURL string `yaml:"control-url,omitempty"`
}

// KubeconfigGroup may read the admin kubeconfig on a server. The user is in it.
const KubeconfigGroup = "k3s"

func (m *Manifest) Marshal() ([]byte, error) { return yaml.Marshal(m) }

// Parse reads a manifest, ignoring keys that it does not know.
func Parse(data []byte) (*Manifest, error) {
	var m Manifest
	if err := yaml.Unmarshal(data, &m); err != nil {
		return nil, fmt.Errorf("read node manifest: %w", err)
	}
	if m.Version < 1 || m.Version > Version {
		return nil, fmt.Errorf("node manifest has version %d; this release reads version %d", m.Version, Version)
	}
	return &m, nil
}

// ForAgents returns cfg without what only servers need. Of their k3s keys it keeps those that describe
// the cluster, such as its address ranges and where its volumes are. None of those is a secret.
func ForAgents(cfg config.Config) *config.Config {
	cfg.Addons, cfg.K3s.Server, cfg.Nodes = config.Addons{}, publicKeys(cfg.K3s.Server), slices.Clone(cfg.Nodes)
	cfg.Backups = nil
	for i, n := range cfg.Nodes {
		cfg.Nodes[i].K3s.Server = publicKeys(n.K3s.Server)
		if n.Role == config.RoleServer {
			cfg.Nodes[i].System = config.System{}
		}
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

// Known is what a boot disk knows of its cluster's history.
// An image has it from the lock, and the node keeps it up to date.
type Known struct {
	// Revision is the last of `apply` that the disk's files are as new as.
	Revision int `json:"revision,omitempty"`
	// RevokedOperators are names, in order.
	RevokedOperators []string `json:"revokedOperators,omitempty"`
}

func (k Known) Marshal() []byte {
	data, _ := json.Marshal(k) // a number and strings
	return append(data, '\n')
}

// BackedUpByHand reports whether it is up to the operator to run `backup`, which refuses a datastore-endpoint.
func (m *Manifest) BackedUpByHand() bool {
	return m.Backups == nil && len(m.K3s.Server["datastore-endpoint"].Items) == 0
}
