package fakek3s

import (
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	controlPlaneLabel = "node-role.kubernetes.io/control-plane"
	etcdLabel         = "node-role.kubernetes.io/etcd"
	etcdFinalizer     = "wrangler.cattle.io/managed-etcd-controller"
	memberNameKey     = "etcd.k3s.cattle.io/node-name"
	memberAddressKey  = "etcd.k3s.cattle.io/node-address"
	removeKey         = "etcd.k3s.cattle.io/remove"
	removedKey        = "etcd.k3s.cattle.io/removed-node-name"
	voterCondition    = "EtcdIsVoter"
)

const (
	leaseDuration = 15 * time.Second
	// nodeGrace is how long a Node stays Ready after its kubelet was last heard.
	nodeGrace = 50 * time.Second
)

// controllers is what those of k3s and Kubernetes remember. They run on one server at a time.
type controllers struct {
	holder *process
	// lapsed is since when the holder has not renewed its lease.
	lapsed      time.Time
	promoted    time.Time
	silentSince map[string]time.Time
}

func (c *Cluster) advance() {
	c.advanceEtcd()
	periodic := time.Since(c.promoted) >= promoteEvery
	if periodic {
		c.promoted = time.Now()
		c.promoteLearner()
	}
	heard := c.hearKubelets()
	if !c.elect() {
		return
	}
	for _, node := range list[*corev1.Node](c, "nodes") {
		c.watchKubelet(node.Name, heard[node.Name])
		if c.holder.member == nil || node.Labels[etcdLabel] == "" {
			continue
		}
		if periodic {
			c.setCondition(node.Name, voterCondition, c.voterStatus(node))
		}
		c.removeOnRequest(c.node(node.Name))
		if !c.holder.serves() {
			return // it has removed itself
		}
	}
	for _, pod := range list[*corev1.Pod](c, "pods") {
		ended := pod.DeletionTimestamp != nil && !time.Now().Before(pod.DeletionTimestamp.Time)
		if ended && heard[pod.Spec.NodeName] || c.node(pod.Spec.NodeName) == nil {
			delete(c.objects, objectKey{"pods", pod.Namespace, pod.Name})
		}
	}
}

// elect reports whether a server runs the controllers now. k3s exits when it loses their lease.
func (c *Cluster) elect() bool {
	switch {
	case c.holder.serves():
		c.lapsed = time.Time{}
		return true
	case c.holder == nil:
	case c.lapsed.IsZero():
		c.lapsed = time.Now()
		return false
	case time.Since(c.lapsed) < leaseDuration:
		return false
	// A process that hangs does not notice.
	case c.holder.hung == 0:
		c.holder.exit(errors.New("leaderelection lost"))
	}
	c.holder, c.lapsed = c.anyServer((*process).serves), time.Time{}
	clear(c.silentSince)
	return c.holder != nil
}

// hearKubelets returns the names of the Nodes whose kubelets report.
func (c *Cluster) hearKubelets() map[string]bool {
	heard, servers := map[string]bool{}, serverAddresses(list[*corev1.Node](c, "nodes"))
	for _, p := range c.world.processes {
		if p.registered && p.ca == c.ca && p.reports() == c {
			heard[p.node], p.cluster = true, c
			c.setCondition(p.node, corev1.NodeReady, corev1.ConditionTrue)
			c.reportBoot(p)
			p.followServers(servers)
		}
	}
	return heard
}

// reportBoot is a kubelet's update of its Node, which a restore may have taken back to an earlier boot.
func (c *Cluster) reportBoot(p *process) {
	if node := c.node(p.node); node != nil && node.Status.NodeInfo.BootID != p.bootID {
		node = node.DeepCopy()
		node.Status.NodeInfo.BootID = p.bootID
		c.put(nodeKey(p.node), node)
	}
}

func (c *Cluster) watchKubelet(node string, heard bool) {
	switch since, silent := c.silentSince[node]; {
	case heard:
		delete(c.silentSince, node)
	case !silent:
		c.silentSince[node] = time.Now()
	case time.Since(since) >= nodeGrace:
		c.setCondition(node, corev1.NodeReady, corev1.ConditionUnknown)
	}
}

func (c *Cluster) setCondition(name string, kind corev1.NodeConditionType, status corev1.ConditionStatus) {
	node := c.node(name)
	if node == nil {
		return
	}
	i := slices.IndexFunc(node.Status.Conditions, func(have corev1.NodeCondition) bool { return have.Type == kind })
	if i >= 0 && node.Status.Conditions[i].Status == status {
		return
	}
	node = node.DeepCopy()
	if i < 0 {
		node.Status.Conditions = append(node.Status.Conditions, corev1.NodeCondition{Type: kind, Status: status})
	} else {
		node.Status.Conditions[i].Status = status
	}
	c.put(nodeKey(name), node)
}

// memberOf returns the one that has both the name and the address in a Node's annotations, or nil.
func (c *Cluster) memberOf(node *corev1.Node) *member {
	for _, m := range c.members {
		if m.name == node.Annotations[memberNameKey] && m.address.String() == node.Annotations[memberAddressKey] {
			return m
		}
	}
	return nil
}

func (c *Cluster) voterStatus(node *corev1.Node) corev1.ConditionStatus {
	if m := c.memberOf(node); m != nil && !m.learner && c.holder.member.linked(m) {
		return corev1.ConditionTrue
	}
	return corev1.ConditionFalse
}

// removeOnRequest takes a Node's member out of etcd, for its annotation or for its deletion.
func (c *Cluster) removeOnRequest(node *corev1.Node) {
	name, deleted := node.Annotations[memberNameKey], node.DeletionTimestamp != nil
	removed, done := node.Annotations[removedKey]
	if !deleted && (node.Annotations[removeKey] != "true" || done && removed == name) {
		return
	}
	if m := c.memberOf(node); m != nil && (deleted || !done) && c.removeMember(c.holder.member, m) != nil {
		return
	}
	if !c.holder.serves() {
		return
	}
	node = node.DeepCopy()
	switch {
	case deleted:
		node.Finalizers = slices.DeleteFunc(node.Finalizers, func(f string) bool { return f == etcdFinalizer })
	// The server has since joined as a new member.
	case done:
		delete(node.Annotations, removeKey)
		delete(node.Annotations, removedKey)
	default:
		node.Annotations[removedKey] = name
	}
	c.put(nodeKey(node.Name), node)
}
