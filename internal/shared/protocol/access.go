package protocol

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// ReadLogs streams a machine's journal as lines of text. Any machine answers it.
var ReadLogs = Stream[LogQuery]{"/v1/logs", operators}

// LogQuery selects from the journal of our units and k3s's.
type LogQuery struct {
	// Lines is how many of the latest entries come first.
	Lines uint32 `json:"lines"`
	// Follow goes on with new entries until the caller hangs up.
	Follow bool `json:"follow,omitempty"`
}

// GrantAccess asks a server to let the calling operator use the Kubernetes API.
var GrantAccess = Endpoint[AccessRequest, Access]{"/v1/access", operators}

// AccessRequest carries a certificate request for an ECDSA key, in DER. Only its key is used.
type AccessRequest struct {
	CSR []byte `json:"csr"`
}

// Access is all that a server contributes to a kubeconfig.
type Access struct {
	// Certificate is the operator's, in DER.
	Certificate []byte `json:"certificate"`
	// CA signs the API server's certificate. It is in PEM.
	CA []byte `json:"ca"`
	// VIP is the API's virtual address, if the cluster has one.
	VIP netip.Addr `json:"vip,omitzero"`
}

// KubernetesPrefix begins the name of every operator in the Kubernetes API.
const KubernetesPrefix = "prole:operator:"

// KubernetesUser is an operator's name in the Kubernetes API, and that of the ClusterRoleBinding with its rights.
// Under a cluster key that has replaced another it names that key too, so that no older certificate has its rights.
func KubernetesUser(operator string, under *trust.Credential) string {
	if len(under.Earlier()) == 0 {
		return KubernetesPrefix + operator
	}
	return fmt.Sprintf("%s%s@%.8s", KubernetesPrefix, operator, under.KeyFingerprint())
}

// NewUserOf returns a user for the binding of that name, which no certificate has had.
func NewUserOf(binding string) string { return binding + ":" + strings.ToLower(rand.Text()[:8]) }

// IsUserOf reports whether user is a KubernetesUser, or was made from it by NewUserOf.
func IsUserOf(user, binding string) bool {
	return user == binding || strings.HasPrefix(user, binding+":")
}
