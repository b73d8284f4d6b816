package protocol

import (
	"crypto/ed25519"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// The calls that change whom a cluster trusts.
var (
	// RevokeOperator is the owner's call to any machine.
	RevokeOperator = Endpoint[OperatorName, None]{"/v1/operator/revoke", operators}
	GetIdentity    = Endpoint[None, IdentityKey]{"/v1/identity", insiders}
	// ReplaceKey is the owner's call to a server, or that server's own.
	ReplaceKey = Endpoint[trust.Handover, None]{"/v1/key", insiders}
	// RotateToken has one server change the server token. The others take it at a Refresh.
	RotateToken = Endpoint[None, None]{"/v1/token", operators}
	// Refresh has a member ask the servers for news now. An operator or a server may call it.
	Refresh = Endpoint[None, None]{"/v1/refresh", insiders}
)

// OperatorName names an operator.
type OperatorName struct {
	Name string `json:"name"`
}

// IdentityKey is the public half of the cluster identity.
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
