package addons

import (
	"context"
	"encoding/json"
	"errors"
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

// earlierJob is a chart's Job from before `apply`, and the digest of what the chart then was. k3s's Helm
// controller replaces a Job some time after that changes, under the same name, and not at all if it stays.
type earlierJob struct {
	UID    types.UID `json:"uid"`
	Inputs string    `json:"inputs"`
}

// noteJobs comes before a step changes anything. A Job that has been noted keeps its note, so this can run twice.
func (p *progress) noteJobs(ctx context.Context, client *kube.Client, waits []addonfile.Wait) error {
	for _, w := range waits {
		if w.Cause.Kind != "HelmChart" {
			continue
		}
		job, err := find[observed](ctx, client, w.Ref)
		if err != nil {
			return err
		}
		if job == nil || job.Metadata.UID == p.Jobs[w.String()].UID {
			continue
		}
		inputs, err := chartInputs(ctx, client, w.Cause)
		if err != nil {
			return err
		}
		if p.Jobs == nil {
			p.Jobs = map[string]earlierJob{}
		}
		p.Jobs[w.String()] = earlierJob{job.Metadata.UID, inputs}
	}
	return nil
}

// isOutdated reports whether o is a Job that the Helm controller has yet to replace.
func (p *progress) isOutdated(ctx context.Context, client *kube.Client, w addonfile.Wait, o *observed) (bool, error) {
	earlier, noted := p.Jobs[w.String()]
	if !noted || o == nil || o.Metadata.UID != earlier.UID {
		return false, nil
	}
	inputs, err := chartInputs(ctx, client, w.Cause)
	return inputs != earlier.Inputs, err
}

// chartInputs is a digest of the specs of a HelmChart and its HelmChartConfig, and of the values in their Secrets.
func chartInputs(ctx context.Context, client *kube.Client, chart addonfile.Ref) (string, error) {
	var inputs []byte
	for _, chart.Kind = range []string{"HelmChart", "HelmChartConfig"} {
		o, err := find[struct{ Spec json.RawMessage }](ctx, client, chart)
		if err != nil && !errors.Is(err, kube.ErrNoKind) {
			return "", err
		}
		var spec struct {
			ValuesSecrets []struct {
				Name          string
				Keys          []string
				IgnoreUpdates bool
			}
		}
		if o == nil || json.Unmarshal(o.Spec, &spec) != nil {
			continue
		}
		inputs = append(inputs, o.Spec...)
		for _, from := range spec.ValuesSecrets {
			ref := addonfile.Ref{APIVersion: "v1", Kind: "Secret", Namespace: chart.Namespace, Name: from.Name}
			secret, err := find[corev1.Secret](ctx, client, ref)
			if err != nil {
				return "", err
			}
			for i := 0; secret != nil && !from.IgnoreUpdates && i < len(from.Keys); i++ {
				inputs = append(inputs, digest(secret.Data[from.Keys[i]])...)
			}
		}
	}
	return digest(inputs), nil
}
