// Package config reads and checks prole.yaml.
package config

import "time"

// Role is what an image, or one machine, may become.
type Role string

// The roles. A node's own role is only ever RoleServer or RoleAgent.
const (
	RoleAuto   Role = "auto"   // joins a cluster if there is one, and founds it if none answers
	RoleInit   Role = "init"   // a server; founds the cluster unless one exists
	RoleServer Role = "server" // joins as a server; never founds
	RoleAgent  Role = "agent"  // joins as an agent; never founds
)

// Roles lists every role.
var Roles = []Role{RoleAuto, RoleInit, RoleServer, RoleAgent}

// MayFound reports whether the role may start a new cluster.
func (r Role) MayFound() bool { return r == RoleAuto || r == RoleInit }

// MayServe reports whether the role may become a server.
func (r Role) MayServe() bool { return r.MayFound() || r == RoleServer }

// JoinPolicy says whether a new node is let in at once.
type JoinPolicy string

// The join policies.
const (
	JoinOpen    JoinPolicy = "open"
	JoinApprove JoinPolicy = "approve"
)

// Config is prole.yaml after loading: defaults are filled in, secrets are read,
// MACs are in canonical form and local paths are absolute.
type Config struct {
	Version int        `yaml:"version"`
	Cluster string     `yaml:"cluster"`
	Servers int        `yaml:"servers"`
	Join    JoinPolicy `yaml:"join"`
	// Peers are addresses or DNS names to try where multicast does not reach.
	Peers      []string   `yaml:"peers,omitempty"`
	User       User       `yaml:"user"`
	WiFi       *WiFi      `yaml:"wifi,omitempty"`
	Network    Network    `yaml:"network,omitempty"`
	KernelArgs []string   `yaml:"kernel-args,omitempty"`
	RPi5       RPi5       `yaml:"rpi5,omitempty"`
	Timezone   string     `yaml:"timezone,omitempty"`
	Packages   []string   `yaml:"packages,omitempty"`
	Files      []File     `yaml:"files,omitempty"`
	CloudInit  CloudInit  `yaml:"cloud-init,omitempty"`
	Storage    Storage    `yaml:"storage"`
	K3s        K3s        `yaml:"k3s"`
	Registries Registries `yaml:"registries,omitempty"`
	Drain      Drain      `yaml:"drain"`
	Nodes      []Node     `yaml:"nodes,omitempty"`
}

// User is the login account, which may use sudo without a password.
type User struct {
	Name    string   `yaml:"name"`
	SSHKeys []string `yaml:"ssh-keys,omitempty"`
	// PasswordHash is a crypt(3) hash for the console. Without it the password is locked.
	PasswordHash Secret `yaml:"password-hash,omitempty"`
}

// WiFi is the wireless network to join. An empty password means an open network.
type WiFi struct {
	SSID     string `yaml:"ssid"`
	Password Secret `yaml:"password,omitempty"`
	Country  string `yaml:"country"`
	Hidden   bool   `yaml:"hidden,omitempty"`
}

// The kinds of link that Network.Interface may name instead of an interface.
const (
	InterfaceWired = "wired"
	InterfaceWiFi  = "wifi"
)

// Network says which link carries the cluster.
type Network struct {
	// Interface is "wired", "wifi" or an interface name. Empty prefers a wired link.
	Interface string `yaml:"interface,omitempty"`
	// Ignore lists further prefixes of interface names that the network manager leaves alone.
	Ignore []string `yaml:"ignore,omitempty"`
}

// RPi5 holds the settings of that board alone.
type RPi5 struct {
	// PageSize is "16k", the vendor's default, or "4k".
	PageSize string `yaml:"page-size,omitempty"`
}

// File is an extra file for the image, from Source or Content.
type File struct {
	Path    string `yaml:"path"`
	Source  string `yaml:"source,omitempty"`
	Content Secret `yaml:"content,omitempty"`
	// Mode is octal; the default is 0644.
	Mode string `yaml:"mode,omitempty"`
	// Owner is "user" or "user:group"; the default is root.
	Owner string `yaml:"owner,omitempty"`
}

// CloudInit is passed through to a base that has cloud-init.
type CloudInit struct {
	// UserData is the path of a user-data file.
	UserData string `yaml:"user-data,omitempty"`
}

// DataAuto lets the node choose its data disk.
const DataAuto = "auto"

// Storage is what must be mounted before k3s starts.
type Storage struct {
	// Data is "auto", LABEL=, UUID=, PARTUUID=, PARTLABEL= or a path under /dev.
	Data string `yaml:"data"`
	// AllowSD accepts data on an SD card or on removable USB media.
	AllowSD bool    `yaml:"allow-sd,omitempty"`
	Mounts  []Mount `yaml:"mounts,omitempty"`
}

// Mount is a further required mount.
type Mount struct {
	Path string `yaml:"path"`
	// Device is spelled as Storage.Data is, or is a network source such as nas:/export.
	// Empty means that something else, such as fstab, mounts Path.
	Device  string `yaml:"device,omitempty"`
	Type    string `yaml:"type,omitempty"`
	Options string `yaml:"options,omitempty"`
}

// K3s selects and configures k3s.
type K3s struct {
	// Version is a release or a channel.
	Version     string `yaml:"version"`
	K3sSettings `yaml:",inline"`
	// Airgap puts k3s's own image archive into the image.
	Airgap bool `yaml:"airgap,omitempty"`
	// Images are paths of the user's own image archives.
	Images []string `yaml:"images,omitempty"`
}

// K3sSettings are keys of k3s's config.yaml, by role.
type K3sSettings struct {
	Server K3sKeys `yaml:"server,omitempty"`
	Agent  K3sKeys `yaml:"agent,omitempty"`
	// NewKeys names keys that are newer than this tool, to be passed on unchecked.
	NewKeys []string `yaml:"new-keys,omitempty"`
}

// K3sKeys maps k3s's keys to their values.
type K3sKeys map[string]K3sValue

// Registries is k3s's registries.yaml.
type Registries struct {
	Mirrors map[string]Mirror         `yaml:"mirrors,omitempty"`
	Configs map[string]RegistryConfig `yaml:"configs,omitempty"`
}

// Mirror redirects pulls from one registry.
type Mirror struct {
	Endpoint []string          `yaml:"endpoint,omitempty"`
	Rewrite  map[string]string `yaml:"rewrite,omitempty"`
}

// RegistryConfig says how to talk to one registry host.
type RegistryConfig struct {
	Auth *RegistryAuth `yaml:"auth,omitempty"`
	TLS  *RegistryTLS  `yaml:"tls,omitempty"`
}

// RegistryAuth is a registry login.
type RegistryAuth struct {
	Username      string `yaml:"username,omitempty"`
	Password      Secret `yaml:"password,omitempty"`
	Auth          Secret `yaml:"auth,omitempty"`
	IdentityToken Secret `yaml:"identity_token,omitempty"`
}

// RegistryTLS names TLS files on the node. Loading turns a relative path, which
// is a file beside the config, into an entry of Config.Files and its path on the node.
type RegistryTLS struct {
	CAFile             string `yaml:"ca_file,omitempty"`
	CertFile           string `yaml:"cert_file,omitempty"`
	KeyFile            string `yaml:"key_file,omitempty"`
	InsecureSkipVerify bool   `yaml:"insecure_skip_verify,omitempty"`
}

// Drain bounds the eviction of pods at shutdown.
type Drain struct {
	Timeout time.Duration `yaml:"timeout"`
}

// Node holds the settings of the one machine that Match names.
type Node struct {
	// Match is a MAC address (lower case, with colons) or a serial number (lower case).
	Match string `yaml:"match"`
	Name  string `yaml:"name,omitempty"`
	Role  Role   `yaml:"role,omitempty"`
	// Address is a static address with its prefix length.
	Address string            `yaml:"address,omitempty"`
	Gateway string            `yaml:"gateway,omitempty"`
	DNS     []string          `yaml:"dns,omitempty"`
	Labels  map[string]string `yaml:"labels,omitempty"`
	Taints  []string          `yaml:"taints,omitempty"`
	// Storage and Network replace the cluster-wide sections; K3s is laid over its own, key by key.
	Storage *Storage    `yaml:"storage,omitempty"`
	Network *Network    `yaml:"network,omitempty"`
	K3s     K3sSettings `yaml:"k3s,omitempty"`
}
