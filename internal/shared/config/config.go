// Package config reads and checks prole.yaml.
//
// The loader and the JSON Schema both work from the types and their tags:
//
//	doc       what an editor shows for the key
//	need      the key must be given
//	enum      the values that it may have
//	is        the name of the format that its text must have
//	verbatim  a secret read from a file keeps its exact bytes
//	short     a single value in place of the section stands for this key
//	commas    the items of the list may hold commas
package config

import (
	"net/url"
	"strings"
	"time"

	"gopkg.in/yaml.v3"
)

// Role is what an image, or one machine, may become.
type Role string

// The roles. A node's own role is only ever RoleServer or RoleAgent.
const (
	RoleAuto   Role = "auto"   // joins a cluster if there is one, and starts it if none answers
	RoleInit   Role = "init"   // a server; starts the cluster unless one exists
	RoleServer Role = "server" // joins as a server; never starts a cluster
	RoleAgent  Role = "agent"  // joins as an agent; never starts a cluster
)

var Roles = []Role{RoleAuto, RoleInit, RoleServer, RoleAgent}

func (r Role) MayInit() bool { return r == RoleAuto || r == RoleInit }

func (r Role) MayServe() bool { return r.MayInit() || r == RoleServer }

// JoinPolicy says whether a new node is let in at once.
type JoinPolicy string

const (
	JoinOpen    JoinPolicy = "open"
	JoinApprove JoinPolicy = "approve"
)

// Config is prole.yaml after loading: defaults are filled in, secrets are read,
// MACs are in canonical form and local paths are absolute.
type Config struct {
	Version    int        `yaml:"version" enum:"1" doc:"The version of this file's format."`
	Cluster    string     `yaml:"cluster" is:"cluster" doc:"The cluster's name. Default: prole."`
	Servers    int        `yaml:"servers" doc:"1 (SQLite, the default), or 3 or 5 (embedded etcd)." enum:"1,3,5"`
	Join       JoinPolicy `yaml:"join" enum:"open,approve" doc:"Whether a new node is let in at once (the default) or waits for approval."`
	Peers      []string   `yaml:"peers,omitempty" doc:"Addresses or DNS names to try where multicast does not reach."`
	External   *External  `yaml:"external,omitempty" doc:"Join, as agents, a k3s cluster that was built by other means."`
	User       User       `yaml:"user" doc:"The login account, which may use sudo without a password."`
	WiFi       WiFiList   `yaml:"wifi,omitempty" doc:"The wireless network to join, or a list with the preferred one first."`
	Network    Network    `yaml:"network,omitempty" doc:"Which link carries the cluster."`
	Tailscale  *Tailscale `yaml:"tailscale,omitempty" doc:"Carry the cluster's traffic over a tailnet."`
	KernelArgs []string   `yaml:"kernel-args,omitempty" commas:"values" doc:"Further arguments for the kernel command line."`
	ConfigTxt  []string   `yaml:"config-txt,omitempty" commas:"true" doc:"Further lines for a Raspberry Pi's config.txt. Other boards skip them."`
	RPi5       RPi5       `yaml:"rpi5,omitempty" doc:"Settings of the Raspberry Pi 5 alone."`
	Timezone   string     `yaml:"timezone,omitempty" is:"timezone" doc:"A time zone such as Europe/Oslo."`
	Packages   []string   `yaml:"packages,omitempty" is:"package" doc:"Packages that the node installs at boot."`
	Updates    *Updates   `yaml:"updates,omitempty" doc:"Let the nodes update their OS packages and reboot, one at a time."`
	Files      []File     `yaml:"files,omitempty" doc:"Extra files for the image."`
	Host       Host       `yaml:"host,omitempty" doc:"Common settings of the operating system."`
	CloudInit  CloudInit  `yaml:"cloud-init,omitempty" doc:"Passed through to a base that has cloud-init."`
	Storage    Storage    `yaml:"storage" doc:"What must be mounted before k3s starts."`
	K3s        K3s        `yaml:"k3s" doc:"Which k3s to run, and its settings."`
	Registries Registries `yaml:"registries,omitempty" doc:"As in k3s's registries.yaml."`
	Drain      Drain      `yaml:"drain" doc:"The eviction and stopping of pods."`
	Backups    *Backups   `yaml:"backups,omitempty" doc:"Backups that the servers take by themselves."`
	Addons     Addons     `yaml:"addons,omitempty" doc:"What the cluster installs once it is up."`
	Boards     Boards     `yaml:"boards,omitempty" doc:"Settings for the machines of one board, by its name."`
	Nodes      []Node     `yaml:"nodes,omitempty" doc:"Settings for single machines."`
	// SecretFiles are the local files of secrets that Load has read.
	SecretFiles []string `yaml:"-" json:"-"`
}

// RPi5 holds the settings of that board alone.
type RPi5 struct {
	PageSize string `yaml:"page-size,omitempty" enum:"16k,4k" doc:"The kernel's page size. Default: 16k."`
}

// File is an extra file for the image, from Source or Content.
type File struct {
	Path    string `yaml:"path" need:"true" is:"path" doc:"Where the file goes on the node."`
	Source  string `yaml:"source,omitempty" doc:"A local file to copy."`
	Content Secret `yaml:"content,omitempty" verbatim:"true" doc:"The content, instead of a source."`
	Mode    string `yaml:"mode,omitempty" is:"mode" doc:"Octal. Default: 0644."`
	Owner   string `yaml:"owner,omitempty" is:"owner" doc:"user or user:group. Default: root."`
}

func (f File) path() string { return f.Path }

// CloudInit is passed through to a base that has cloud-init.
type CloudInit struct {
	UserData string `yaml:"user-data,omitempty" doc:"The path of a user-data file."`
	// Content is the file's, as cloud-init is to get it.
	Content []byte `yaml:"-"`
}

// DataAuto lets the node choose its data disk.
const DataAuto = "auto"

// Storage is what must be mounted before k3s starts.
type Storage struct {
	Data    string   `yaml:"data" doc:"auto (the default), LABEL=, UUID=, PARTUUID=, PARTLABEL= or a path under /dev."`
	AllowSD bool     `yaml:"allow-sd,omitempty" doc:"Accept data on an SD card or on removable USB media."`
	Mounts  []Mount  `yaml:"mounts,omitempty" doc:"Further required mounts."`
	Paths   []string `yaml:"paths,omitempty" is:"path" doc:"Further directories that are kept on the data disk."`
	// NamedData is the Data of the entries that go by name alone, for a machine that has not found an entry.
	NamedData []string `yaml:"-" json:"-"`
}

type Mount struct {
	Path    string `yaml:"path" need:"true" is:"path" doc:"The mount point."`
	Device  string `yaml:"device,omitempty" doc:"A disk, or a source such as nas:/export. Leave it out if fstab mounts the path."`
	Type    string `yaml:"type,omitempty" is:"fstype" doc:"The filesystem type."`
	Options string `yaml:"options,omitempty" is:"options" doc:"Mount options, separated by commas."`
}

type K3s struct {
	Version     string `yaml:"version" is:"release" doc:"A release or a channel. Default: stable."`
	K3sSettings `yaml:",inline"`
	Airgap      bool     `yaml:"airgap,omitempty" doc:"Put k3s's own container images into the image."`
	Images      []string `yaml:"images,omitempty" doc:"Paths of your own container image archives."`
}

// K3sSettings are keys of k3s's config.yaml, by role.
type K3sSettings struct {
	Server  K3sKeys  `yaml:"server,omitempty" doc:"Keys of k3s's config.yaml, for servers only."`
	Agent   K3sKeys  `yaml:"agent,omitempty" doc:"Keys of k3s's config.yaml, for agents only."`
	NewKeys []string `yaml:"new-keys,omitempty" is:"flag" doc:"k3s keys that are newer than this tool, to be passed on unchecked."`
}

type K3sKeys map[string]K3sValue

// Registries is k3s's registries.yaml.
type Registries struct {
	Mirrors map[string]Mirror         `yaml:"mirrors,omitempty" doc:"Where to pull from instead, by registry name."`
	Configs map[string]RegistryConfig `yaml:"configs,omitempty" doc:"Logins and TLS, by the endpoint's host and port."`
}

type Mirror struct {
	Endpoint []string          `yaml:"endpoint,omitempty"`
	Rewrite  map[string]string `yaml:"rewrite,omitempty"`
}

// RegistryConfig says how to talk to one registry host.
type RegistryConfig struct {
	Auth *RegistryAuth `yaml:"auth,omitempty"`
	TLS  *RegistryTLS  `yaml:"tls,omitempty"`
}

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

// Drain bounds the eviction and stopping of pods.
type Drain struct {
	Timeout time.Duration `yaml:"timeout" doc:"The limit for the eviction, and for each grace period after it, such as 90s or 5m. Default: 300s."`
}

type Node struct {
	// Match is a MAC address (lower case, with colons) or a serial number (lower case).
	Match   string            `yaml:"match,omitempty" doc:"The machine's MAC address or serial number. Without it, the entry is for the machine that has its name, as from flash --name."`
	Name    string            `yaml:"name,omitempty" is:"host" doc:"The host name and node name."`
	Role    Role              `yaml:"role,omitempty" enum:"server,agent" doc:"What this machine becomes."`
	Address string            `yaml:"address,omitempty" doc:"A static address with its prefix length."`
	Gateway string            `yaml:"gateway,omitempty" doc:"The router, for a static address."`
	DNS     []string          `yaml:"dns,omitempty" doc:"Name servers, for a static address. Default: the gateway."`
	Labels  map[string]string `yaml:"labels,omitempty" doc:"Kubernetes labels."`
	Taints  []string          `yaml:"taints,omitempty" doc:"Kubernetes taints, as key=value:Effect."`
	Storage *Storage          `yaml:"storage,omitempty" doc:"Replaces the storage section."`
	Network *Network          `yaml:"network,omitempty" doc:"Replaces the network section."`
	K3s     K3sSettings       `yaml:"k3s,omitempty" doc:"Laid over the k3s section, key by key."`
	System  `yaml:",inline"`
}

// Secret is text that must not be shown. In prole.yaml it is a plain value,
// {file: PATH} or {env: NAME}; once loaded it is always the value itself.
type Secret string

// K3sValue is the value of one k3s key. k3s turns every item into --key=item,
// so all are kept as the text that the user wrote.
type K3sValue struct {
	Items []string
	List  bool
}

func Scalar(s string) K3sValue { return K3sValue{Items: []string{s}} }

func List(items ...string) K3sValue { return K3sValue{Items: items, List: true} }

// MarshalYAML writes every item as a string, so that 0644 does not become 420.
func (v K3sValue) MarshalYAML() (any, error) {
	if !v.List && len(v.Items) == 1 {
		return v.Items[0], nil
	}
	return v.Items, nil
}

func (v *K3sValue) UnmarshalYAML(n *yaml.Node) error {
	v.List = n.Kind == yaml.SequenceNode
	if v.List {
		return n.Decode(&v.Items)
	}
	v.Items = make([]string, 1)
	return n.Decode(&v.Items[0])
}

type External struct {
	URL   string `yaml:"url" need:"true" doc:"Its API, such as https://192.0.2.10:6443."`
	Token Secret `yaml:"token" need:"true" doc:"Its agent token, in the form that begins with K10."`
}

func (l *loader) checkExternal(c *Config) {
	e := c.External
	u, err := url.Parse(e.URL)
	isServer := err == nil && u.Scheme == "https" && u.Hostname() != "" && u.User == nil
	if e.URL != "" && (!isServer || strings.Trim(u.Path, "/") != "") {
		l.fault("external.url", "is not the address of a k3s server", "write it like https://192.0.2.10:6443")
	} else if isServer && l.matches(`(?i)^[^.]*\.local\.?$`, u.Hostname()) {
		l.fault("external.url", "is a name of mDNS, which k3s cannot resolve", "give the server's IP address")
	}
	e.Token = Secret(strings.TrimSpace(string(e.Token)))
	if e.Token.Known() && !l.matches(`^K10[0-9a-f]{64}::\S+$`, string(e.Token)) {
		l.fault("external.token", "does not pin the cluster's CA, so a node would send it to whoever answers",
			"take the whole of /var/lib/rancher/k3s/server/agent-token from one of its servers")
	}
	if c.Servers > 1 {
		l.fault("servers", "cannot go with external, where every machine is an agent", "remove it")
	}
	if l.given("addons") {
		l.fault("addons", "cannot go with external, as only our own servers install them", "remove it")
	}
}
