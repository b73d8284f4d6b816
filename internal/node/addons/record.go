package addons

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	recordName = "prole-addons"
	recordKey  = "v1"
)

// record is the cluster's bundle, the lease and the progress. They share one ConfigMap, which changes
// only by compare-and-swap, so a server that has lost the lease finds that out at its next write.
type record struct {
	// ID is the bundle's, and Chunks are the digests of its pieces.
	ID     string     `json:"id"`
	Chunks []string   `json:"chunks"`
	VIP    netip.Addr `json:"vip,omitzero"`
	// Holder is the server that works. It raises Beat to show that it lives.
	Holder string     `json:"holder,omitempty"`
	Beat   int        `json:"beat,omitempty"`
	Addons []progress `json:"addons"`

	object *corev1.ConfigMap
}

// progress is one add-on's.
type progress struct {
	protocol.Addon
	// Finished counts its steps, and Created the objects of the step after those.
	Finished int `json:"finished"`
	Created  int `json:"created"`
	// Digest is that of its objects. Update is set once `apply` has changed them, so that those which exist are patched.
	Digest string `json:"digest,omitempty"`
	Update bool   `json:"update,omitempty"`
	// Jobs are its charts' from before that change, by their names, until it is ready.
	Jobs map[string]earlierJob `json:"jobs,omitempty"`
}

func noRecord() *record { return &record{object: &corev1.ConfigMap{}} }

func (r *record) find(name string) *progress {
	if i := slices.IndexFunc(r.Addons, func(p progress) bool { return p.Name == name }); i >= 0 {
		return &r.Addons[i]
	}
	return nil
}

func loadRecord(ctx context.Context, client *kube.Client) (*record, error) {
	object, err := client.ConfigMap(ctx, recordName)
	r := &record{object: object}
	if err == nil {
		err = json.Unmarshal([]byte(object.Data[recordKey]), r)
	}
	if err != nil {
		return nil, fmt.Errorf("read ConfigMap %s: %w", recordName, err)
	}
	return r, nil
}

// swap stores a record that has changed, unless another server has changed it too.
func (r *record) swap(ctx context.Context, client *kube.Client) error {
	data, err := json.Marshal(r)
	if err != nil || r.object.Data[recordKey] == string(data) {
		return err
	}
	r.object.Name, r.object.Data = recordName, map[string]string{recordKey: string(data)}
	if err := client.SwapConfigMap(ctx, r.object); err != nil {
		return fmt.Errorf("write ConfigMap %s: %w", recordName, err)
	}
	return nil
}

func (r *record) done() bool {
	return !slices.ContainsFunc(r.Addons, func(p progress) bool { return p.State != protocol.AddonReady })
}

func (r *record) awaits(name string) bool {
	return slices.ContainsFunc(r.Addons, func(p progress) bool { return p.Name == name && p.State != protocol.AddonReady })
}
