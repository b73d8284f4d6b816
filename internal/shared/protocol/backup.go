package protocol

import (
	"fmt"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// The calls of `backup` and `restore`. The bytes of both are as package backup writes them.
var (
	TakeBackup = Stream[None]{"/v1/backup", operators}
	Restore    = Upload[Restoring, None]{"/v1/restore"}
)

// Restoring goes before a backup that is to be restored.
type Restoring struct {
	Restored Restored `json:"restored"`
	// Handover is set where the cluster key has been replaced since the backup.
	Handover         *trust.Handover `json:"handover,omitempty"`
	RevokedOperators []string        `json:"revokedOperators,omitempty"`
	// Revoked is the last generation of images that has been ended.
	Revoked int `json:"revoked,omitempty"`
}

// Restored is an operator's word that a cluster has been restored, so that the servers of an earlier RestoreNumber must join it anew.
type Restored struct {
	RestoreNumber int64           `json:"era"`
	Signature     trust.Signature `json:"signature"`
}

func eraText(clusterID string, era int64) []byte { return fmt.Append(nil, clusterID, " ", era) }

// SignRestored gives that word.
func SignRestored(operator *trust.Credential, clusterID string, era int64) Restored {
	return Restored{era, operator.Sign(trust.ForRestore, eraText(clusterID, era))}
}

// Signer returns the operator who has given it for the cluster of a member.
func (r *Restored) Signer(member *trust.Credential) (trust.Holder, error) {
	return member.Signer(trust.ForRestore, eraText(member.ClusterID, r.RestoreNumber), r.Signature)
}

// Number is the era, which is 0 for a cluster that has never been restored.
func (r *Restored) Number() int64 {
	if r == nil {
		return 0
	}
	return r.RestoreNumber
}
