package protocol

import (
	"errors"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// The calls about the cluster's one lock on planned stops, which servers answer. A server may make them for itself.
var (
	// LockStop takes or renews the lock, if etcd can do without that server.
	LockStop = Endpoint[Stop, StopAnswer]{"/v1/stop/lock", insiders}
	// UnlockStop ends the lock, if it is for that server.
	UnlockStop = Endpoint[Stop, None]{"/v1/stop/unlock", insiders}
)

type Stop struct {
	Server string `json:"server"`
	// Why names the work, for whoever is refused meanwhile: "a reboot".
	Why string `json:"why,omitempty"`
	// For is how long the lock holds, unless the server is back before.
	For time.Duration `json:"for,omitempty"`
	// Force, from an operator, takes the lock whatever becomes of the quorum.
	Force bool `json:"force,omitempty"`
	// DryRun only asks.
	DryRun bool `json:"dryRun,omitempty"`
}

// StopAnswer is a server's decision. A server that cannot decide fails the call instead, and another may be asked.
type StopAnswer struct {
	Granted bool `json:"granted,omitempty"`
	// Refusal says why not, and Next what would change that.
	Refusal string `json:"refusal,omitempty"`
	Next    string `json:"next,omitempty"`
	// Passing is true while another server has taken the lock by itself, which it gives back once it is healthy.
	Passing bool `json:"passing,omitempty"`
}

type PassingRefusal struct{ error }

// NewStopAnswer grants a stop unless there is a refusal.
func NewStopAnswer(refusal error) StopAnswer {
	if refusal == nil {
		return StopAnswer{Granted: true}
	}
	return StopAnswer{Refusal: refusal.Error(), Next: hint.Next(refusal)}
}

// Err is nil if the stop is granted.
func (a StopAnswer) Err() error {
	if a.Granted {
		return nil
	}
	err := errors.New(a.Refusal)
	if a.Passing {
		err = PassingRefusal{err}
	}
	return hint.With(err, "%s", a.Next)
}

// MayStopK3s reports whether the change needs the lock. A new node binary does: it plans again, and may restart k3s.
func (p Preview) MayStopK3s() bool {
	return p.Disrupts || slices.ContainsFunc(p.Files, func(f FileChange) bool { return f.Path == paths.NodeBinary })
}
