// Package addons installs a cluster's add-ons, once. The bundle and the progress
// are kept in the Kubernetes API, so any server can go on where another stopped.
// Objects are created once, and touched again only if `apply` changes their add-on.
package addons

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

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
	// Card is the path of the server's own bundle, which need not exist.
	Card string
	Log  *slog.Logger
	Now  func() time.Time

	card *addonfile.Index
	// index is that of the cluster's bundle.
	index *addonfile.Index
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
	// CardDiffers is true if this server's card has other add-ons than the cluster.
	CardDiffers bool
}

// Advance does what can be done now, if it is this server's turn.
func (in *Installer) Advance(ctx context.Context, s Server) (Report, error) {
	var cardErr error
	if in.card == nil {
		in.card, cardErr = readIndex(in.Card)
	}
	r, err := loadRecord(ctx, s.Client)
	if err != nil && in.card == nil && in.seen == "" {
		return Report{}, cardErr // as far as this server knows, there are no add-ons
	}
	if apierrors.IsNotFound(err) {
		// Deleting the record asks for a new start from the card of the next server to boot, and not from this one's.
		if in.seen != "" {
			return Report{}, cardErr
		}
		r, err = store(ctx, s.Client, in.Card, in.card, noRecord())
	}
	if err != nil {
		return Report{}, err
	}
	in.observe(r)
	if !r.done() && (r.Holder == "" || r.Holder == s.Name || in.stillFor(leaseTime)) {
		if err := (&turn{Installer: in, Server: s, record: r}).take(ctx); err != nil {
			return Report{}, err
		}
	}
	report := Report{VIP: r.VIP, Busy: !r.done(), CardDiffers: in.card != nil && in.card.ID != r.ID}
	for _, p := range r.Addons {
		if p.State != protocol.AddonReady {
			p.Server = r.Holder
		}
		report.Addons = append(report.Addons, p.Addon)
	}
	return report, nil
}

func (in *Installer) observe(r *record) {
	if version := r.object.ResourceVersion; version != in.seen {
		in.seen, in.seenAt = version, in.Now()
	}
}

func (in *Installer) stillFor(d time.Duration) bool { return in.Now().Sub(in.seenAt) >= d }
