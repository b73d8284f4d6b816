// Package drain empties a node before it shuts down, with no more rights than
// its kubelet has, and lets pods back afterwards.
package drain

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/prole-image/prole-image/internal/node/kube"
)

// annotation marks a cordon as ours. Its value is the boot that set it.
const annotation = "prole-image/cordoned-in-boot"

const (
	poll = time.Second
	// apiTimeout is how long the API may fail before the drain gives up, as it
	// does when every machine is shut down at once.
	apiTimeout = 15 * time.Second
)

// Node is this machine's Node, in this boot.
type Node struct {
	Client       *kube.Client
	Name, BootID string
	Log          *slog.Logger
	// Rejoined has Uncordon lift a cordon of this boot too, which a backup has kept from a former membership.
	Rejoined bool
}

// Drain cordons the node and evicts the pods that it then has. It returns when those are gone, when ctx
// ends, or when the API does not answer. A replacement that tolerates the cordon is not waited for.
func (n Node) Drain(ctx context.Context) error {
	if err := n.Cordon(ctx); err != nil {
		return err
	}
	var (
		left  []string
		found sets.Set[types.UID]
	)
	for answered := time.Now(); ; {
		var pods []string
		all, err := n.Client.PodsOn(ctx, n.Name)
		if err == nil && found == nil {
			found = sets.New[types.UID]()
			for _, pod := range all {
				found.Insert(pod.UID)
			}
		}
		if err == nil {
			pods, err = n.evict(ctx, slices.DeleteFunc(all, func(pod corev1.Pod) bool { return !found.Has(pod.UID) }))
		}
		switch {
		case err == nil && len(pods) == 0:
			n.Log.Info("drained", "node", n.Name)
			return nil
		case err == nil:
			left, answered = pods, time.Now()
		case time.Since(answered) > apiTimeout:
			return fmt.Errorf("drain %s: %w", n.Name, err)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("the drain's deadline passed with pods left: %s", strings.Join(left, ", "))
		case <-time.After(poll):
		}
	}
}

// Cordon keeps new pods off the node until its next boot.
func (n Node) Cordon(ctx context.Context) error {
	if err := kube.Retry(func() error { return n.cordon(ctx) }); err != nil {
		return fmt.Errorf("cordon %s: %w", n.Name, err)
	}
	return nil
}

// cordon leaves an administrator's cordon unmarked, so that it is never lifted.
func (n Node) cordon(ctx context.Context) error {
	node, err := n.Client.Node(ctx, n.Name)
	if _, ours := node.Annotations[annotation]; err != nil || node.Spec.Unschedulable && !ours {
		return err
	}
	if err := n.patch(ctx, node, &n.BootID); err != nil {
		return err
	}
	n.Log.Info("cordoned", "node", n.Name)
	return nil
}

// Uncordon lifts the cordon that an earlier boot set, once node is Ready.
func (n Node) Uncordon(ctx context.Context, node *corev1.Node) error {
	boot, ours := node.Annotations[annotation]
	if !ours || boot == n.BootID && !n.Rejoined || !kube.Holds(node, corev1.NodeReady) {
		return nil
	}
	// Until the kubelet reports from this boot, Ready may be left over from the last.
	if reported := node.Status.NodeInfo.BootID; reported != "" && reported != n.BootID {
		return nil
	}
	if err := n.patch(ctx, node, nil); err != nil {
		return fmt.Errorf("uncordon %s: %w", n.Name, err)
	}
	n.Log.Info("uncordoned", "node", n.Name)
	return nil
}

// Back reports whether node is Ready in this boot, and has no cordon of ours.
func Back(node *corev1.Node, bootID string) bool {
	_, ours := node.Annotations[annotation]
	reported := node.Status.NodeInfo.BootID
	return !ours && kube.Holds(node, corev1.NodeReady) && (reported == "" || reported == bootID)
}

func (n Node) patch(ctx context.Context, node *corev1.Node, boot *string) error {
	var patch kube.NodePatch
	patch.Metadata.ResourceVersion = node.ResourceVersion
	patch.Metadata.Annotations = map[string]*string{annotation: boot}
	patch.Spec.Unschedulable = new(boot != nil)
	return kube.Merge(ctx, n.Client, kube.NodeRef(n.Name), patch)
}

// evict makes one attempt at each pod that has to go, and names those that are still there.
func (n Node) evict(ctx context.Context, pods []corev1.Pod) (left []string, err error) {
	volumesInUse := slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return hasClaim(pod) && !ended(pod) })
	for _, pod := range pods {
		// A pod that may serve those volumes goes after their users, by eviction or with the machine.
		if stays(pod) || volumesInUse && privileged(pod) && !hasClaim(pod) && pod.DeletionTimestamp == nil {
			continue
		}
		name := pod.Namespace + "/" + pod.Name
		left = append(left, name)
		if pod.DeletionTimestamp != nil {
			continue
		}
		err := n.Client.Evict(ctx, &pod)
		switch {
		case err == nil:
			n.Log.Info("evicted", "pod", name)
		case apierrors.IsTooManyRequests(err), apierrors.IsNotFound(err), apierrors.IsConflict(err):
			// A budget holds it for now, or it has just gone.
		case apierrors.ReasonForError(err) == metav1.StatusReasonUnknown && !apierrors.IsInternalError(err),
			apierrors.IsTimeout(err), apierrors.IsServiceUnavailable(err):
			return nil, err // the API has gone, and each further pod would cost another timeout
		default:
			n.Log.Warn("cannot evict", "pod", name, "error", err)
		}
	}
	return left, nil
}

// stays reports whether eviction is wrong for a pod. One with no controller
// would be lost for good; it is stopped with the machine, and comes back with it.
func stays(pod corev1.Pod) bool {
	owner := metav1.GetControllerOf(&pod)
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	// An evicted pod is waited for until its kubelet has deleted it: a StatefulSet makes no successor before.
	done := ended(pod) && pod.DeletionTimestamp == nil
	return owner == nil || owner.Kind == "DaemonSet" || mirror || done
}

func ended(pod corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func hasClaim(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim != nil })
}

func privileged(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
		return c.SecurityContext != nil && c.SecurityContext.Privileged != nil && *c.SecurityContext.Privileged
	})
}
