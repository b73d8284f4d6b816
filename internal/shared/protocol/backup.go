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

// Restored is an operator's signed record of a restore. Servers with an earlier number must join the cluster anew.
type Restored struct {
	RestoreNumber int64           `json:"era"`
	Signature     trust.Signature `json:"signature"`
}

func restoreText(clusterID string, number int64) []byte {
	return fmt.Append(nil, clusterID, " ", number)
}

func SignRestored(operator *trust.Credential, clusterID string, number int64) Restored {
	return Restored{number, operator.Sign(trust.ForRestore, restoreText(clusterID, number))}
}

// Signer returns the operator who has signed it for the cluster of a member.
func (r *Restored) Signer(own *trust.Credential, clusterID string) (trust.Holder, error) {
	return own.Signer(trust.ForRestore, restoreText(clusterID, r.RestoreNumber), r.Signature)
}

// Number is 0 for a cluster that has never been restored.
func (r *Restored) Number() int64 {
	if r == nil {
		return 0
	}
	return r.RestoreNumber
}
