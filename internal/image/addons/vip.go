package addons

import (
	"context"
	"net/netip"
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const (
	kubeVIP = "kube-vip"
	apiPort = "6443"
)

// vip comes first, and nothing waits for it: it runs on the host's network, and Calico may need it.
func (r *renderer) vip(context.Context) ([]addonfile.Addon, error) {
	v := r.cfg.Addons.VIP
	if v == nil {
		return nil, nil
	}
	daemons := withSpec(refTo("apps/v1", "DaemonSet", metav1.NamespaceSystem, kubeVIP), vipDaemons(v))
	s := step(kubeVIP, append(vipRights(), daemons)...)
	s.Waits = []addonfile.Wait{{Ref: daemons.Ref, Until: "Available"}}
	return []addonfile.Addon{addon("vip", s)}, nil
}

// vipRights are what kube-vip needs for the control plane alone: its election, and the nodes.
func vipRights() []addonfile.Object {
	account := refTo("v1", rbacv1.ServiceAccountKind, metav1.NamespaceSystem, kubeVIP)
	grant := func(kind, namespace, group, resource string, verbs ...string) []addonfile.Object {
		rules := []rbacv1.PolicyRule{{APIGroups: []string{group}, Resources: []string{resource}, Verbs: verbs}}
		role := refTo(rbacv1.SchemeGroupVersion.String(), kind, namespace, kubeVIP)
		binding := role
		binding.Kind += "Binding"
		return []addonfile.Object{
			object(role, rbacv1.Role{TypeMeta: typeOf(role), ObjectMeta: metaOf(role), Rules: rules}),
			object(binding, rbacv1.RoleBinding{TypeMeta: typeOf(binding), ObjectMeta: metaOf(binding),
				RoleRef:  rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: kind, Name: kubeVIP},
				Subjects: []rbacv1.Subject{{Kind: account.Kind, Namespace: account.Namespace, Name: account.Name}}}),
		}
	}
	return slices.Concat([]addonfile.Object{object(account, headOf(account))},
		grant("Role", account.Namespace, "coordination.k8s.io", "leases", "get", "list", "watch", "create", "update"),
		grant("ClusterRole", "", "", "nodes", "get", "list", "watch", "update", "patch"))
}

func vipDaemons(v *config.VIP) appsv1.DaemonSetSpec {
	nodeName := &corev1.ObjectFieldSelector{FieldPath: "spec.nodeName"}
	env := []corev1.EnvVar{
		{Name: "address", Value: v.Address},
		{Name: "port", Value: apiPort},
		// A node never takes an address with a full-length prefix for its own.
		{Name: "vip_subnet", Value: strconv.Itoa(netip.MustParseAddr(v.Address).BitLen())},
		{Name: "vip_arp", Value: "true"},
		{Name: "cp_enable", Value: "true"},
		{Name: "cp_namespace", Value: metav1.NamespaceSystem},
		{Name: "vip_leaderelection", Value: "true"},
		{Name: "vip_leaseduration", Value: "15"},
		{Name: "vip_renewdeadline", Value: "10"},
		{Name: "vip_retryperiod", Value: "2"},
		{Name: "vip_nodename", ValueFrom: &corev1.EnvVarSource{FieldRef: nodeName}},
		// The API's service may not work before the pod network does, and each server has the API itself.
		{Name: "KUBERNETES_SERVICE_HOST", Value: "127.0.0.1"},
		{Name: "KUBERNETES_SERVICE_PORT", Value: apiPort},
	}
	if v.Interface != "" {
		env = append(env, corev1.EnvVar{Name: "vip_interface", Value: v.Interface})
	}
	rights := &corev1.Capabilities{Add: []corev1.Capability{"NET_ADMIN", "NET_RAW"}}
	labels := map[string]string{"app.kubernetes.io/name": kubeVIP}
	return appsv1.DaemonSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec: corev1.PodSpec{
				HostNetwork: true, ServiceAccountName: kubeVIP, PriorityClassName: "system-node-critical",
				NodeSelector: map[string]string{"node-role.kubernetes.io/control-plane": "true"},
				Tolerations:  []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
				Containers: []corev1.Container{{
					Name: kubeVIP, Image: "ghcr.io/kube-vip/kube-vip:" + v.Version, Args: []string{"manager"}, Env: env,
					SecurityContext: &corev1.SecurityContext{Capabilities: rights},
				}},
			},
		},
	}
}
