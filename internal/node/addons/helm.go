package addons

import (
	"context"
	"encoding/json"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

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
