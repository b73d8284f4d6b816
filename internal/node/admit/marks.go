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

// mark gives a Node the labels and taints of the revision that its machine has taken, since k3s never removes
// a label and sets taints only once. They are read from the revision, so a node cannot shed one that an administrator has set.
func (d *Server) mark(ctx context.Context, rec *record[nodeRecord], node *corev1.Node, want protocol.CheckInRequest) error {
	if rec.Value.Key == "" {
		return nil
	}
	if rec.Value.LabelsAndTaints == nil {
		rec.Value.LabelsAndTaints = &want.Own
	}
	// Without the file, this is left to a later check-in.
	if r, err := d.Revisions.Read(want.Applied); err == nil && r.Number > rec.Value.Marked {
		marks, err := marksOf(r, want.Match)
		if err != nil {
			return err
		}
		if err := kube.Merge(ctx, d.Client, nodeRef(node.Name), remark(node, *rec.Value.LabelsAndTaints, marks)); err != nil {
			return err
		}
		rec.Value.LabelsAndTaints, rec.Value.Marked = &marks, r.Number
	}
	return rec.swap(ctx, d.Client)
}

func marksOf(r revision.Revision, match string) (marks protocol.LabelsAndTaints, _ error) {
	cfg, err := r.Config.Open(func(source string) string { return source })
	if err != nil {
		return marks, err
	}
	if i := slices.IndexFunc(cfg.Nodes, func(n config.Node) bool { return n.Match == match }); i >= 0 {
		marks = protocol.LabelsAndTaints{Labels: cfg.Nodes[i].Labels, Taints: cfg.Nodes[i].Taints}
	}
	return marks, nil
}

type marksPatch struct {
	Metadata struct {
		// ResourceVersion is there because the list of taints is replaced whole.
		ResourceVersion string             `json:"resourceVersion"`
		Labels          map[string]*string `json:"labels"`
	} `json:"metadata"`
	Spec struct {
		Taints []corev1.Taint `json:"taints"`
	} `json:"spec"`
}

// remark changes only what differs between was and is.
func remark(node *corev1.Node, was, is protocol.LabelsAndTaints) (patch marksPatch) {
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
	patch.Spec.Taints = slices.Clone(node.Spec.Taints)
	for _, text := range slices.Concat(was.Taints, is.Taints) {
		if comes := slices.Contains(is.Taints, text); !comes || !slices.Contains(was.Taints, text) {
			pair, effect, _ := strings.Cut(text, ":")
			key, value, _ := strings.Cut(pair, "=")
			taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
			patch.Spec.Taints = slices.DeleteFunc(patch.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) })
			if comes {
				patch.Spec.Taints = append(patch.Spec.Taints, taint)
			}
		}
	}
	return patch
}
