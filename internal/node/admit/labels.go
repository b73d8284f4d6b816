package admit

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// applyLabels gives a Node the labels and taints of the revision that its machine has taken, since k3s never removes
// a label and sets taints only once. They come from the revision, so a node cannot shed one that an administrator set.
func (s *Server) applyLabels(ctx context.Context, rec *kube.Record[nodeRecord], node *corev1.Node,
	want protocol.CheckInRequest,
) error {
	if rec.Value.Key == "" {
		return nil
	}
	if rec.Value.LabelsAndTaints == nil {
		rec.Value.LabelsAndTaints = &want.Own
	}
	// Without the file, this is left to a later check-in.
	if r, err := s.Revisions.Read(want.Applied); err == nil && r.Number > rec.Value.LabelledAt {
		wanted, err := labelsOf(r, want.Match)
		if err != nil {
			return err
		}
		patch := diffLabels(node, *rec.Value.LabelsAndTaints, wanted)
		if err := kube.Merge(ctx, s.Client, kube.NodeRef(node.Name), patch); err != nil {
			return err
		}
		rec.Value.LabelsAndTaints, rec.Value.LabelledAt = &wanted, r.Number
	}
	return rec.Swap(ctx)
}

func labelsOf(r revision.Revision, match string) (wanted protocol.LabelsAndTaints, _ error) {
	cfg, err := r.Config.Open(func(source string) string { return source })
	if err != nil {
		return wanted, err
	}
	if i := slices.IndexFunc(cfg.Nodes, func(n config.Node) bool { return n.Match == match }); i >= 0 {
		wanted = protocol.LabelsAndTaints{Labels: cfg.Nodes[i].Labels, Taints: cfg.Nodes[i].Taints}
	}
	return wanted, nil
}

type labelsPatch struct {
	Metadata struct {
		// ResourceVersion is there because the list of taints is replaced whole.
		ResourceVersion string             `json:"resourceVersion"`
		Labels          map[string]*string `json:"labels"`
	} `json:"metadata"`
	Spec struct {
		Taints []corev1.Taint `json:"taints"`
	} `json:"spec"`
}

// diffLabels changes only what differs between was and is.
func diffLabels(node *corev1.Node, was, is protocol.LabelsAndTaints) (patch labelsPatch) {
	patch.Metadata.ResourceVersion, patch.Metadata.Labels = node.ResourceVersion, map[string]*string{}
	for key := range was.Labels {
		if _, stays := is.Labels[key]; !stays {
			patch.Metadata.Labels[key] = nil
		}
	}
	for key, value := range is.Labels {
		if old, had := was.Labels[key]; !had || old != value {
			patch.Metadata.Labels[key] = &value
		}
	}
	taints := slices.Clone(node.Spec.Taints)
	for _, text := range slices.Concat(was.Taints, is.Taints) {
		if comes := slices.Contains(is.Taints, text); !comes || !slices.Contains(was.Taints, text) {
			pair, effect, _ := strings.Cut(text, ":")
			key, value, _ := strings.Cut(pair, "=")
			taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
			taints = slices.DeleteFunc(taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) })
			if comes {
				taints = append(taints, taint)
			}
		}
	}
	patch.Spec.Taints = taints
	return patch
}
