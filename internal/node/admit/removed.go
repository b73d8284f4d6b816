package admit

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	admission "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
)

const (
	policyName = "prole-removed-nodes"
	// policyDelay covers an API server's next look at its policies, which it takes once a second.
	policyDelay = 2 * time.Second
)

var (
	policyAPI        = admission.SchemeGroupVersion.String()
	policyRef        = kube.Ref{APIVersion: policyAPI, Resource: "validatingadmissionpolicies", Name: policyName}
	policyBindingRef = kube.Ref{APIVersion: policyAPI, Resource: "validatingadmissionpolicybindings", Name: policyName}
)

// wasRemoved reports whether the operator has ended a key's membership, under any name.
func (d *Server) wasRemoved(ctx context.Context, key string) (bool, error) {
	records, err := d.nodeRecords(ctx)
	for _, rec := range records {
		if rec.Removed && rec.Key == key || slices.Contains(rec.Former, key) {
			return true, nil
		}
	}
	return false, err
}

// RefuseRemoved has the API refuse what the kubelets of removed nodes create, above all their Nodes: Kubernetes
// cannot revoke their certificates. It does nothing before Kubernetes 1.30, which has no such policies.
func (d *Server) RefuseRemoved(ctx context.Context) error {
	err := retry(ctx, func() error { return d.writePolicy(ctx) })
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("write the ValidatingAdmissionPolicy %s: %w", policyName, err)
	}
	return nil
}

// letIn takes a name that has been approved again out of the policy.
func (d *Server) letIn(ctx context.Context, name string) error {
	policy, err := d.policy(ctx)
	if err != nil || !strings.Contains(conditionOf(policy), quotedKubelet(name)) {
		return err
	}
	return d.RefuseRemoved(ctx)
}

// policy is zero if there is none.
func (d *Server) policy(ctx context.Context) (admission.ValidatingAdmissionPolicy, error) {
	policy, err := kube.Get[admission.ValidatingAdmissionPolicy](ctx, d.Client, policyRef)
	if apierrors.IsNotFound(err) {
		err = nil
	}
	return policy, err
}

func conditionOf(policy admission.ValidatingAdmissionPolicy) string {
	if len(policy.Spec.MatchConditions) == 0 {
		return ""
	}
	return policy.Spec.MatchConditions[0].Expression
}

func quotedKubelet(node string) string { return strconv.Quote("system:node:" + node) }

func (d *Server) writePolicy(ctx context.Context) error {
	// It is read before the records, so that its version refuses a list which another server has outdated.
	old, err := d.policy(ctx)
	if err != nil {
		return err
	}
	records, err := d.nodeRecords(ctx)
	if err != nil {
		return err
	}
	var users []string
	for _, name := range slices.Sorted(maps.Keys(records)) {
		if records[name].Removed {
			users = append(users, quotedKubelet(name))
		}
	}
	if old.Name == "" && len(users) == 0 {
		return nil
	}
	if err := kube.Apply(ctx, d.Client, policyBindingRef, admission.ValidatingAdmissionPolicyBinding{
		TypeMeta:   metav1.TypeMeta{APIVersion: policyAPI, Kind: "ValidatingAdmissionPolicyBinding"},
		ObjectMeta: metav1.ObjectMeta{Name: policyName},
		Spec: admission.ValidatingAdmissionPolicyBindingSpec{
			PolicyName: policyName, ValidationActions: []admission.ValidationAction{admission.Deny},
		},
	}); err != nil {
		return err
	}
	policy := policyAgainst(users)
	policy.ResourceVersion = old.ResourceVersion
	switch {
	case conditionOf(policy) == conditionOf(old):
		return nil
	case old.Name == "":
		err = kube.Create(ctx, d.Client, policyRef, policy)
	default:
		err = kube.Merge(ctx, d.Client, policyRef, policy)
	}
	if err == nil {
		time.Sleep(policyDelay)
	}
	return err
}

// policyAgainst leaves a kubelet its updates and evictions, by which it runs on and drains until its Node is deleted.
func policyAgainst(quotedUsers []string) admission.ValidatingAdmissionPolicy {
	creating := func(resource string) []admission.NamedRuleWithOperations {
		return []admission.NamedRuleWithOperations{{RuleWithOperations: admission.RuleWithOperations{
			Operations: []admission.OperationType{admission.Create},
			Rule:       admission.Rule{APIGroups: []string{"*"}, APIVersions: []string{"*"}, Resources: []string{resource}},
		}}}
	}
	return admission.ValidatingAdmissionPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: policyAPI, Kind: "ValidatingAdmissionPolicy"},
		ObjectMeta: metav1.ObjectMeta{Name: policyName},
		Spec: admission.ValidatingAdmissionPolicySpec{
			MatchConstraints: &admission.MatchResources{
				ResourceRules: creating("*/*"), ExcludeResourceRules: creating("pods/eviction"),
			},
			MatchConditions: []admission.MatchCondition{{
				Name: "removed", Expression: "request.userInfo.username in [" + strings.Join(quotedUsers, ", ") + "]",
			}},
			Validations: []admission.Validation{{
				Expression: "false", Reason: new(metav1.StatusReasonForbidden),
				Message: "this node has been removed, and waits for prole-image approve",
			}},
		},
	}
}
