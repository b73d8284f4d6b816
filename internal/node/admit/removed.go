package admit

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/kube"
)

const (
	policyAPI  = "admissionregistration.k8s.io/v1"
	policyName = "prole-removed-nodes"
	// policyDelay covers an API server's next look at its policies, which it takes once a second.
	policyDelay = 2 * time.Second
)

// The objects are text, since the Go types of their API group would add half a megabyte to every node's memory.
const (
	// policyText leaves a kubelet its updates and evictions, by which it runs on and drains until its Node is deleted.
	policyText = `{"apiVersion": "` + policyAPI + `", "kind": "ValidatingAdmissionPolicy",
	"metadata": {"name": "` + policyName + `", "resourceVersion": %q},
	"spec": {
		"matchConstraints": {
			"resourceRules": [{` + creating + `, "resources": ["*/*"]}],
			"excludeResourceRules": [{` + creating + `, "resources": ["pods/eviction"]}]},
		"matchConditions": [{"name": "removed", "expression": %q}],
		"validations": [{"expression": "false", "reason": "Forbidden",
			"message": "this node has been removed, and waits for prole-image approve"}]}}`
	creating    = `"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["*"]`
	bindingText = `{"apiVersion": "` + policyAPI + `", "kind": "ValidatingAdmissionPolicyBinding",
	"metadata": {"name": "` + policyName + `"},
	"spec": {"policyName": "` + policyName + `", "validationActions": ["Deny"]}}`
)

var (
	policyRef        = kube.Ref{APIVersion: policyAPI, Resource: "validatingadmissionpolicies", Name: policyName}
	policyBindingRef = kube.Ref{APIVersion: policyAPI, Resource: "validatingadmissionpolicybindings", Name: policyName}
)

// wasRemoved reports whether the operator has ended a key's membership, under any name.
func wasRemoved(ctx context.Context, client *kube.Client, key string) (bool, error) {
	records, err := nodeRecords(ctx, client)
	for _, rec := range records {
		if rec.Removed && rec.Key == key || slices.Contains(rec.Former, key) {
			return true, nil
		}
	}
	return false, err
}

// RefuseRemoved has the API refuse what the kubelets of removed nodes create, above all their Nodes: Kubernetes
// cannot revoke their certificates. It does nothing before Kubernetes 1.30, which has no such policies.
func RefuseRemoved(ctx context.Context, client *kube.Client) error {
	err := kube.Retry(func() error { return writePolicy(ctx, client) })
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("write the ValidatingAdmissionPolicy %s: %w", policyName, err)
	}
	return nil
}

// letIn takes a name that has been approved again out of the policy.
func letIn(ctx context.Context, client *kube.Client, name string) error {
	_, condition, err := readPolicy(ctx, client)
	if err != nil || !strings.Contains(condition, quotedKubelet(name)) {
		return err
	}
	return RefuseRemoved(ctx, client)
}

// readPolicy returns two empty strings if there is none.
func readPolicy(ctx context.Context, client *kube.Client) (version, condition string, _ error) {
	policy, err := kube.Get[struct {
		Metadata struct{ ResourceVersion string }
		Spec     struct {
			MatchConditions [1]struct{ Expression string }
		}
	}](ctx, client, policyRef)
	if apierrors.IsNotFound(err) {
		err = nil
	}
	return policy.Metadata.ResourceVersion, policy.Spec.MatchConditions[0].Expression, err
}

func quotedKubelet(node string) string { return strconv.Quote("system:node:" + node) }

func writePolicy(ctx context.Context, client *kube.Client) error {
	// It is read before the records, so that its version refuses a list which another server has outdated.
	version, old, err := readPolicy(ctx, client)
	if err != nil {
		return err
	}
	records, err := nodeRecords(ctx, client)
	if err != nil {
		return err
	}
	var users []string
	for _, name := range slices.Sorted(maps.Keys(records)) {
		if records[name].Removed {
			users = append(users, quotedKubelet(name))
		}
	}
	if version == "" && len(users) == 0 {
		return nil
	}
	if err := kube.Apply(ctx, client, policyBindingRef, json.RawMessage(bindingText)); err != nil {
		return err
	}
	condition := "request.userInfo.username in [" + strings.Join(users, ", ") + "]"
	policy := json.RawMessage(fmt.Sprintf(policyText, version, condition))
	switch {
	case condition == old:
		return nil
	case version == "":
		err = kube.Create(ctx, client, policyRef, policy)
	default:
		err = kube.Merge(ctx, client, policyRef, policy)
	}
	if err == nil {
		time.Sleep(policyDelay)
	}
	return err
}
