package addons

import (
	"net/netip"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const recordName = "prole-addons"

// record is the cluster's bundle, the lease and the progress. They share one ConfigMap, which changes
// only by compare-and-swap, so a server that has lost the lease finds that out at its next write.
type record struct {
	// ID is the bundle's, and Chunks are the digests of its pieces.
	ID     string     `json:"id"`
	Chunks []string   `json:"chunks"`
	VIP    netip.Addr `json:"vip,omitzero"`
	// Holder is the server that works. It raises Beat to show that it lives.
	Holder string     `json:"holder,omitempty"`
	Beat   int        `json:"beat,omitempty"`
	Addons []progress `json:"addons"`
}

// progress is one add-on's.
type progress struct {
	protocol.Addon
	// Finished counts its steps, and Created the objects of the step after those.
	Finished int `json:"finished"`
	Created  int `json:"created"`
	// Digest is that of its objects.
	// Update is set once `apply` has changed them, so that those which exist are patched.
	Digest string `json:"digest,omitempty"`
	Update bool   `json:"update,omitempty"`
	// Jobs are its charts' from before that change, by their names, until it is ready.
	Jobs map[string]earlierJob `json:"jobs,omitempty"`
}

func (r *record) find(name string) *progress {
	if i := slices.IndexFunc(r.Addons, func(p progress) bool { return p.Name == name }); i >= 0 {
		return &r.Addons[i]
	}
	return nil
}

func (r *record) done() bool {
	return !slices.ContainsFunc(r.Addons, func(p progress) bool { return p.State != protocol.AddonReady })
}

func (r *record) awaits(name string) bool {
	unready := func(p progress) bool { return p.Name == name && p.State != protocol.AddonReady }
	return slices.ContainsFunc(r.Addons, unready)
}
