package protocol

import (
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// Finding is something that is wrong, or that could not be checked. It holds no secret.
type Finding struct {
	Problem
	// Unknown is true if the check for Code could not be made.
	Unknown bool `json:"unknown,omitempty"`
	// Unasked is true if it is unknown only because the check waits for a command that nobody has run.
	Unasked bool `json:"unasked,omitempty"`
}

// Counts reports whether the finding keeps a machine from being healthy.
func (f Finding) Counts() bool { return !f.Unasked }

// Wrong is a finding with the code's sentence, a detail and the code's next step.
// A Node's condition is written whenever the detail changes, so it gives a date rather than an age.
func Wrong(code reason.Code, format string, args ...any) Finding {
	return Finding{Problem: NewProblem(code.Errorf(format, args...))}
}

// Unknown is the finding that the check for code could not be made. The detail is a sentence that says why.
func Unknown(code reason.Code, format string, args ...any) Finding {
	const next = "Ask again in a minute. If it lasts, read `prole-image logs NODE`."
	return Finding{Problem: Problem{code, fmt.Sprintf(format, args...), next}, Unknown: true}
}

// GetHealth has a machine check itself now.
var GetHealth = Endpoint[None, Health]{"/v1/health", operators}

// MaxSkew is how far apart two clocks may be and still agree.
const MaxSkew = 30 * time.Second

// Health is what a machine finds, beside the problems in its Status.
type Health struct {
	Findings []Finding `json:"findings,omitempty"`
	Time     time.Time `json:"time"`
	Versions Versions  `json:"versions"`
	// Program is the same on two machines that run the same build of the node's program.
	Program string `json:"program,omitempty"`
	// Cluster is given by a server whose API answers.
	Cluster *ClusterHealth `json:"cluster,omitempty"`
}

// ClusterHealth is the same from each server.
type ClusterHealth struct {
	// Versions are those that every node should have.
	Versions Versions `json:"versions"`
	// Config is the digest of the config that was last applied to all nodes, if one was.
	Config revision.Digest `json:"config,omitempty"`
	// FailuresLeft is how many more servers may fail before the API stops.
	FailuresLeft int       `json:"failuresLeft"`
	LastBackup   time.Time `json:"lastBackup,omitzero"`
}

// Versions are a node's, or its cluster's.
type Versions struct {
	K3s string `json:"k3s,omitempty"`
	// Revision is that of the config. Applied is the last that came by `apply`, and not with an image.
	Revision int `json:"revision,omitempty"`
	Applied  int `json:"applied,omitempty"`
}

// Drift compares a node's with its cluster's.
func (v Versions) Drift(cluster Versions) (found []Finding) {
	if v.K3s != "" && cluster.K3s != "" && v.K3s != cluster.K3s {
		found = append(found,
			Wrong(reason.VersionDrift, "This one has k3s %s, and the oldest server %s.", v.K3s, cluster.K3s))
	}
	// An image has the number of the last apply that was begun, even if that changed nothing in the end.
	if v.Revision < cluster.Revision || v.Applied > cluster.Revision {
		found = append(found,
			Wrong(reason.ConfigDrift, "This node has revision %d, and the cluster %d.", v.Revision, cluster.Revision))
	}
	return found
}
