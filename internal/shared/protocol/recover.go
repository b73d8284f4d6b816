package protocol

import "cmp"

// The calls of `recover`. A server answers them whether its k3s runs or not.
var (
	InspectEtcd = Endpoint[None, EtcdState]{"/v1/etcd", insiders}
	// Recover returns once the server has recorded the request. Its status tells the rest.
	Recover = Endpoint[Recovery, None]{"/v1/recover", operators}
)

// EtcdState is what one server has of the cluster's datastore.
type EtcdState struct {
	// Quorum is true if its etcd serves reads. Position is then left out.
	Quorum bool `json:"quorum,omitempty"`
	// Recovering is true while it carries out a Recovery, and likewise.
	Recovering bool     `json:"recovering,omitempty"`
	Position   Position `json:"position"`
	// Servers are the names that had a slot when it last served.
	Servers []string `json:"servers,omitempty"`
}

// Position says how new the data on a server's disk is: it is the last entry of etcd's log, in the life
// that the cluster has had since a restore.
type Position struct {
	RestoreNumber int64 `json:"restoreNumber,omitempty"`
	Term          int64 `json:"term"`
	Index         int64 `json:"index"`
}

// Compare puts the newer last. It is the order by which Raft chooses a leader.
func (p Position) Compare(q Position) int {
	return cmp.Or(
		cmp.Compare(p.RestoreNumber, q.RestoreNumber), cmp.Compare(p.Term, q.Term), cmp.Compare(p.Index, q.Index))
}

// Recovery has a server become the only member of etcd, with the data that it has.
type Recovery struct {
	Restored Restored `json:"restored"`
	// Position is that of its data, as the operator saw it.
	Position Position `json:"position"`
	// Rejoining are the keys of the other servers that answered. They keep their slots and their Nodes.
	Rejoining []string `json:"rejoining,omitempty"`
}
