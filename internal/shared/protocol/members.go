package protocol

import "github.com/prole-image/prole-image/internal/shared/config"

// ListMembers asks a server who belongs to its cluster, whether they answer or not.
var ListMembers = Endpoint[None, []Member]{"/v1/members", operators}

// Member is a machine as the Kubernetes API has it.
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
