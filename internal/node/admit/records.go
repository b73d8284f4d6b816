package admit

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// clusterRecord lists the servers. A seat stays filled when its server dies.
type clusterRecord struct {
	Slots election.Slots `json:"seats"`
	// Leaving is the one server whose removal has begun and not ended.
	Leaving string `json:"leaving,omitempty"`
	// Revoked is the last generation of image credentials that has been ended.
	Revoked int              `json:"revoked,omitempty"`
	History protocol.History `json:"history,omitzero"`
	// RestoreNumber is that of the last restore, once its server has given the seats anew.
	RestoreNumber int64 `json:"era,omitempty"`
	// Adopter is the key of the server that was adopted first, and so made the cluster identity.
	Adopter string `json:"adopter,omitempty"`
	// Logins are the users that have been given a kubeconfig. They are all that ever were only if AllLogins
	// is set, which it is not in a cluster that an older server has founded or written this record of.
	Logins    []string `json:"logins,omitempty"`
	AllLogins bool     `json:"allLogins,omitempty"`
}

// holder is a name with the fingerprint of a node key.
type holder struct{ Name, Key string }

// nodeRecord says whose a name is.
type nodeRecord struct {
	Key  string      `json:"key,omitempty"`
	Role config.Role `json:"role,omitempty"`
	// Granted is when Key last got a token, or was approved.
	Granted time.Time `json:"granted,omitzero"`
	// Removed keeps the name from every key until the operator approves one.
	Removed bool `json:"removed,omitempty"`
	// Former are the keys that have lost this name by the operator's word.
	Former []string `json:"former,omitempty"`
	// Waiting is another key that has asked for the name.
	Waiting *applicant `json:"waiting,omitempty"`
	// LabelsAndTaints are the labels and taints that the Node has from the config, as of the revision Marked.
	LabelsAndTaints *protocol.LabelsAndTaints `json:"marks,omitempty"`
	Marked          int                       `json:"marked,omitempty"`
}

type applicant struct {
	Key  string      `json:"key"`
	Role config.Role `json:"role"`
}

const clusterRecordName = "prole-cluster"

const nodeRecordPrefix = "prole-node."

func nodeRecordName(node string) string { return nodeRecordPrefix + node }

// nodeRecords returns every one, by the node's name.
func (d *Server) nodeRecords(ctx context.Context) (map[string]nodeRecord, error) {
	ref := kube.Ref{APIVersion: "v1", Resource: "configmaps", Namespace: metav1.NamespaceSystem}
	list, err := kube.Get[corev1.ConfigMapList](ctx, d.Client, ref)
	if err != nil {
		return nil, fmt.Errorf("list the nodes' records: %w", err)
	}
	records := map[string]nodeRecord{}
	for _, object := range list.Items {
		if name, ours := strings.CutPrefix(object.Name, nodeRecordPrefix); ours {
			var rec nodeRecord
			if err := json.Unmarshal([]byte(object.Data[recordKey]), &rec); err != nil {
				return nil, fmt.Errorf("read ConfigMap %s: %w", object.Name, err)
			}
			records[name] = rec
		}
	}
	return records, nil
}

// record is a value kept as JSON in a ConfigMap of kube-system, where no node may write.
type record[T any] struct {
	Value  T
	object *corev1.ConfigMap
}

const recordKey = "v1"

// load gives the zero value for a record that does not exist yet.
func load[T any](ctx context.Context, client *kube.Client, name string) (*record[T], error) {
	object, err := client.ConfigMap(ctx, name)
	r := &record[T]{object: object}
	if apierrors.IsNotFound(err) {
		r.object = &corev1.ConfigMap{}
		r.object.Name = name
		return r, nil
	}
	if err == nil {
		err = json.Unmarshal([]byte(object.Data[recordKey]), &r.Value)
	}
	if err != nil {
		return nil, fmt.Errorf("read ConfigMap %s: %w", name, err)
	}
	return r, nil
}

// swap stores the value, unless another server has changed the record since it was loaded.
func (r *record[T]) swap(ctx context.Context, client *kube.Client) error {
	data, err := json.Marshal(r.Value)
	if err != nil || r.object.Data[recordKey] == string(data) {
		return err
	}
	if r.object.Data == nil {
		r.object.Data = map[string]string{}
	}
	r.object.Data[recordKey] = string(data)
	name := r.object.Name
	if err := client.SwapConfigMap(ctx, r.object); err != nil {
		return fmt.Errorf("write ConfigMap %s: %w", name, err)
	}
	return nil
}

// update applies change to a record, anew if another server was quicker, and returns what is stored.
func update[T any](ctx context.Context, client *kube.Client, name string, change func(*T) error) (stored T, err error) {
	err = retry(ctx, func() error {
		r, err := load[T](ctx, client, name)
		if err != nil {
			return err
		}
		if err := change(&r.Value); err != nil {
			return err
		}
		stored = r.Value
		return r.swap(ctx, client)
	})
	return stored, err
}

func (d *Server) cluster(ctx context.Context) (clusterRecord, error) {
	r, err := load[clusterRecord](ctx, d.Client, clusterRecordName)
	if err != nil {
		return clusterRecord{}, err
	}
	return r.Value, nil
}

// retry runs f again for as long as it loses a race, which means that someone else has got on.
func retry(ctx context.Context, f func() error) error {
	for {
		err := f()
		if ctx.Err() != nil || !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
}
