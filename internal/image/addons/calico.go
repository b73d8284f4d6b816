package addons

import (
	"cmp"
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const (
	calicoName      = "calico"
	tigeraNamespace = "tigera-operator"
)

// calicoNeeds is what the source must hold for the steps to work.
var calicoNeeds = []addonfile.Ref{
	refTo("v1", "Namespace", "", tigeraNamespace),
	refTo("apps/v1", "Deployment", tigeraNamespace, "tigera-operator"),
}

func (r *renderer) calico(ctx context.Context) ([]addonfile.Addon, error) {
	c := r.cfg.Addons.Calico
	if c == nil {
		return nil, nil
	}
	sources := c.Source
	if len(sources) == 0 {
		dir := "https://raw.githubusercontent.com/projectcalico/calico/" + c.Version + "/manifests/"
		sources = []string{dir + "v1_crd_projectcalico_org.yaml", dir + "tigera-operator.yaml"}
	}
	objects, err := r.components(ctx, "addons.calico", sources, calicoNeeds)
	if err != nil {
		return nil, err
	}
	definitions, operator := definitionsFirst("operator", objects)
	// The operator reads the endpoint as it starts, and Felix must never run without its settings.
	var endpoint addonfile.Step
	if c.EBPF {
		endpoint = step("API endpoint", r.apiEndpoint(c))
	}
	install := step("installation", installation(c))
	return []addonfile.Addon{addon(calicoName, definitions, endpoint, operator, r.felix(c), install)}, nil
}

// tailnetMarks are Felix's packet marks beside Tailscale, which uses bits of 0xf0000 and would route such a packet past
// the tailnet. eBPF needs all of 0x1ff00000 and five bits more. The CNI's portmap and kube-proxy have 0xe000.
const tailnetMarks = 0xfff01f00

// felix is empty where Calico's defaults will do.
func (r *renderer) felix(c *config.Calico) addonfile.Step {
	var spec struct {
		Cleanup *bool  `json:"bpfKubeProxyIptablesCleanupEnabled,omitempty"`
		Marks   uint32 `json:"iptablesMarkMask,omitempty"`
	}
	if c.EBPF && r.serverKey("disable-kube-proxy") != "true" {
		spec.Cleanup = new(false)
	}
	if r.cfg.Tailscale != nil {
		spec.Marks = tailnetMarks
	} else if spec.Cleanup == nil {
		return addonfile.Step{}
	}
	return step("Felix", withSpec(refTo("crd.projectcalico.org/v1", "FelixConfiguration", "", "default"), spec))
}

func (r *renderer) serverKey(name string) string {
	return strings.Join(r.cfg.K3s.Server[name].Items, ",")
}

func (r *renderer) apiEndpoint(c *config.Calico) addonfile.Object {
	if c.APIEndpoint == "" && r.cfg.Servers > 1 {
		r.warnf("Calico's eBPF mode will reach the API at one server's address, and so depend on that server; " +
			"set addons.vip or addons.calico.api-endpoint")
	}
	ref := refTo("v1", "ConfigMap", tigeraNamespace, "kubernetes-services-endpoint")
	o := object(ref, corev1.ConfigMap{TypeMeta: typeOf(ref), ObjectMeta: metaOf(ref), Data: map[string]string{
		"KUBERNETES_SERVICE_HOST": cmp.Or(c.APIEndpoint, addonfile.ServerAddress), "KUBERNETES_SERVICE_PORT": apiPort,
	}})
	o.Addressed = c.APIEndpoint == ""
	return o
}

type calicoNetwork struct {
	Pools      []ipPool   `json:"ipPools"`
	Forwarding string     `json:"containerIPForwarding"`
	Dataplane  string     `json:"linuxDataplane"`
	BGP        string     `json:"bgp"`
	MTU        int        `json:"mtu,omitempty"`
	DetectV4   *detection `json:"nodeAddressAutodetectionV4,omitempty"`
	DetectV6   *detection `json:"nodeAddressAutodetectionV6,omitempty"`
}

type ipPool struct {
	CIDR          string `json:"cidr"`
	Encapsulation string `json:"encapsulation"`
	NATOutgoing   string `json:"natOutgoing"`
}

type detection struct {
	Kubernetes string `json:"kubernetes"`
}

func installation(c *config.Calico) addonfile.Object {
	network := calicoNetwork{Forwarding: "Enabled", Dataplane: "Iptables", BGP: "Enabled", MTU: c.MTU}
	if c.EBPF {
		network.Dataplane = "BPF"
	}
	if strings.HasPrefix(c.Encapsulation, "VXLAN") {
		network.BGP = "Disabled"
	}
	// Calico's own choice is the first address that it finds, which may be the virtual IP or another link's.
	nodeAddress := &detection{"NodeInternalIP"}
	for _, pool := range c.Pools {
		network.Pools = append(network.Pools, ipPool{pool.String(), c.Encapsulation, "Enabled"})
		if pool.Addr().Is4() {
			network.DetectV4 = nodeAddress
		} else {
			network.DetectV6 = nodeAddress
		}
	}
	return withSpec(refTo("operator.tigera.io/v1", "Installation", "", "default"), struct {
		Network calicoNetwork `json:"calicoNetwork"`
	}{network})
}
