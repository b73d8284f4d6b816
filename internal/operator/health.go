package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// healthTimeout is above the time for which a node waits for a reading.
const healthTimeout = 25 * time.Second

// HealthReport is the output of health --json. All its text is printable.
type HealthReport struct {
	// Healthy is true if nothing is wrong, and no reading has failed.
	Healthy bool `json:"healthy"`
	// Machines counts those that answer.
	Machines int `json:"machines"`
	// FailuresLeft is how many more servers may fail before the API stops. It is absent if no server tells.
	FailuresLeft *int      `json:"failuresLeft,omitempty"`
	LastBackup   time.Time `json:"lastBackup,omitzero"`
	Findings     []Finding `json:"findings"`
}

// Finding is one machine's, or without Node the whole cluster's.
type Finding struct {
	Node string `json:"node,omitempty"`
	protocol.Finding
}

func (r *HealthReport) add(node string, found ...protocol.Finding) {
	for _, f := range found {
		if !slices.Contains(r.Findings, Finding{node, f}) {
			r.Findings = append(r.Findings, Finding{node, f})
		}
	}
}

// ofTheCluster are the findings that each server makes alike.
var ofTheCluster = []reason.Code{reason.QuorumAtRisk, reason.BackupOld, reason.BackupLate, reason.BackupFailed}

// checked is a machine's answer to GetHealth, and when that was asked for and came.
type checked struct {
	protocol.Health
	err        error
	from, till time.Time
}

// Health has every machine check itself, and compares them. It changes nothing.
func (o *Operator) Health(ctx context.Context) (HealthReport, error) {
	status, peers, err := o.survey(ctx)
	if err != nil {
		return HealthReport{}, err
	}
	answers := o.check(ctx, peers)
	if ctx.Err() != nil {
		return HealthReport{}, ctx.Err()
	}
	return o.healthReport(status, answers), nil
}

func (o *Operator) check(ctx context.Context, peers []protocol.Peer) []checked {
	return each(peers, func(p protocol.Peer) (c checked) {
		c.from = time.Now()
		c.Health, c.err = protocol.GetHealth.CallWithin(ctx, healthTimeout, o.Credential, p, protocol.None{})
		c.till = time.Now()
		return c
	})
}

func (o *Operator) healthReport(status Report, answers []checked) HealthReport {
	r, applied := healthOf(status, answers)
	if applied != "" {
		r.add("", o.compareConfig(applied)...)
	}
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Compare(a.Node, b.Node) })
	r.Healthy = !slices.ContainsFunc(r.Findings, Finding.Counts)
	protocol.Scrub(&r)
	return r
}

// healthOf takes an answer for each of the machines. It also returns the digest of the cluster's config, if one has it.
func healthOf(status Report, answers []checked) (r HealthReport, applied revision.Digest) {
	r = HealthReport{Machines: len(answers), Findings: []Finding{}}
	var cluster *protocol.ClusterHealth
	programs := map[string]map[string][]string{}
	for i, m := range status.Machines {
		// Only a member of the cluster that counts has a Node.
		if a := answers[i]; m.Node != nil && a.Cluster != nil {
			applied = cmp.Or(applied, a.Cluster.Config)
			cluster = cmp.Or(cluster, a.Cluster)
			r.FailuresLeft = new(min(a.Cluster.FailuresLeft, *cmp.Or(r.FailuresLeft, &a.Cluster.FailuresLeft)))
			if a.Cluster.LastBackup.After(r.LastBackup) {
				r.LastBackup = a.Cluster.LastBackup
			}
		}
	}
	for i, m := range status.Machines {
		a := answers[i]
		r.add(m.Name, m.findings()...)
		switch {
		case errors.Is(a.err, protocol.ErrUnknownCall):
			r.add(m.Name, plain(reason.OlderRelease))
			continue
		case a.err != nil:
			r.add(m.Name, protocol.Unknown(reason.NoAnswer, "The machine has not given its findings: %v.", a.err))
			continue
		}
		for _, f := range a.Findings {
			if !f.Unknown && slices.Contains(ofTheCluster, f.Code) {
				r.add("", f)
			} else {
				r.add(m.Name, f)
			}
		}
		r.add(m.Name, a.skew()...)
		if m.Node != nil && cluster != nil {
			r.add(m.Name, a.Versions.Drift(cluster.Versions)...)
		}
		if m.Node != nil && a.Program != "" {
			if programs[m.Arch] == nil {
				programs[m.Arch] = map[string][]string{}
			}
			programs[m.Arch][a.Program] = append(programs[m.Arch][a.Program], m.Name)
		}
	}
	for _, arch := range slices.Sorted(maps.Keys(programs)) {
		if builds := slices.SortedFunc(maps.Values(programs[arch]), slices.Compare); len(builds) > 1 {
			r.add("", protocol.Wrong(reason.VersionDrift, "Each of these groups has its own node program: %v.", builds))
		}
	}
	for _, m := range status.Silent {
		r.add(m.Name, protocol.Finding{Problem: SilentProblem(m)})
	}
	if status.NoRoster {
		f := protocol.Unknown(reason.Silent, "No server lists the members, so any of them may be missing.")
		f.Next = "See how the servers are with `prole-image status`."
		r.add("", f)
	}
	return r, applied
}

func plain(code reason.Code) protocol.Finding { return protocol.Wrong(code, "") }

// findings are those that `status` shows too. A change on trial is none, since it ends by itself.
func (m Entry) findings() (found []protocol.Finding) {
	switch {
	case m.Reason != nil:
		found = append(found, protocol.Finding{Problem: *m.Reason})
	case m.State != protocol.StateJoined:
		found = append(found, protocol.Wrong(reason.NotJoined, "It is at the step %s.", m.Step))
	case m.Node != nil && !m.Node.Ready:
		found = append(found, plain(reason.NotReady))
	}
	for _, warning := range m.Warnings {
		found = append(found, protocol.Finding{Problem: warning})
	}
	return found
}

// skew does not count the time that the answer took.
func (c checked) skew() []protocol.Finding {
	switch ahead, behind := c.Time.Sub(c.till), c.from.Sub(c.Time); {
	case ahead > protocol.MaxSkew:
		return []protocol.Finding{protocol.Wrong(reason.ClockDiffers, "It is %v ahead.", ahead.Round(10*time.Second))}
	case behind > protocol.MaxSkew:
		return []protocol.Finding{protocol.Wrong(reason.ClockDiffers, "It is %v behind.", behind.Round(10*time.Second))}
	}
	return nil
}

// compareConfig finds an edit that has not been applied, and another operator's apply that has not been fetched.
func (o *Operator) compareConfig(applied revision.Digest) []protocol.Finding {
	var portable config.Portable
	cfg, err := config.Load(o.Project.ConfigPath)
	if err == nil {
		portable, err = cfg.Portable(func(f config.File) (string, error) {
			digest, err := Files{}.AddExtra(f)
			return string(digest), err
		})
	}
	switch {
	case err != nil:
		f := protocol.Unknown(reason.ConfigDrift, "%s cannot be read with its secrets and files.", o.Project.ConfigPath)
		f.Next = "See what this computer lacks with `prole-image validate`."
		return []protocol.Finding{f}
	case revision.Sum(portable) != applied:
		const detail = "%s differs from what was last applied to all nodes."
		return []protocol.Finding{protocol.Wrong(reason.ConfigDrift, detail, o.Project.ConfigPath)}
	}
	return nil
}

// SilentProblem is that of a member that does not answer.
func SilentProblem(m protocol.Member) protocol.Problem {
	if !m.Ready {
		return plain(reason.Silent).Problem
	}
	return protocol.Problem{
		Code: reason.Silent, Message: "This member does not answer here, though Kubernetes still has it as Ready.",
		Next: fmt.Sprintf("It may have only just gone off. If this lasts, "+
			"check that this computer can reach its port %d.", protocol.Port),
	}
}
