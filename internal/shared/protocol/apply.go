package protocol

import (
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// The calls of `apply` to each member.
var (
	PutFile = Upload[File, None]{"/v1/apply/file"}
	// PreviewApply changes nothing. It fails for a revision that the node refuses.
	PreviewApply = Endpoint[Applying, Preview]{"/v1/apply/preview", operators}
	// TryApply makes the change, which the node undoes unless ConfirmApply follows in time.
	TryApply     = Endpoint[Applying, None]{"/v1/apply/try", operators}
	ConfirmApply = Endpoint[Trial, None]{"/v1/apply/confirm", operators}
)

// The calls of `apply` that servers answer.
var (
	GetHistory = Endpoint[None, History]{"/v1/apply/history", operators}
	// ClaimApply takes, or renews, the right to change the cluster.
	ClaimApply = Endpoint[ApplyLock, None]{"/v1/apply/claim", operators}
	EndApply   = Endpoint[ApplyLock, None]{"/v1/apply/end", operators}
	// ListBudgets tells which nodes may be drained together.
	ListBudgets = Endpoint[None, []Budget]{"/v1/apply/budgets", operators}
	// FetchFile gives a member that was off a file of the cluster's revision.
	FetchFile = Stream[File]{"/v1/apply/fetch", members}
)

// File names a revision, or a file that one needs.
type File struct {
	Digest revision.Digest `json:"digest"`
}

type RevisionRef struct {
	Number int             `json:"number"`
	Digest revision.Digest `json:"digest"`
}

type History struct {
	// Current is the last revision that reached every node that was up. Content is the digest of its content.
	Current RevisionRef     `json:"current,omitzero"`
	Content revision.Digest `json:"content,omitempty"`
	// Issued is the last revision that was begun, By its operator, and At the time.
	Issued RevisionRef `json:"issued,omitzero"`
	By     string      `json:"by,omitempty"`
	At     time.Time   `json:"at,omitzero"`
	// Until is when that operator's apply lock ends, if it is not renewed.
	Until time.Time `json:"until,omitzero"`
	// Hardware is only in the answer to GetHistory.
	Hardware Hardware `json:"hardware,omitempty"`
}

// Hardware has, by each member's name, the serial numbers and MAC addresses that it first reported.
// Those say whose an entry's files are, since a node that has been taken over may report anything.
type Hardware map[string][]string

// Of returns a member's: those on record, or else those that it reports and that are no other's.
func (h Hardware) Of(name string, reported []string) []string {
	if len(h[name]) > 0 {
		return h[name]
	}
	for _, taken := range h {
		reported = slices.DeleteFunc(slices.Clone(reported), func(id string) bool {
			return slices.ContainsFunc(taken, config.Node{Match: id}.Matches)
		})
	}
	return reported
}

// ApplyLock is one run of `apply`.
type ApplyLock struct {
	RevisionRef
	// After is History.Issued as the operator saw it.
	After RevisionRef `json:"after,omitzero"`
	// For is how long a claim holds.
	For time.Duration `json:"for,omitempty"`
	// Content, at the end, makes the revision the cluster's. It is empty unless the run reached every node that is up.
	Content revision.Digest `json:"content,omitempty"`
}

type Applying struct {
	Digest revision.Digest `json:"digest"`
	// Timeout is how long the node may take to be healthy and confirmed.
	Timeout time.Duration `json:"patience,omitempty"`
}

// Preview is what a revision would do to one node. It holds no secret.
type Preview struct {
	// Lacks are files that must be sent first. With any, the rest is empty.
	Lacks []revision.Digest `json:"lacks,omitempty"`
	Files []FileChange      `json:"files,omitempty"`
	// Cluster says, on a server, what changes for all.
	Cluster []string `json:"cluster,omitempty"`
	// Restarts names services.
	Restarts []string `json:"restarts,omitempty"`
	Reboot   bool     `json:"reboot,omitempty"`
	// Disrupts is true if k3s will be down for a while.
	Disrupts bool `json:"disrupts,omitempty"`
	// Interrupts is true if pods may stop or lose their network, though the node is not drained.
	Interrupts bool `json:"interrupts,omitempty"`
	// Irreversible says what the node cannot undo.
	Irreversible []string `json:"irreversible,omitempty"`
	Warnings     []string `json:"warnings,omitempty"`
	// Kind is the same for two nodes on which the change is alike, so that one can try it for the other.
	Kind string `json:"kind,omitempty"`
	// Built is nil from an older release.
	Built *Built `json:"built,omitempty"`
}

// Built is what a node has from its image or bundle, and no revision changes.
type Built struct {
	InPlace bool `json:"inPlace,omitempty"`
	// Base is the checksum of a base that the lock has pinned.
	Base string `json:"base,omitempty"`
	// Tailscale is the version, which is empty for a local archive.
	Tailscale string `json:"tailscale,omitempty"`
	// Tailscaled, and each of the Images by its file's name, is the filesum.Ends of that file.
	Tailscaled string            `json:"tailscaled,omitempty"`
	Images     map[string]string `json:"images,omitempty"`
	// CloudInit is true if the base has that. UserData is the sum of what the config gave it, if anything.
	CloudInit bool            `json:"cloudInit,omitempty"`
	UserData  revision.Digest `json:"userData,omitempty"`
}

// Budget is a PodDisruptionBudget.
type Budget struct {
	// Allowed is how many of its pods may be evicted now. Pods counts them by node.
	Allowed int            `json:"allowed"`
	Pods    map[string]int `json:"pods"`
}

func (p Preview) Empty() bool { return len(p.Files)+len(p.Cluster) == 0 }

type Edit string

const (
	EditAdd    Edit = "add"
	EditChange Edit = "change"
	EditRemove Edit = "remove"
)

type FileChange struct {
	Path string `json:"path"`
	What Edit   `json:"what"`
	// Lines are those that go and come, each after - or +. A file that may hold a secret has none.
	Lines []string `json:"lines,omitempty"`
}

// Trial is a change that is not confirmed yet.
type Trial struct {
	Number int `json:"number"`
	// Healthy is true once the node has been healthy with it for long enough.
	Healthy bool `json:"sound,omitempty"`
	// Unattended is true for one that the node has begun, and will confirm, by itself.
	Unattended bool `json:"unattended,omitempty"`
}

type Undone struct {
	Number int    `json:"number"`
	Why    string `json:"why"`
}
