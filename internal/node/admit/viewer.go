package admit

import (
	"context"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
)

const (
	viewerRole = "prole:viewer"
	// partOfView marks the roles that make up Kubernetes's own `view`. Add-ons put it on those for their resources.
	partOfView = "rbac.authorization.k8s.io/aggregate-to-view"
)

// beyondView is what `view` lacks, since that is meant for one namespace.
var beyondView = []rbacv1.PolicyRule{
	looking("", "nodes", "persistentvolumes"),
	looking("events.k8s.io", "events"),
	looking("metrics.k8s.io", "nodes", "pods"),
	looking("storage.k8s.io", "storageclasses", "volumeattachments", "csidrivers", "csinodes"),
	looking("networking.k8s.io", "ingressclasses"),
	looking("scheduling.k8s.io", "priorityclasses"),
	looking("node.k8s.io", "runtimeclasses"),
	looking("coordination.k8s.io", "leases"),
	looking("apiextensions.k8s.io", "customresourcedefinitions"),
	looking("apiregistration.k8s.io", "apiservices"),
}

func looking(group string, resources ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{"get", "list", "watch"}, APIGroups: []string{group}, Resources: resources}
}

// applyViewerRole copies the rules rather than bind `view`, which has the ConfigMaps, and which any chart can widen.
func applyViewerRole(ctx context.Context, client *kube.Client) error {
	ref := kube.Ref{APIVersion: rbacv1.SchemeGroupVersion.String(), Resource: "clusterroles"}
	roles, err := kube.Get[rbacv1.ClusterRoleList](ctx, client, ref)
	if err != nil {
		return fmt.Errorf("list the ClusterRoles: %w", err)
	}
	ref.Name = viewerRole
	if err := kube.Apply(ctx, client, ref, rbacv1.ClusterRole{
		TypeMeta:   metav1.TypeMeta{APIVersion: ref.APIVersion, Kind: "ClusterRole"},
		ObjectMeta: metav1.ObjectMeta{Name: viewerRole}, Rules: viewerRules(roles.Items),
	}); err != nil {
		return fmt.Errorf("write the ClusterRole %s: %w", viewerRole, err)
	}
	return nil
}

func viewerRules(roles []rbacv1.ClusterRole) []rbacv1.PolicyRule {
	rules := slices.Clone(beyondView)
	for _, role := range roles {
		for _, rule := range role.Rules {
			lists := slices.Contains(rule.Verbs, "list") || slices.Contains(rule.Verbs, rbacv1.VerbAll)
			if role.Labels[partOfView] != "true" || !lists || len(rule.ResourceNames) > 0 {
				continue
			}
			for _, group := range rule.APIGroups {
				closed := func(resource string) bool { return leadsToSecrets(group, resource) }
				if open := slices.DeleteFunc(slices.Clone(rule.Resources), closed); len(open) > 0 {
					rules = append(rules, looking(group, open...))
				}
			}
		}
	}
	return rules
}

func leadsToSecrets(group, resource string) bool {
	// A mere get of exec, attach, portforward or proxy opens a connection.
	if _, sub, ok := strings.Cut(resource, "/"); ok && !slices.Contains([]string{"log", "status", "scale"}, sub) {
		return true
	}
	switch group {
	case "":
		// k3s and many charts keep passwords in ConfigMaps. nodes/log is all of /var/log.
		return slices.Contains([]string{"secrets", "configmaps", "nodes/log"}, resource) ||
			strings.HasPrefix(resource, rbacv1.ResourceAll)
	case rbacv1.APIGroupAll, "helm.cattle.io", "k3s.cattle.io", "helm.toolkit.fluxcd.io":
		return true // these hold charts' values, and a hash of the server token
	}
	return false
}
