package fakek3s

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Cluster is one datastore with all that has become of it. The move from SQLite into etcd does not make another.
type Cluster struct {
	// ID counts from 1.
	ID      int
	First   *Machine
	Started time.Time
	// RestoredFrom is set if it began as a copy.
	RestoredFrom *Cluster

	world *World
	content
	formerPasswords      []string
	members, everMembers []*member
	controllers
}

func (p *process) newCluster(with content, from *Cluster) *Cluster {
	w := p.World
	c := &Cluster{ID: len(w.clusters) + 1, First: p.Machine, Started: time.Now(), RestoredFrom: from, world: w}
	c.content, c.silentSince = with, map[string]time.Time{}
	w.clusters = append(w.clusters, c)
	if from == nil {
		p.logf("starts the new cluster %d", c.ID)
	} else {
		p.logf("restores cluster %d as cluster %d", from.ID, c.ID)
	}
	return c
}

// Member is one of etcd's.
type Member struct {
	// Name, Node and Machine are zero until it has started.
	Name, Node  string
	Address     netip.Addr
	Learner, Up bool
	Machine     *Machine
}

// Members is empty for SQLite.
func (c *Cluster) Members() (members []Member) {
	defer c.world.lock()()
	for _, m := range c.members {
		fact := Member{Name: m.name, Node: m.node(), Address: m.address, Learner: m.learner, Up: m.up()}
		if m.process != nil {
			fact.Machine = m.process.Machine
		}
		members = append(members, fact)
	}
	return members
}

func (c *Cluster) anyServer(is func(*process) bool) *process {
	for _, p := range c.world.processes {
		if p.alive() && p.server && p.cluster == c && is(p) {
			return p
		}
	}
	return nil
}

// Running reports whether any server has its datastore open.
func (c *Cluster) Running() bool {
	defer c.world.lock()()
	return c.anyServer(func(*process) bool { return true }) != nil
}

// HasQuorum reports whether any server could write to it now.
func (c *Cluster) HasQuorum() bool {
	defer c.world.lock()()
	return c.etcdLeader(nil) != nil || c.anyServer((*process).hasDatastore) != nil
}

// Lost reports whether too few of its servers still have their data, or none its token, for it to start again.
// It is true only of machines that are on, and have their disks.
func (c *Cluster) Lost() bool {
	defer c.world.lock()()
	if time.Now().Before(c.ca.certificate.NotBefore) {
		return true // no other machine trusts it
	}
	if len(c.members) == 0 {
		image := c.world.imageIn(filepath.Join(c.First.Root, defaultDataDir, stateDB))
		return image == nil || image.cluster != c
	}
	voters, intact, opens := c.voters(), 0, false
	for _, m := range voters {
		if m.process != nil && read(m.process.data(etcdDB)) == fmt.Sprintf(memberFormat, c.ID, m.id) {
			intact++
			// While it is not known which token is right, the node keeps the other beside its own.
			tokens := read(m.process.data(tokenFile)) + read(m.process.path(m.process.key("token-file")+".rotation"))
			opens = opens || strings.Contains(tokens, c.password)
		}
	}
	return intact <= len(voters)/2 || !opens
}

// Token returns the password that it is sealed with.
func (c *Cluster) Token() string {
	defer c.world.lock()()
	return c.password
}

// Nodes returns them by name.
func (c *Cluster) Nodes() (nodes []corev1.Node) {
	defer c.world.lock()()
	for _, node := range list[*corev1.Node](c, "nodes") {
		nodes = append(nodes, *node.DeepCopy())
	}
	return nodes
}

// Node returns nil for one that does not exist.
func (c *Cluster) Node(name string) *corev1.Node {
	defer c.world.lock()()
	return c.node(name).DeepCopy()
}

// Pods returns them by name.
func (c *Cluster) Pods() (pods []corev1.Pod) {
	defer c.world.lock()()
	for _, pod := range list[*corev1.Pod](c, "pods") {
		pods = append(pods, *pod.DeepCopy())
	}
	return pods
}

// ConfigMaps returns the data of each, by its name.
func (c *Cluster) ConfigMaps() map[string]map[string]string {
	defer c.world.lock()()
	all := map[string]map[string]string{}
	for _, m := range list[*corev1.ConfigMap](c, "configmaps") {
		all[m.Name] = m.DeepCopy().Data
	}
	return all
}

// budgetLabel marks a pod that a disruption budget never lets go.
const budgetLabel = "budget"

// AddPod puts a ReplicaSet's pod on a node. It takes all of grace to end, and with budget it cannot be evicted.
func (c *Cluster) AddPod(name, node string, grace time.Duration, budget bool) {
	defer c.world.lock()()
	pod := &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning}}
	pod.Spec = corev1.PodSpec{NodeName: node, TerminationGracePeriodSeconds: new(int64(grace.Seconds()))}
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "ReplicaSet", Name: name, Controller: new(true)}}
	if budget {
		pod.Labels = map[string]string{budgetLabel: ""}
	}
	c.put(objectKey{"pods", metav1.NamespaceDefault, name}, pod)
}

// AddBudget lists a disruption budget that lets so many of the pods with a budget go. Evictions do not heed it.
func (c *Cluster) AddBudget(allowed int64) {
	defer c.world.lock()()
	const budget = `{"apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
		"spec": {"selector": {"matchLabels": {%q: ""}}}, "status": {"disruptionsAllowed": %d}}`
	key := objectKey{"poddisruptionbudgets", metav1.NamespaceDefault, budgetLabel}
	c.put(key, must(decode(key.resource, fmt.Appendf(nil, budget, budgetLabel, allowed))))
}

// DeleteNode is `kubectl delete node`.
func (c *Cluster) DeleteNode(name string) {
	defer c.world.lock()()
	c.delete(nodeKey(name))
}

// ChangeNode is `kubectl edit node`.
func (c *Cluster) ChangeNode(name string, change func(*corev1.Node)) {
	defer c.world.lock()()
	node := c.node(name).DeepCopy()
	change(node)
	c.put(nodeKey(name), node)
}

func (c *Cluster) node(name string) *corev1.Node { return get[*corev1.Node](c, nodeKey(name)) }

// serverAddresses is the list that agents are given.
func serverAddresses(nodes []*corev1.Node) (servers []netip.Addr) {
	for _, node := range nodes {
		if node.Labels[controlPlaneLabel] != "" && len(node.Status.Addresses) > 0 {
			servers = append(servers, netip.MustParseAddr(node.Status.Addresses[0].Address))
		}
	}
	return servers
}
