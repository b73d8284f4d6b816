package addons

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// observed is what a wait needs of an object of any kind.
type observed struct {
	Metadata struct {
		Namespace  string
		UID        types.UID
		Generation int64
	}
	Spec   struct{ Selector metav1.LabelSelector }
	Status struct {
		Conditions         []condition
		ObservedGeneration int64
		// These count the pods of a Deployment, and of a DaemonSet.
		Replicas, UpdatedReplicas                                       int
		NumberAvailable, CurrentNumberScheduled, UpdatedNumberScheduled int
	}
}

type condition struct {
	addonfile.Condition
	Reason, Message    string
	ObservedGeneration int64
}

// says is the condition's own account, ready to be appended.
func (c condition) says() string {
	if text := strings.Trim(c.Reason+": "+c.Message, ": "); text != "" {
		return " (" + text + ")"
	}
	return ""
}

// find returns nil for an object that is not there.
func find[T any](ctx context.Context, client *kube.Client, r addonfile.Ref) (*T, error) {
	ref, err := locate(ctx, client, r)
	var o T
	if err == nil {
		o, err = kube.Get[T](ctx, client, ref)
	}
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return &o, err
}

// awaitAll returns the first failure, or else the first wait that has not ended.
func (p *progress) awaitAll(ctx context.Context, client *kube.Client, waits []addonfile.Wait) (first *obstacle) {
	for _, w := range waits {
		stop := p.await(ctx, client, w)
		if stop != nil && stop.state == protocol.AddonFailed {
			return stop
		}
		if first == nil {
			first = stop
		}
	}
	return first
}

func (p *progress) await(ctx context.Context, client *kube.Client, w addonfile.Wait) *obstacle {
	o, err := find[observed](ctx, client, w.Ref)
	made, madeRef := o, w.Ref
	if err == nil && w.Cause != (addonfile.Ref{}) {
		madeRef = w.Cause
		made, err = find[observed](ctx, client, w.Cause)
	}
	outdated := false
	if err == nil {
		outdated, err = p.isOutdated(ctx, client, w, o)
	}
	switch {
	case err != nil:
		return waiting("the %s cannot be read: %v", w.Ref, err)
	case made == nil, o != nil && o.has(w.Until) && !outdated && !o.lags(w.Until, made):
		return nil
	}
	if stop := made.failure(madeRef, w.Failed); stop != nil {
		return stop
	}
	if o == nil {
		return waiting("the %s has not appeared yet", w.Ref)
	}
	if outdated {
		return waiting("the %s is from before the change, and has not been replaced yet", w.Ref)
	}
	if stop := o.failure(w.Ref, w.Failed); stop != nil {
		return stop
	}
	if stop := o.podFailure(ctx, client); stop != nil {
		return stop
	}
	if o.has(w.Until) {
		return waiting("the %s has not rolled out its latest change yet", w.Ref)
	}
	return waiting("the %s is not %s yet%s", w.Ref, w.Until, o.condition(w.Until).says())
}

func (o *observed) condition(kind string) condition {
	if i := slices.IndexFunc(o.Status.Conditions, func(c condition) bool { return c.Type == kind }); i >= 0 {
		return o.Status.Conditions[i]
	}
	return condition{}
}

func (o *observed) has(kind string) bool {
	return o.condition(kind).Status == "True" || kind == "Available" && o.Status.NumberAvailable > 0
}

// lags reports whether a condition may still be that of an earlier spec of made, which is o or its cause.
// A workload stays available by its old pods for as long as the new ones do not start.
func (o *observed) lags(kind string, made *observed) bool {
	before := func(observed, generation int64) bool { return 0 < observed && observed < generation }
	s := o.Status
	return before(s.ObservedGeneration, o.Metadata.Generation) ||
		before(o.condition(kind).ObservedGeneration, made.Metadata.Generation) ||
		s.UpdatedReplicas < s.Replicas || s.UpdatedNumberScheduled < s.CurrentNumberScheduled
}

func (o *observed) failure(r addonfile.Ref, signs []addonfile.Condition) *obstacle {
	for _, sign := range signs {
		if c := o.condition(sign.Type); c.Condition == sign {
			return failed("the %s has %s=%s%s", r, c.Type, c.Status, c.says())
		}
	}
	return nil
}

// stuck are the reasons for which a container does not start without help.
var stuck = []string{
	"ErrImagePull", "ImagePullBackOff", "InvalidImageName",
	"CrashLoopBackOff", "CreateContainerConfigError", "CreateContainerError",
}

// podFailure looks at a workload's pods, since its own conditions do not tell of a missing image or a crash.
func (o *observed) podFailure(ctx context.Context, client *kube.Client) *obstacle {
	if len(o.Spec.Selector.MatchLabels) == 0 {
		return nil
	}
	type pod struct {
		Metadata struct{ Name string }
		Status   struct{ InitContainerStatuses, ContainerStatuses []corev1.ContainerStatus }
	}
	selector := labels.FormatLabels(o.Spec.Selector.MatchLabels)
	ref := kube.Ref{APIVersion: "v1", Resource: "pods", Namespace: o.Metadata.Namespace, Selector: selector}
	pods, _ := kube.Get[struct{ Items []pod }](ctx, client, ref) // without them, the workload's own account stands
	for _, p := range pods.Items {
		for _, c := range slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses) {
			if w := c.State.Waiting; w != nil && slices.Contains(stuck, w.Reason) {
				why := condition{Reason: w.Reason, Message: w.Message}
				return failed("the Pod %s/%s does not start%s", o.Metadata.Namespace, p.Metadata.Name, why.says())
			}
		}
	}
	return nil
}
