package fakek3s

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The files of an agent, in the data directory.
const (
	kubeletCertificate = "agent/client-kubelet.crt"
	kubeletKeyFile     = "agent/client-kubelet.key"
	balancerFile       = "agent/etc/k3s-agent-load-balancer.json"
)

// serverOnlyKeys are some of those that end an agent.
var serverOnlyKeys = slices.Concat(criticalKeys, strings.Fields(`agent-token agent-token-file cluster-init disable
	tls-san write-kubeconfig-mode write-kubeconfig-group advertise-address etcd-snapshot-schedule-cron`))

// balancerState is reloaded only if its URL is still the configured one.
type balancerState struct {
	ServerURL       string
	ServerAddresses []netip.Addr
}

func (p *process) startAgent() error {
	for _, key := range serverOnlyKeys {
		if p.key(key) != "" {
			return errors.New("flag provided but not defined: -" + key)
		}
	}
	switch {
	case p.url == "":
		return errors.New("--server is required")
	case p.token == "" && !exists(p.data(kubeletCertificate)):
		return errors.New("--token is required")
	}
	var saved balancerState
	if json.Unmarshal([]byte(read(p.data(balancerFile))), &saved) == nil && saved.ServerURL == p.url {
		p.servers = saved.ServerAddresses
	}
	return p.startKubelet()
}

// upstream returns the server that the kubelet's requests go to, or nil. It prefers one that works.
func (p *process) upstream() (listening *process) {
	if p.server {
		return p
	}
	for _, at := range append(slices.Clip(p.servers), p.serverAddress()) {
		switch s := p.supervisorAt(at); {
		case s == nil, p.ca != nil && s.ca != p.ca:
		case s.serves():
			return s
		case listening == nil:
			listening = s
		}
	}
	return listening
}

// reports returns the cluster that hears from this kubelet now, or nil.
func (p *process) reports() *Cluster {
	if !p.alive() || p.hung&Kubelet != 0 {
		return nil
	}
	if s := p.upstream(); s.serves() && s.now().Before(p.certifiedUntil) {
		return s.cluster
	}
	return nil
}

// followServers keeps an agent's list of servers current.
func (p *process) followServers(servers []netip.Addr) {
	if p.server || len(servers) == 0 || slices.Equal(p.servers, servers) {
		return
	}
	p.servers = servers
	_ = p.write(p.data(balancerFile), string(must(json.Marshal(balancerState{p.url, servers})))) // k3s only logs it
}

// startKubelet returns once the Node exists. A bad token leaves the unit activating for ever.
func (p *process) startKubelet() error {
	return inOrder(
		p.step("kubelet certificate"), func() error { return p.retry(p.fetchCertificate) },
		p.pause(2*time.Second), func() error { return p.retry(p.register) },
	)
}

func (p *process) fetchCertificate() error {
	s := p.upstream()
	if s == nil {
		return errors.New("failed to get CA certs from " + p.url)
	}
	if err := s.ca.trustedBy(parseToken(p.token), p.now()); err != nil && !p.server {
		return err
	}
	switch key := p.data(kubeletKeyFile); {
	case !s.serves():
		return errors.New("server is not ready")
	case !p.server && !s.authenticates(p):
		return errors.New("failed to retrieve configuration from server: 401 Unauthorized")
	case exists(key) && read(key) != kubeletKey().pem:
		return errors.New("error loading key from " + kubeletKeyFile)
	}
	password, err := p.readOrCreate(p.path(nodePasswordFile), rand.Text())
	if err != nil {
		return err
	}
	if password == "" {
		return errors.New("node password not set")
	}
	// A server's own mismatch is only an event.
	if !s.cluster.checkNodePassword(p.node, password) && !p.server {
		return errors.New("node password rejected, duplicate hostname or contents of '" + nodePasswordFile + "'")
	}
	until := s.now().AddDate(1, 0, 0)
	if err := errors.Join(
		p.write(p.data(kubeletKeyFile), kubeletKey().pem),
		p.write(p.data(kubeletCertificate), s.ca.certifyKubelet(p.node, until)),
		p.write(p.data("agent/kubelet.kubeconfig"), s.ca.kubeconfig(kubeletHost)),
	); err != nil {
		return err
	}
	p.ca, p.cluster, p.certifiedUntil = s.ca, s.cluster, until
	return nil
}

// authenticates takes an agent's last certificate for as long as its Node exists, and otherwise its token.
func (p *process) authenticates(agent *process) bool {
	c, password := p.cluster, parseToken(agent.token).password
	certified := p.ca.hasCertified(read(agent.data(kubeletCertificate)), agent.node, p.now())
	if certified && c.node(agent.node) != nil || password == p.agentPassword {
		return true
	}
	id, secret, _ := strings.Cut(password, ".")
	stored := get[*corev1.Secret](c, secretKey("bootstrap-token-"+id))
	if stored == nil || stored.Type != corev1.SecretTypeBootstrapToken {
		return false
	}
	field := func(name string) string { return string(stored.Data[name]) }
	expires, err := time.Parse(time.RFC3339, field("expiration"))
	expired := field("expiration") != "" && (err != nil || p.now().After(expires))
	return !expired && field("token-id") == id && field("token-secret") == secret &&
		field("usage-bootstrap-authentication") == "true"
}

func passwordKey(node string) objectKey { return secretKey(node + ".node-password.k3s") }

// checkNodePassword remembers the first password for a name, and refuses any other.
func (c *Cluster) checkNodePassword(node, password string) bool {
	if stored := get[*corev1.Secret](c, passwordKey(node)); stored != nil {
		return string(stored.Data["hash"]) == password
	}
	c.put(passwordKey(node), &corev1.Secret{Data: map[string][]byte{"hash": []byte(password)}})
	return true
}

// register creates the Node, which a kubelet does only when it starts. Taints are set only then.
func (p *process) register() error {
	c := p.reports()
	if c == nil {
		return errors.New("unable to register the node: no server answers")
	}
	node := c.node(p.node).DeepCopy()
	if node == nil {
		if c.policyRefuses(p.node) {
			return errors.New("unable to register the node: a ValidatingAdmissionPolicy denied the request")
		}
		node = &corev1.Node{}
		for _, text := range p.keys["node-taint"].Items {
			pair, effect, _ := strings.Cut(text, ":")
			key, value, _ := strings.Cut(pair, "=")
			taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
			node.Spec.Taints = append(node.Spec.Taints, taint)
		}
	}
	for _, text := range p.keys["node-label"].Items {
		key, value, _ := strings.Cut(text, "=")
		if reservedLabel(key) {
			return fatalError{fmt.Errorf("unknown 'kubernetes.io' or 'k8s.io' labels specified: [%s]", key)}
		}
		metav1.SetMetaDataLabel(&node.ObjectMeta, key, value)
	}
	if p.server {
		p.markServer(node)
	}
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: p.address.String()}}
	p.bootID = strings.TrimSpace(read(p.path("/proc/sys/kernel/random/boot_id")))
	node.Status.NodeInfo = corev1.NodeSystemInfo{KubeletVersion: p.version, Architecture: "amd64", BootID: p.bootID}
	c.put(nodeKey(p.node), node)
	p.registered, p.ready = true, true
	p.logf("registers the Node %s in cluster %d", p.node, c.ID)
	return nil
}

func (p *process) markServer(node *corev1.Node) {
	metav1.SetMetaDataLabel(&node.ObjectMeta, controlPlaneLabel, "true")
	if p.member == nil {
		return
	}
	metav1.SetMetaDataLabel(&node.ObjectMeta, etcdLabel, "true")
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, memberNameKey, p.member.name)
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, memberAddressKey, p.address.String())
	if !slices.Contains(node.Finalizers, etcdFinalizer) {
		node.Finalizers = append(node.Finalizers, etcdFinalizer)
	}
}

// reservedLabel reports whether a kubelet may not set a label.
func reservedLabel(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	within := func(parent string) bool { return domain == parent || strings.HasSuffix(domain, "."+parent) }
	allowed := within("node.kubernetes.io") || within("kubelet.kubernetes.io") || domain == "topology.kubernetes.io"
	return (within("kubernetes.io") || within("k8s.io")) && !allowed
}
