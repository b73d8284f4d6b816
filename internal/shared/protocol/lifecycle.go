package protocol

import (
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

var (
	// InitCluster starts a cluster in place of lost ones.
	InitCluster = Endpoint[InitRequest, InitResponse]{"/v1/found", operators}
	// Drain returns when the node's pods are gone, at once if its k3s is not running, and fails at its drain deadline.
	Drain = Endpoint[None, None]{"/v1/drain", operators}
	// StopK3s stops it until the next boot.
	StopK3s = Endpoint[None, None]{"/v1/stop", operators}
	// Leave stops k3s and sets the membership aside.
	Leave  = Endpoint[None, None]{"/v1/park", operators}
	Reboot = Endpoint[None, None]{"/v1/reboot", operators}
	// ListTargets is ListDisks with the refusals of Install.
	ListTargets = Endpoint[None, []Disk]{"/v1/install/disks", operators}
	// Install erases a disk, moves the system onto it, and reboots.
	Install = Endpoint[Claim, None]{"/v1/install", operators}
)

// The stages of a removal, at a server other than the one that goes. A member may ask for its own.
var (
	// PlanRemoval changes nothing.
	PlanRemoval = Endpoint[Removal, RemovalPlan]{"/v1/removal/plan", insiders}
	// BeginRemoval keeps the machine from enrolling, and any other server from being removed meanwhile.
	BeginRemoval = Endpoint[Removal, RemovalPlan]{"/v1/removal/begin", insiders}
	// FinishRemoval takes it out of etcd and the API.
	FinishRemoval = Endpoint[Removal, None]{"/v1/removal/finish", insiders}
)

var (
	StartUpgrade = Endpoint[Upgrade, UpgradePlan]{"/v1/upgrade", operators}
	FetchK3s     = Stream[Binary]{"/v1/k3s", members}
)

var insiders = []trust.Kind{trust.KindNode, trust.KindOperator}

// InitRequest has a machine start a cluster in place of those that the operator has given up.
type InitRequest struct {
	// Credential is an init credential, in PEM.
	Credential []byte `json:"charter"`
	// Revoked is the last generation of images that has been ended.
	Revoked int `json:"revoked,omitempty"`
}

type InitResponse struct {
	ClusterID string `json:"clusterID"`
}

type Removal struct {
	Name string `json:"name"`
	// Force strips the Node's finalizers, once it is known to be out of etcd.
	Force bool `json:"force,omitempty"`
}

type RemovalPlan struct {
	Role config.Role `json:"role"`
	// Needed is true for a server that must run until it is out of etcd.
	Needed bool `json:"needed,omitempty"`
	// Voters is how many members etcd will have.
	Voters int `json:"voters,omitempty"`
	// LoosePods have no controller, so nothing makes them again elsewhere.
	LoosePods []string `json:"loosePods,omitempty"`
}

// Upgrade asks for every node to run a version of k3s.
type Upgrade struct {
	Version string `json:"version"`
	// DryRun only checks that it may be done.
	DryRun bool `json:"dryRun,omitempty"`
}

type UpgradePlan struct {
	// Namespace is that of the controller and its Plans.
	Namespace string `json:"namespace"`
	// Installs is the controller's image, if the cluster has no controller yet.
	Installs string `json:"installs,omitempty"`
	// Waiting is set while the Plans cannot be made, and says why. The call is then repeated.
	Waiting string `json:"waiting,omitempty"`
}

type Binary struct {
	Version string `json:"version"`
	Arch    string `json:"arch"`
}

// ListMembers asks a server who belongs to its cluster, whether they answer or not.
var ListMembers = Endpoint[None, []Member]{"/v1/members", operators}

type Member struct {
	Name string      `json:"name"`
	Role config.Role `json:"role"`
	// Address is where it last was. It is empty for a server that has a slot and no Node yet.
	Address    string `json:"address,omitempty"`
	K3sVersion string `json:"k3sVersion,omitempty"`
	Arch       string `json:"arch,omitempty"`
	Ready      bool   `json:"ready,omitempty"`
	Cordoned   bool   `json:"cordoned,omitempty"`
	// Voter is true for a voting member of etcd.
	Voter bool `json:"voter,omitempty"`
}
