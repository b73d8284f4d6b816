// Package addons installs a cluster's add-ons, once. The bundle and the progress
// are kept in the Kubernetes API, so any server can go on where another stopped.
// Objects are created once, and touched again only if `apply` changes their add-on.
package addons

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// The lease passes on when the record has stood still for leaseTime. Each server
// times that for itself, so their clocks need not agree.
const (
	renewEvery = 10 * time.Second
	leaseTime  = 45 * time.Second
)

// Installer is one server's part in one cluster. It is not safe for concurrent use.
type Installer struct {
	// Bundle is the path of the server's own bundle, which need not exist.
	Bundle string
	Log    *slog.Logger
	Now    func() time.Time

	// own is the index of that bundle, and index that of the cluster's.
	own, index *addonfile.Index
	// seen is the record's latest version, and seenAt when that was first seen.
	seen    string
	seenAt  time.Time
	retries map[string]retry
}

// Server is the one on which an Installer runs.
type Server struct {
	Client  *kube.Client
	Name    string
	Address netip.Addr
}

// Report is the cluster's record. It is zero for a cluster without add-ons.
type Report struct {
	Addons []protocol.Addon
	VIP    netip.Addr
	// Busy is true until all are ready.
	Busy bool
	// Differs is true if this server's own bundle has other add-ons than the cluster.
	Differs bool
}

// Advance does what can be done now, if this server can have the lease.
func (in *Installer) Advance(ctx context.Context, s Server) (Report, error) {
	var ownErr error
	if in.own == nil {
		in.own, ownErr = readIndex(in.Bundle)
	}
	stored, err := kube.Load[record](ctx, s.Client, recordName)
	missing := err == nil && stored.Version() == ""
	switch {
	case (missing || err != nil) && in.own == nil && in.seen == "":
		return Report{}, ownErr // as far as this server knows, there are no add-ons
	// Deleting the record asks for a new start from the bundle of the next server to boot, and not from this one's.
	case missing && in.seen != "":
		return Report{}, ownErr
	case missing:
		err = store(ctx, s.Client, in.Bundle, in.own, stored)
	}
	if err != nil {
		return Report{}, err
	}
	in.observe(stored.Version())
	r := &stored.Value
	if !r.done() && (r.Holder == "" || r.Holder == s.Name || in.stillFor(leaseTime)) {
		if err := (&round{in, s, stored, r}).run(ctx); err != nil {
			return Report{}, err
		}
	}
	report := Report{VIP: r.VIP, Busy: !r.done(), Differs: in.own != nil && in.own.ID != r.ID}
	for _, p := range r.Addons {
		if p.State != protocol.AddonReady {
			p.Server = r.Holder
		}
		report.Addons = append(report.Addons, p.Addon)
	}
	return report, nil
}

func (in *Installer) observe(version string) {
	if version != in.seen {
		in.seen, in.seenAt = version, in.Now()
	}
}

func (in *Installer) stillFor(d time.Duration) bool { return in.Now().Sub(in.seenAt) >= d }
