// Package protocol is how the machines of a cluster, and its operator, talk to
// each other. Everything that is believed arrives as JSON over mutual TLS.
//
// The protocol is versioned by its paths. Both ends ignore fields that they do
// not know, so a release may add fields but never change one.
package protocol

import (
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Port is the TCP port on which every machine listens.
const Port = 6440

// Endpoint is one call of the protocol, with the kinds of credential that may make it.
type Endpoint[Request, Response any] struct {
	path    string
	callers []trust.Kind
}

var (
	machines  = []trust.Kind{trust.KindImage, trust.KindNode}
	members   = []trust.Kind{trust.KindNode}
	operators = []trust.Kind{trust.KindOperator}
	everyone  = []trust.Kind{trust.KindImage, trust.KindNode, trust.KindOperator}
)

// The calls that any machine answers.
var (
	SayHello  = Endpoint[None, Hello]{"/v1/hello", everyone}
	GetStatus = Endpoint[None, Status]{"/v1/status", operators}
	ListDisks = Endpoint[None, []Disk]{"/v1/disks", operators}
	ClaimDisk = Endpoint[Claim, None]{"/v1/claim", operators}
)

// The calls that only servers answer.
var (
	Enrol       = Endpoint[Enrolment, Grant]{"/v1/enrol", machines}
	CheckIn     = Endpoint[CheckInRequest, CheckInResponse]{"/v1/check-in", members}
	GetApproval = Endpoint[Applicant, Applicant]{"/v1/applicant", operators}
	Approve     = Endpoint[Applicant, None]{"/v1/approve", operators}
	Revoke      = Endpoint[Revocation, Revocation]{"/v1/revoke", operators}
	// ForgetPassword drops the caller's node password, so that k3s takes the next that it is shown.
	ForgetPassword = Endpoint[None, None]{"/v1/forget-password", members}
)

type None struct{}

// Hello is what a machine says about itself to anyone of its cluster key.
type Hello struct {
	Name string `json:"name"`
	election.Machine
	// Serving is true on a server that can enrol others now.
	Serving bool `json:"serving,omitempty"`
	// FreeSlots is how many more servers the cluster wants.
	FreeSlots int       `json:"freeSeats,omitempty"`
	Time      time.Time `json:"time"`
	// Clock says what keeps Time. It is empty where the time is only the last that the machine remembers or has heard.
	Clock ClockSource `json:"clock,omitempty"`
	// Trust differs between two servers if one has news of that kind for the other.
	Trust string `json:"trust,omitempty"`
	// Restored is set on the servers of a cluster that has been restored.
	Restored *Restored `json:"restored,omitempty"`
}

type ClockSource string

// The sources. A clock that NTP has set, and then lost sight of, is as good as an RTC.
const (
	ClockRTC ClockSource = "rtc"
	ClockNTP ClockSource = "ntp"
)

// Enrolment asks to join, or, from a member, for a fresh token.
type Enrolment struct {
	Name string `json:"name"`
	// Role is server, agent, or auto for a server if a slot is free.
	Role config.Role `json:"role"`
	// CSR proves that the sender holds its node key. Its common name is the ID of the cluster that is asked.
	CSR []byte `json:"csr"`
	// Proof is given by a machine that was in the cluster before it was adopted.
	Proof *Proof `json:"proof,omitempty"`
}

// Proof shows that the sender of a CSR is the Node of that name.
type Proof struct {
	// Certificate is the kubelet's client certificate, in DER. Signature is by its key, over the SHA-256 of the CSR.
	Certificate []byte `json:"certificate"`
	Signature   []byte `json:"signature"`
	// MAC is a server's: HMAC-SHA-256 of the CSR, keyed with the server token's password.
	MAC []byte `json:"mac,omitempty"`
}

type Grant struct {
	// Chain is the node's certificate, which states its name and role, in PEM.
	Chain []byte `json:"chain"`
	CheckInResponse
	// Token is in k3s's secure form: a bootstrap token for an agent, the server token for a server.
	Token string `json:"token"`
	// Expires is when a bootstrap token ends.
	Expires time.Time `json:"expires,omitzero"`
	// Server is set only for a server.
	Server *ServerGrant `json:"server,omitempty"`
}

type ServerGrant struct {
	AgentToken string `json:"agentToken"`
	// Identity is the cluster identity with its private key, in PEM.
	Identity []byte    `json:"identity"`
	Restored *Restored `json:"restored,omitempty"`
	Settings
}

// Settings are the same on every server. They are the first server's, until `apply` changes them.
type Settings struct {
	Servers int               `json:"servers"`
	Join    config.JoinPolicy `json:"join"`
	K3s     config.K3sKeys    `json:"k3s,omitempty"`
	// Adopted is true for a cluster that was built by other means, whose shared keys the config need not repeat.
	Adopted bool `json:"adopted,omitempty"`
}

// CheckInRequest is what a member, at a check-in, wants a server to record of it.
type CheckInRequest struct {
	// Roles are node-role labels, which a kubelet may not set itself.
	Roles map[string]string `json:"roles,omitempty"`
	// Own are all the labels and taints that the node has from its config. Only the first report is kept.
	Own LabelsAndTaints `json:"own,omitzero"`
	// Applied is the revision that the node has taken, and Match its entry under nodes there.
	Applied revision.Digest `json:"applied,omitempty"`
	Match   string          `json:"match,omitempty"`
	// IDs are its Hardware. Only the first report is kept.
	IDs []string `json:"ids,omitempty"`
}

// LabelsAndTaints are a Node's labels and taints, as the config writes them.
type LabelsAndTaints struct {
	Labels map[string]string `json:"labels,omitempty"`
	Taints []string          `json:"taints,omitempty"`
}

// CheckInResponse is how the cluster looks from a server, for one node.
type CheckInResponse struct {
	// URL is where k3s is to join.
	URL string `json:"url"`
	// CAHash is the hash in k3s's secure tokens.
	CAHash string `json:"caHash"`
	// K3sVersion is the oldest that a server runs.
	K3sVersion string    `json:"k3sVersion,omitempty"`
	Registered bool      `json:"registered"`
	Time       time.Time `json:"time"`
	// Servers are where the servers last were, for when multicast fails.
	Servers []netip.Addr `json:"servers,omitempty"`
	// Revision is what every node should have. It and Trust are given at a check-in.
	Revision RevisionRef `json:"revision,omitzero"`
	Trust    Trust       `json:"trust,omitzero"`
}

type Applicant struct {
	Name string `json:"name"`
	// Key is the fingerprint of its node key.
	Key  string      `json:"key,omitempty"`
	Role config.Role `json:"role,omitempty"`
	// Replaces is true if approval deletes the Node that has the name now.
	Replaces bool `json:"replaces,omitempty"`
	// NewKey is true if the name has been another key's, whose kubelet certificate will be good for the new Node.
	NewKey bool `json:"newKey,omitempty"`
	// Slot is true if a server slot is there for it.
	Slot bool `json:"seat,omitempty"`
}

// Revocation ends the image credentials up to and including a generation.
// As an answer it names the last that has been ended, which may be a later one.
type Revocation struct {
	Generation int `json:"generation"`
}

type State string

const (
	StateStarting State = "starting"
	StateBlocked  State = "blocked"
	StateJoined   State = "joined"
)

// Status is all that a machine can tell about itself. It holds no secret.
type Status struct {
	Name  string      `json:"name"`
	Role  config.Role `json:"role"`
	State State       `json:"state"`
	// Step is the boot step that the machine is at, until it has joined.
	Step       string `json:"step,omitempty"`
	Address    string `json:"address,omitempty"`
	Interface  string `json:"interface,omitempty"`
	ClusterID  string `json:"clusterID,omitempty"`
	Key        string `json:"key,omitempty"`
	K3sVersion string `json:"k3sVersion,omitempty"`
	DataDisk   string `json:"dataDisk,omitempty"`
	// BootID changes with each boot.
	BootID string `json:"bootID,omitempty"`
	// AllowSD is true where the config waives the refusal of SD cards.
	AllowSD bool `json:"allowSD,omitempty"`
	// Reason is what the machine waits for. It is absent once it has joined.
	Reason *Problem `json:"reason,omitempty"`
	// Warnings are faults that do not stop the node.
	Warnings []Problem `json:"warnings,omitempty"`
	// Addons are the cluster's, as a server whose API answers last saw them.
	Addons []Addon `json:"addons,omitempty"`
	Arch   string  `json:"arch,omitempty"`
	// Revision is the last of `apply` that the node's files are as new as.
	Revision int `json:"revision,omitempty"`
	// Trial is set while a change waits to be confirmed, and Undone after one that was not.
	Trial  *Trial  `json:"trial,omitempty"`
	Undone *Undone `json:"undone,omitempty"`
	// System is read at each request. The copy that any user of the machine may read has none.
	System
}

// Problem is a row of the reason table, applied to one machine.
type Problem struct {
	Code    reason.Code `json:"code"`
	Message string      `json:"message"`
	Next    string      `json:"next"`
}

func NewProblem(err error) Problem {
	b := reason.Of(err)
	return Problem{b.Code, b.Error(), b.Code.Reason().Next}
}

// refusal is the body of every answer that is not 200.
type refusal struct {
	Code   reason.Code `json:"code,omitempty"`
	Detail string      `json:"detail"`
}
