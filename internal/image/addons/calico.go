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
	var endpoint, felix addonfile.Step
	if c.EBPF {
		// The operator reads the endpoint as it starts. Felix must never see kube-proxy's rules without its setting.
		endpoint = step("API endpoint", r.apiEndpoint(c))
		if r.serverKey("disable-kube-proxy") != "true" {
			ref := refTo("crd.projectcalico.org/v1", "FelixConfiguration", "", "default")
			felix = step("Felix", withSpec(ref, struct {
				Cleanup bool `json:"bpfKubeProxyIptablesCleanupEnabled"`
			}{false}))
		}
	}
	install := step("installation", installation(c))
	return []addonfile.Addon{addon(calicoName, definitions, endpoint, operator, felix, install)}, nil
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
