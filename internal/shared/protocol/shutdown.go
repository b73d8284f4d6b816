package protocol

import "time"

var (
	// PowerOff drains a machine, and answers once its k3s and its pods have stopped. It then powers off.
	PowerOff = Endpoint[PowerOffRequest, ShutdownProgress]{"/v1/power-off", operators}
	// ShutDownCluster has a server lead the shutdown of its cluster, and tell of it in lines of text.
	// It goes on if the caller hangs up. A server may make the call to itself.
	ShutDownCluster = Stream[ClusterShutdown]{"/v1/shutdown", insiders}
	// FollowShutdown is how that server lets a machine go as far as a stage. The first call cannot be taken back:
	// a machine that hears no more of them goes on alone.
	FollowShutdown = Endpoint[ShutdownStage, ShutdownProgress]{"/v1/shutdown/follow", members}
	// ReadSnapshot is TakeBackup for the one that a server has kept from the last shutdown of its cluster.
	ReadSnapshot = Stream[None]{"/v1/shutdown/snapshot", operators}
)

// PowerOffRequest is for one machine.
type PowerOffRequest struct {
	// DryRun only shows that the machine's release can do it.
	DryRun bool `json:"dryRun,omitempty"`
}

// ClusterShutdown is a request for all machines.
type ClusterShutdown struct {
	// Force goes on while a server has the lock on stops.
	Force bool `json:"force,omitempty"`
	// Known are addresses at which the caller has found machines.
	Known []string `json:"known,omitempty"`
}

// ShutdownStage is how far a machine has come in the shutdown of its cluster, or may go.
type ShutdownStage int

// The stages, in their order.
const (
	// StageCordoned also ends the steps, so that nothing is repaired.
	StageCordoned ShutdownStage = iota + 1
	// StageSaved is a snapshot of the datastore, on a server.
	StageSaved
	// StageWorkloadsStopped leaves only the pods that may serve storage or the network, also to other nodes.
	StageWorkloadsStopped
	// StageOff has no pod left, and the power goes off.
	StageOff
)

// ShutdownProgress is a machine's report.
type ShutdownProgress struct {
	Done ShutdownStage `json:"done,omitempty"`
	// Warnings are all the failures that it has gone on after.
	Warnings []string `json:"warnings,omitempty"`
}

// StopPodsWithin is how long a machine may take to stop k3s and one group of its pods.
func StopPodsWithin(drainTimeout time.Duration) time.Duration { return drainTimeout + 2*time.Minute }
