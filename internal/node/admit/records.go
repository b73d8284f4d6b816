package admit

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// clusterRecord lists the servers. A slot stays filled when its server dies.
type clusterRecord struct {
	Slots election.Slots `json:"seats"`
	// Leaving is the one server whose removal has begun and not ended.
	Leaving string `json:"leaving,omitempty"`
	// Revoked is the last generation of image credentials that has been ended.
	Revoked int              `json:"revoked,omitempty"`
	History protocol.History `json:"history,omitzero"`
	// RestoreNumber is that of the last restore, once its server has given the slots anew.
	RestoreNumber int64 `json:"era,omitempty"`
	// Adopter is the key of the server that was adopted first, and so made the cluster identity.
	Adopter string `json:"adopter,omitempty"`
	// Logins are the users that have been given a kubeconfig. They are all that ever were only if AllLogins
	// is set, which it is not in a cluster that an older server has initialised or written this record of.
	Logins    []string `json:"logins,omitempty"`
	AllLogins bool     `json:"allLogins,omitempty"`
}

type holder struct{ Name, Key string }

// nodeRecord says whose a name is.
type nodeRecord struct {
	Key  string      `json:"key,omitempty"`
	Role config.Role `json:"role,omitempty"`
	// Granted is when Key last got a token, or was approved.
	Granted time.Time `json:"granted,omitzero"`
	// Removed keeps the name from every key until the operator approves one.
	Removed bool `json:"removed,omitempty"`
	// Former are the keys that have lost this name by the operator's approval.
	Former []string `json:"former,omitempty"`
	// Waiting is another key that has asked for the name.
	Waiting *applicant `json:"waiting,omitempty"`
	// LabelsAndTaints are the labels and taints that the Node has from the config, as of the revision LabelledAt.
	LabelsAndTaints *protocol.LabelsAndTaints `json:"marks,omitempty"`
	LabelledAt      int                       `json:"marked,omitempty"`
	// IDs are the member's protocol.Hardware.
	IDs []string `json:"ids,omitempty"`
}

type applicant struct {
	Key  string      `json:"key"`
	Role config.Role `json:"role"`
}

const (
	clusterRecordName = "prole-cluster"
	nodeRecordPrefix  = "prole-node."
)

func nodeRecordName(node string) string { return nodeRecordPrefix + node }

// nodeRecords returns every one, by the node's name.
func nodeRecords(ctx context.Context, client *kube.Client) (map[string]nodeRecord, error) {
	list, err := kube.Get[corev1.ConfigMapList](ctx, client, kube.System("configmaps", ""))
	if err != nil {
		return nil, fmt.Errorf("list the nodes' records: %w", err)
	}
	records := map[string]nodeRecord{}
	for _, object := range list.Items {
		if name, ours := strings.CutPrefix(object.Name, nodeRecordPrefix); ours {
			var rec nodeRecord
			if err := json.Unmarshal([]byte(object.Data[kube.RecordKey]), &rec); err != nil {
				return nil, fmt.Errorf("read ConfigMap %s: %w", object.Name, err)
			}
			records[name] = rec
		}
	}
	return records, nil
}

func loadCluster(ctx context.Context, client *kube.Client) (clusterRecord, error) {
	r, err := kube.Load[clusterRecord](ctx, client, clusterRecordName)
	if err != nil {
		return clusterRecord{}, err
	}
	return r.Value, nil
}

func updateCluster(ctx context.Context, client *kube.Client, change func(*clusterRecord) error) (clusterRecord, error) {
	return kube.Update(ctx, client, clusterRecordName, change)
}

func loadNode(ctx context.Context, client *kube.Client, name string) (*kube.Record[nodeRecord], error) {
	return kube.Load[nodeRecord](ctx, client, nodeRecordName(name))
}

func bind(ctx context.Context, client *kube.Client, name, key string, role config.Role, at time.Time) error {
	rec, err := loadNode(ctx, client, name)
	if err != nil {
		return err
	}
	former := rec.Value.Former
	if old := rec.Value.Key; old != "" && old != key && !slices.Contains(former, old) {
		former = append(former, old)
	}
	rec.Value = nodeRecord{Key: key, Role: role, Granted: at, Former: former}
	return rec.Swap(ctx)
}
