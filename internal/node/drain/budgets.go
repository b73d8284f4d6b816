package drain

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The fields that Budgets needs. The whole types would cost a server megabytes.
type (
	list[T any] struct{ Items []T }
	budget      struct {
		Metadata struct{ Namespace string }
		Spec     struct{ Selector *metav1.LabelSelector }
		Status   struct{ DisruptionsAllowed int }
	}
	placedPod struct {
		Spec   struct{ NodeName string }
		Status struct{ Phase corev1.PodPhase }
	}
)

// Budgets lists the cluster's disruption budgets, with where their pods run. It needs a server's rights.
func Budgets(ctx context.Context, client *kube.Client) (all []protocol.Budget, _ error) {
	budgets, err := kube.Get[list[budget]](ctx, client,
		kube.Ref{APIVersion: "policy/v1", Resource: "poddisruptionbudgets"})
	if err != nil {
		return nil, err
	}
	for _, b := range budgets.Items {
		if b.Spec.Selector == nil {
			continue // it is for no pod, while an empty one is for all of its namespace
		}
		selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector)
		if err != nil {
			return nil, err
		}
		pods, err := kube.Get[list[placedPod]](ctx, client, kube.Ref{
			APIVersion: "v1", Resource: "pods", Namespace: b.Metadata.Namespace, Selector: selector.String(),
		})
		if err != nil {
			return nil, err
		}
		counts := map[string]int{}
		for _, pod := range pods.Items {
			if phase := pod.Status.Phase; phase != corev1.PodSucceeded && phase != corev1.PodFailed {
				counts[pod.Spec.NodeName]++
			}
		}
		all = append(all, protocol.Budget{Allowed: b.Status.DisruptionsAllowed, Pods: counts})
	}
	return all, nil
}
