// Package upgrade moves a cluster to another k3s by way of Rancher's
// system-upgrade-controller: it installs one if need be, and gives it two Plans.
package upgrade

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const controllerImage = "rancher/system-upgrade-controller:v0.18.0"

var (
	//go:embed controller.yaml
	controllerText string
	//go:embed plans.yaml
	plansText string
)

// controller is where a controller runs, and as whom.
type controller struct{ Namespace, Account, Image string }

// Start checks an upgrade, and unless it is a dry run takes it as far as it can. It may be called again.
func Start(ctx context.Context, client *kube.Client, members []protocol.Member, u protocol.Upgrade,
) (plan protocol.UpgradePlan, err error) {
	target, err := k3srelease.ParseVersion(u.Version)
	if err != nil {
		return plan, err
	}
	if err := check(members, target); err != nil {
		return plan, err
	}
	c, err := findController(ctx, client)
	if err != nil {
		return plan, err
	}
	if c == (controller{}) {
		c, plan.Installs = controller{"system-upgrade", "system-upgrade", controllerImage}, controllerImage
	}
	plan.Namespace = c.Namespace
	if err := refuseRivals(ctx, client); err != nil || u.DryRun {
		return plan, err
	}
	if plan.Installs != "" {
		if err := apply(ctx, client, controllerText, c, target); err != nil {
			return plan, err
		}
	}
	err = apply(ctx, client, plansText, c, target)
	if apierrors.IsNotFound(err) {
		plan.Waiting, err = "the controller has not defined Plans yet", nil
	}
	return plan, err
}

// check refuses what Kubernetes does not support, and the controller would try all the same.
func check(members []protocol.Member, target k3srelease.Version) error {
	for _, m := range members {
		have, err := k3srelease.ParseVersion(m.K3sVersion)
		switch {
		case m.Role == config.RoleServer && !m.Ready:
			return fmt.Errorf("the server %s is not Ready; "+
				"bring it back, or remove it with `prole-image remove %[1]s`", m.Name)
		case err != nil:
			return fmt.Errorf("%s runs %.40q, which is no release of k3s; upgrade that one by hand",
				m.Name, m.K3sVersion)
		case target.Compare(have) < 0:
			return fmt.Errorf("%s runs %s, and k3s cannot be downgraded; "+
				"to go back, restore a snapshot from before its upgrade", m.Name, have)
		case target.Major != have.Major || target.Minor > have.Minor+1:
			return fmt.Errorf("%s runs %s, and no minor version may be skipped; upgrade to a v%d.%d release first",
				m.Name, have, have.Major, have.Minor+1)
		}
	}
	return nil
}

// findController returns the zero value if the cluster has none.
func findController(ctx context.Context, client *kube.Client) (controller, error) {
	deployments, err := kube.Get[struct {
		Items []struct {
			Metadata metav1.ObjectMeta
			Spec     struct{ Template corev1.PodTemplateSpec }
		}
	}](ctx, client, kube.Ref{APIVersion: "apps/v1", Resource: "deployments"})
	for _, d := range deployments.Items {
		pod := d.Spec.Template.Spec
		for _, c := range pod.Containers {
			if strings.Contains(c.Image, "system-upgrade-controller") {
				return controller{d.Metadata.Namespace, cmp.Or(pod.ServiceAccountName, "default"), c.Image}, nil
			}
		}
	}
	return controller{}, err
}

// refuseRivals keeps two sets of Plans from restarting two servers at once.
func refuseRivals(ctx context.Context, client *kube.Client) error {
	plans, err := kube.Get[struct {
		Items []struct {
			Metadata metav1.ObjectMeta
			Spec     struct{ Upgrade struct{ Image string } }
		}
	}](ctx, client, kube.Ref{APIVersion: "upgrade.cattle.io/v1", Resource: "plans"})
	if apierrors.IsNotFound(err) {
		return nil
	}
	for _, p := range plans.Items {
		m := p.Metadata
		if strings.Contains(p.Spec.Upgrade.Image, "k3s-upgrade") && !strings.HasPrefix(m.Name, "prole-") {
			return fmt.Errorf("the Plan %s/%s upgrades k3s already; change the version there, or delete it",
				m.Namespace, m.Name)
		}
	}
	return err
}

func apply(ctx context.Context, client *kube.Client, text string, c controller, version k3srelease.Version) error {
	// Not text/template, whose reflection keeps the linker from dropping unused methods.
	text = strings.NewReplacer("$NAMESPACE", c.Namespace, "$ACCOUNT", c.Account, "$IMAGE", c.Image,
		"$VERSION", version.String()).Replace(text)
	for document := range strings.SplitSeq(text, "---\n") {
		object, err := yaml.ToJSON([]byte(document))
		if err != nil {
			return err
		}
		var head metav1.PartialObjectMetadata
		if err := json.Unmarshal(object, &head); err != nil {
			return err
		}
		resource := strings.ToLower(head.Kind) + "s"
		ref := kube.Ref{APIVersion: head.APIVersion, Resource: resource, Namespace: head.Namespace, Name: head.Name}
		if err := kube.Apply(ctx, client, ref, json.RawMessage(object)); err != nil {
			return fmt.Errorf("apply the %s %s: %w", head.Kind, head.Name, err)
		}
	}
	return nil
}
