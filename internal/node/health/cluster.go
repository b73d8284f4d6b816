//go:build linux

package health

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const day = 24 * time.Hour

// How long before its end a certificate is reported. The node renews k3s's own at least 30 days before.
const certificateNotice, authorityNotice = 21 * day, 180 * day

type certificates struct {
	host  host.Host
	files k3s.Install
}

func (c certificates) check(_ context.Context, now *api.Snapshot) (found findings) {
	if now.DataDir == "" {
		return nil
	}
	check := func(code reason.Code, ends time.Time, notice time.Duration) {
		switch {
		case ends.IsZero() && now.Status.State == protocol.StateJoined:
			found = append(found, protocol.Unknown(code, "k3s's certificates cannot be read."))
		case !ends.IsZero() && ends.Sub(c.host.Now()) < notice:
			found = append(found, protocol.Wrong(code, "Its end is at %s.", minute(ends)))
		}
	}
	check(reason.CertificateEnding, c.files.FirstExpiry(), certificateNotice)
	check(reason.AuthorityEnding, c.files.AuthorityExpiry(), authorityNotice)
	return found
}

// The disk is rated by the syncs of the last quarter of an hour, once those span enough that a start does not decide.
const (
	syncsKept, syncsNeeded = 15 * time.Minute, 5 * time.Minute
	fewestSyncs            = 100
)

// syncs checks the disk by etcd's own measurements, and so adds no write. etcd's manual asks for 99% within 10 ms,
// which few consumer SSDs give. These limits are where k3s, with its longer timeouts, begins to suffer.
type syncs struct {
	host    host.Host
	read    func(context.Context) (k3s.Syncs, error)
	samples []syncSample
}

type syncSample struct {
	k3s.Syncs
	at time.Time
}

func (s *syncs) check(ctx context.Context, now *api.Snapshot) findings {
	if now.Admit == nil || now.Admit.Settings.Servers == 1 {
		return nil
	}
	total, err := s.read(ctx)
	if err != nil {
		return findings{protocol.Unknown(reason.DiskSlow, "The node cannot %.200v.", err)}
	}
	// etcd counts from its start.
	s.samples = slices.DeleteFunc(s.samples, func(old syncSample) bool {
		return old.All > total.All || s.host.Since(old.at) > syncsKept
	})
	if n := len(s.samples); n == 0 || s.host.Due(s.samples[n-1].at, time.Minute) {
		s.samples = append(s.samples, syncSample{total, s.host.Monotonic()})
	}
	first := s.samples[0]
	switch all := total.All - first.All; {
	case s.host.Since(first.at) < syncsNeeded, all < fewestSyncs:
	case total.Over128ms-first.Over128ms > all/100:
		return findings{protocol.Wrong(reason.DiskSlow, "More than 1%% of its syncs take over 128 ms.")}
	case total.Over16ms-first.Over16ms > all/10:
		return findings{protocol.Wrong(reason.DiskSlow, "More than 10%% of its syncs take over 16 ms.")}
	}
	return nil
}

// cluster is what each server checks for all.
type cluster struct {
	host  host.Host
	began time.Time
	seen  *atomic.Pointer[protocol.ClusterHealth]
}

func (c *cluster) check(ctx context.Context, now *api.Snapshot) (found findings) {
	if now.Admit == nil {
		c.seen.Store(nil)
		return nil
	}
	seen, configErr := admit.Wanted(ctx, now.Admit)
	if configErr != nil {
		found = append(found, protocol.Unknown(reason.ConfigDrift, "The node cannot %.200v.", configErr))
	}
	backups, backupErr := c.shareBackupTime(ctx, now.Admit)
	if backupErr != nil {
		found = append(found, protocol.Unknown(reason.BackupOld, "The node cannot %.200v.", backupErr))
	}
	voters, votersErr := admit.Voters(ctx, now.Admit)
	if votersErr != nil {
		found = append(found, protocol.Unknown(reason.QuorumAtRisk, "The node cannot ask etcd: %.200v.", votersErr))
	}
	left, risk := checkQuorum(voters, now.Admit.Settings.Servers)
	seen.FailuresLeft, seen.LastBackup = left, backups.Last
	if configErr == nil && backupErr == nil && votersErr == nil {
		c.seen.Store(&seen)
	} else {
		c.seen.Store(nil)
	}
	if now.BackedUpByHand {
		found = append(found, backups.findings(c.host.Now())...)
	}
	return slices.Concat(found, risk)
}

// checkQuorum does not hold it against a cluster that its config has only one or two servers.
func checkQuorum(voters []election.Voter, servers int) (failuresLeft int, _ findings) {
	var down []string
	for _, v := range voters {
		if !v.Up {
			down = append(down, v.Name)
		}
	}
	up := len(voters) - len(down)
	left := max(0, up-len(voters)/2-1)
	if len(voters) == 0 || len(down) == 0 && left >= (servers-1)/2 {
		return left, nil
	}
	f := protocol.Wrong(reason.QuorumAtRisk, "With %d of %d servers up, it can lose %d more.",
		up, max(servers, len(voters)), left)
	if len(down) > 0 {
		slices.Sort(down)
		f.Message += " Down: " + strings.Join(down, ", ") + "."
	}
	return left, findings{f}
}

const (
	backupRecordName = "prole-last-backup"
	// A cluster has so long for its first backup, and for each further one.
	firstBackupWithin, backupWithin = 7 * day, 30 * day
	// clockSettles gives NTP time to correct a board that has booted with the date of its image.
	clockSettles = time.Hour
)

// backupRecord is in the API, so that every server knows of a backup that another has given.
type backupRecord struct {
	Last time.Time `json:"last,omitzero"`
	// Since is when a server first found none.
	Since time.Time `json:"since,omitzero"`
}

func (c *cluster) shareBackupTime(ctx context.Context, server *admit.Server) (backupRecord, error) {
	own, now := state.At(c.host.Root).BackupTime(), c.host.Now()
	stored, err := kube.Load[backupRecord](ctx, server.Client, backupRecordName)
	if err != nil {
		return backupRecord{}, err
	}
	r := &stored.Value
	// A time from a clock that was far ahead would hide every later one, so the next backup replaces it.
	ahead := func(t time.Time) bool { return t.Sub(now) > day }
	switch {
	case own.After(r.Last) && !ahead(own), ahead(r.Last) && now.Sub(own).Abs() < day:
		r.Last = own
	case r.Last.IsZero() && r.Since.IsZero() && c.host.Due(c.began, clockSettles):
		r.Since = now
	default:
		return *r, nil
	}
	if err := stored.Swap(ctx); !kube.LostRace(err) { // the next check tries again
		return *r, err
	}
	return *r, nil
}

func (r backupRecord) findings(now time.Time) findings {
	switch {
	case r.Last.Sub(now) > day:
		return findings{protocol.Wrong(reason.BackupOld, "The last has a date in the future, %s.", minute(r.Last))}
	case !r.Last.IsZero() && now.Sub(r.Last) > backupWithin:
		return findings{protocol.Wrong(reason.BackupOld, "The last was taken at %s.", minute(r.Last))}
	case r.Last.IsZero() && !r.Since.IsZero() && now.Sub(r.Since) > firstBackupWithin:
		return findings{protocol.Wrong(reason.BackupOld, "None has been taken since at least %s.", minute(r.Since))}
	}
	return nil
}
