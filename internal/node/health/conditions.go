//go:build linux

package health

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// prefix begins each of our conditions. Kubernetes taints and evicts only for types of its own.
	prefix = "Prole"
	// summary is always there, so that monitoring can tell a healthy node from one that does not report.
	summary corev1.NodeConditionType = prefix + "Problem"
	// noProblem is the reason of a condition that is False.
	noProblem = "NoProblem"

	// driftAfter outlasts an apply to a few nodes, and the time until the next check-in.
	driftAfter = 10 * time.Minute
	retryAfter = time.Minute
	maxMessage = 1000
)

// conditions writes to the node's own Node, which a kubelet's rights allow.
type conditions struct {
	host     host.Host
	drifting time.Time
	// failed is the time of the last write, if that has failed.
	failed time.Time
}

// keep adds to found what the operator's computer otherwise would.
func (c *conditions) keep(ctx context.Context, now *api.Snapshot, found findings) {
	drift := now.Versions.Drift(now.Wanted)
	switch {
	case len(drift) == 0:
		c.drifting = time.Time{}
	case c.drifting.IsZero():
		c.drifting = c.host.Monotonic()
	case c.host.Due(c.drifting, driftAfter):
		found = slices.Concat(found, drift)
	}
	for _, warning := range now.Status.Warnings {
		found = append(found, protocol.Finding{Problem: warning})
	}
	if now.Status.State == protocol.StateBlocked {
		found = append(found, protocol.Finding{Problem: *now.Status.Reason})
	}
	if now.Node == nil || !c.host.Due(c.failed, retryAfter) {
		return
	}
	err := c.write(ctx, now.Client, now.Node, found)
	if err != nil && c.failed.IsZero() && ctx.Err() == nil {
		c.host.Log.Warn("cannot put the findings on the Node", "error", err)
	}
	c.failed = time.Time{}
	if err != nil {
		c.failed = c.host.Monotonic()
	}
}

// write makes no request while node, as the last pass has read it, has the findings already.
func (c *conditions) write(ctx context.Context, client *kube.Client, node *corev1.Node, found findings) error {
	now := metav1.NewTime(c.host.Now())
	if len(changes(node, found, now)) == 0 {
		return nil
	}
	node, err := client.Node(ctx, node.Name) // that pass may have come before our last write
	if err != nil {
		return err
	}
	changed := changes(node, found, now)
	if len(changed) == 0 {
		return nil
	}
	if err := client.SetConditions(ctx, node.Name, changed); err != nil {
		return err
	}
	for _, condition := range changed {
		if condition.Type == summary || condition.Status == kube.Condition(node, condition.Type) {
			continue
		}
		events := kube.Ref{APIVersion: "v1", Resource: "events", Namespace: metav1.NamespaceDefault}
		if err := kube.Create(ctx, client, events, event(node, condition)); err != nil {
			return err
		}
	}
	return nil
}

// camel makes UnderVoltage of under-voltage.
func camel(code reason.Code) (name string) {
	for word := range strings.FieldsFuncSeq(string(code), func(r rune) bool { return r == '-' }) {
		name += strings.ToUpper(word[:1]) + word[1:]
	}
	return name
}

type byType map[corev1.NodeConditionType]corev1.NodeCondition

// wanted has a condition for each code, and the summary.
func wanted(node string, found findings) byType {
	byCode := map[reason.Code]findings{}
	for _, f := range found {
		byCode[f.Code] = append(byCode[f.Code], f)
	}
	status := func(of findings) corev1.ConditionStatus {
		if slices.ContainsFunc(of, func(f protocol.Finding) bool { return !f.Unknown }) {
			return corev1.ConditionTrue
		}
		return corev1.ConditionUnknown
	}
	all := byType{summary: {Status: corev1.ConditionFalse, Reason: noProblem}}
	var codes []string
	for _, code := range slices.Sorted(maps.Keys(byCode)) {
		var messages []string
		for _, f := range byCode[code] {
			messages = append(messages, f.Message)
		}
		text := fmt.Sprintf("%.*s Next: %s", maxMessage, strings.Join(slices.Compact(messages), " "),
			strings.ReplaceAll(byCode[code][0].Next, " NODE", " "+node))
		// JSON would change what is not UTF-8, and the message would then never be the same as the Node's.
		all[corev1.NodeConditionType(prefix+camel(code))] = corev1.NodeCondition{
			Status: status(byCode[code]), Reason: camel(code), Message: strings.ToValidUTF8(text, "?"),
		}
		if slices.ContainsFunc(byCode[code], protocol.Finding.Counts) {
			codes = append(codes, string(code))
		}
	}
	if len(codes) > 0 {
		text := strings.Join(codes, ", ")
		all[summary] = corev1.NodeCondition{Status: status(found), Reason: "Findings", Message: text}
	}
	for kind, condition := range all {
		condition.Type = kind
		all[kind] = condition
	}
	return all
}

// changes are the conditions that the Node lacks or has otherwise. One whose cause has ended becomes False.
func changes(node *corev1.Node, found findings, now metav1.Time) (changed []corev1.NodeCondition) {
	want, have := wanted(node.Name, found), byType{}
	for _, old := range node.Status.Conditions {
		have[old.Type] = old
		// The reason tells ours from another program's that has the same prefix.
		if _, lasts := want[old.Type]; !lasts && string(old.Type) == prefix+old.Reason {
			want[old.Type] = corev1.NodeCondition{Type: old.Type, Status: corev1.ConditionFalse, Reason: noProblem}
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(want)) {
		next, old := want[kind], have[kind]
		if next.Status == corev1.ConditionFalse {
			next.Message = "Nothing is wrong." // a patch cannot make it empty
		}
		next.LastHeartbeatTime, next.LastTransitionTime = now, now
		if next.Status == old.Status {
			next.LastTransitionTime = old.LastTransitionTime
		}
		if next.Status != old.Status || next.Message != old.Message {
			changed = append(changed, next)
		}
	}
	return changed
}

// event tells that a condition has begun or ended.
func event(node *corev1.Node, condition corev1.NodeCondition) corev1.Event {
	at, name := condition.LastTransitionTime, strings.TrimPrefix(string(condition.Type), prefix)
	id := fmt.Sprintf("%s.%s.%x", node.Name, strings.ToLower(name), at.UnixNano())
	e := corev1.Event{
		TypeMeta:       metav1.TypeMeta{APIVersion: "v1", Kind: "Event"},
		ObjectMeta:     metav1.ObjectMeta{Name: id},
		InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID},
		Source:         corev1.EventSource{Component: "prole-firstboot", Host: node.Name},
		Type:           corev1.EventTypeWarning, Reason: name, Message: condition.Message,
		FirstTimestamp: at, LastTimestamp: at, Count: 1,
	}
	switch condition.Status {
	case corev1.ConditionUnknown:
		e.Reason += "Unknown"
	case corev1.ConditionFalse:
		e.Type, e.Reason, e.Message = corev1.EventTypeNormal, name+"Ended", "The finding has ended."
	}
	return e
}
