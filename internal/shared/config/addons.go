package config

import (
	"net/netip"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// The releases that an add-on has unless the config names another.
const (
	defaultCalico  = "v3.32.1"
	defaultFlux    = "v2.9.5"
	defaultKubeVIP = "v1.2.2"
)

// Addons are what the cluster installs once it is up. Loading adds the k3s keys that they imply to K3s.Server.
type Addons struct {
	VIP       *VIP       `yaml:"vip,omitempty" doc:"A virtual IP for the Kubernetes API, by kube-vip."`
	Calico    *Calico    `yaml:"calico,omitempty" doc:"Calico as the pod network, in place of flannel."`
	Manifests []Manifest `yaml:"manifests,omitempty" doc:"Your own manifests: files, directories or https URLs."`
	Charts    []Chart    `yaml:"charts,omitempty" doc:"Helm charts."`
	Flux      *Flux      `yaml:"flux,omitempty" doc:"Flux, following a Git repository."`
}

type VIP struct {
	Address   string `yaml:"address" need:"true" doc:"A free address on the servers' LAN, which DHCP does not give out."`
	Interface string `yaml:"interface,omitempty" is:"interface" doc:"The servers' interface. Default: the one with the default route."`
	Version   string `yaml:"version,omitempty" is:"tag" doc:"kube-vip's release."`
}

// Calico is the pod network, by the Tigera operator.
type Calico struct {
	Version       string   `yaml:"version,omitempty" is:"tag" doc:"Calico's release."`
	Source        []string `yaml:"source,omitempty" doc:"Files or https URLs with the CRDs and the operator, instead of the release's."`
	Encapsulation string   `yaml:"encapsulation,omitempty" enum:"VXLANCrossSubnet,VXLAN,IPIPCrossSubnet,IPIP,None" doc:"Default: VXLANCrossSubnet, and VXLAN over Tailscale."`
	MTU           int      `yaml:"mtu,omitempty" doc:"The pods' MTU. Default: Calico finds it."`
	EBPF          bool     `yaml:"ebpf,omitempty" doc:"Use the eBPF data plane."`
	APIEndpoint   string   `yaml:"api-endpoint,omitempty" doc:"For eBPF: an address or DNS name of the Kubernetes API. Default: the virtual IP, else a server's address."`
	// Pools are the ranges of cluster-cidr.
	Pools []netip.Prefix `yaml:"-"`
}

type Flux struct {
	// URL begins with ssh:// or https:// once loaded.
	URL        string   `yaml:"url" need:"true" doc:"The repository, as https://HOST/PATH, ssh://git@HOST/PATH or git@HOST:PATH."`
	Branch     string   `yaml:"branch,omitempty" doc:"Default: main."`
	Path       string   `yaml:"path,omitempty" doc:"The directory to apply. Default: the whole repository."`
	DeployKey  Secret   `yaml:"deploy-key,omitempty" doc:"For SSH: a private key, such as {file: deploy.key}. Default: build makes one."`
	KnownHosts []string `yaml:"known-hosts,omitempty" doc:"For SSH: the host's lines of known_hosts. Default: build asks the host once."`
	Username   string   `yaml:"username,omitempty" doc:"For HTTPS. Default: git."`
	Password   Secret   `yaml:"password,omitempty" doc:"For HTTPS: a password or a token."`
	AgeKey     Secret   `yaml:"sops-age-key,omitempty" doc:"An age key with which Flux decrypts SOPS files."`
	Version    string   `yaml:"version,omitempty" is:"tag" doc:"Flux's release."`
	Source     []string `yaml:"source,omitempty" doc:"Files or https URLs with Flux's components, instead of the release's install.yaml."`
}

type Manifest struct {
	Source    string `yaml:"source" need:"true" short:"true" doc:"A file, a directory or an https URL."`
	Namespace string `yaml:"namespace,omitempty" is:"namespace" doc:"For objects that name none; it is created if need be. Default: default."`
}

type Chart struct {
	Name        string   `yaml:"name" need:"true" is:"chart" doc:"The release's name."`
	Chart       string   `yaml:"chart,omitempty" doc:"With repo, the chart's name, by default the release's. Else a directory, an archive, or an https or oci URL."`
	Repo        string   `yaml:"repo,omitempty" doc:"The URL of a chart repository."`
	Version     string   `yaml:"version,omitempty" doc:"The chart's version. Default: the newest, which the lock then pins."`
	Namespace   string   `yaml:"namespace,omitempty" is:"namespace" doc:"Where to install; it is created if need be. Default: default."`
	Values      Document `yaml:"values,omitempty" doc:"The chart's values."`
	ValuesFiles []string `yaml:"values-files,omitempty" doc:"Local files of further values, which the cluster keeps in a Secret."`
	Username    string   `yaml:"username,omitempty" doc:"For a private repository."`
	Password    Secret   `yaml:"password,omitempty" doc:"For a private repository."`
	Bootstrap   bool     `yaml:"bootstrap,omitempty" doc:"Install before there is a pod network, as a chart that brings one must."`
}

// Document is a section of any shape, as YAML text.
type Document string

func (l *loader) decodeDocument(n *yaml.Node, key string) Document {
	if yamldoc.IsNull(n) {
		return ""
	}
	n = yamldoc.Copy(n)
	for inner := range yamldoc.Nodes(n) {
		inner.Style &^= yaml.FlowStyle
		if inner.Style&yaml.TaggedStyle == 0 {
			inner.Tag = ""
		}
	}
	text, err := yaml.Marshal(n)
	if n.Kind != yaml.MappingNode || err != nil {
		l.refuse(key, "must be a section of `key: value` lines",
			"indent the values under it; name a file under values-files")
	}
	return Document(text)
}
