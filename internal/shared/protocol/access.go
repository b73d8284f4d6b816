package protocol

import (
	"crypto/ed25519"
	"crypto/rand"
	"fmt"
	"net/netip"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// GrantAccess asks a server to let the calling operator use the Kubernetes API.
var GrantAccess = Endpoint[AccessRequest, Access]{"/v1/access", operators}

// GrantViewing is GrantAccess for a user that can only look. It is a call of its own, since an older server would
// ignore a new field and certify an administrator.
var GrantViewing = Endpoint[AccessRequest, Access]{"/v1/access/read-only", operators}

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

// Rights are what a kubeconfig may do. They begin the name of its user in the Kubernetes API.
type Rights string

const (
	Administer Rights = "prole:operator:"
	View       Rights = "prole:viewer:"
)

// User is an operator's name in the Kubernetes API, and that of the ClusterRoleBinding with its rights.
// Under a cluster key that has replaced another it names that key too, so that no older certificate has its rights.
func (r Rights) User(operator string, under *trust.Credential) string {
	if len(under.Earlier()) == 0 {
		return string(r) + operator
	}
	return fmt.Sprintf("%s%s@%.8s", r, operator, under.KeyFingerprint())
}

// NewUserOf returns a user for the binding of that name, which no certificate has had.
func NewUserOf(binding string) string { return binding + ":" + strings.ToLower(rand.Text()[:8]) }

// IsUserOf reports whether user is a binding's User, or was made from it by NewUserOf.
func IsUserOf(user, binding string) bool {
	return user == binding || strings.HasPrefix(user, binding+":")
}

// The calls that change whom a cluster trusts.
var (
	// RevokeOperator is the owner's call to any machine.
	RevokeOperator = Endpoint[OperatorName, None]{"/v1/operator/revoke", operators}
	GetIdentity    = Endpoint[None, IdentityKey]{"/v1/identity", insiders}
	// ReplaceKey is the owner's call to a server, or that server's own.
	ReplaceKey = Endpoint[trust.Handover, None]{"/v1/key", insiders}
	// RotateToken has one server change the server token. The others take it at a Refresh.
	RotateToken = Endpoint[None, None]{"/v1/token", operators}
	// GetToken is a server's call to another, when none has the quorum to answer a CheckIn.
	GetToken = Endpoint[None, Trust]{"/v1/token/newest", insiders}
	// Refresh has a member ask the servers for news now. An operator or a server may call it.
	Refresh = Endpoint[None, None]{"/v1/refresh", insiders}
)

type OperatorName struct {
	Name string `json:"name"`
}

type IdentityKey struct {
	Key ed25519.PublicKey `json:"key"`
	// Generation is the first of images that has not been ended.
	Generation int `json:"generation"`
}

// Trust is what members learn from servers, and servers from each other. Each part only ever moves forwards.
type Trust struct {
	// RevokedOperators are names, in order.
	RevokedOperators []string `json:"revokedOperators,omitempty"`
	// Handover is the last replacement of the cluster key.
	Handover *trust.Handover `json:"handover,omitempty"`
	// Token is the server token's password, for servers only. Rotations counts its changes.
	Token     string `json:"token,omitempty"`
	Rotations int    `json:"rotations,omitempty"`
}
