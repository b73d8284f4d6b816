//go:build linux

// Package health checks the machine and its cluster beside the node's loop, and keeps the findings in the Node's
// conditions. It reads the node's snapshot, changes nothing on the machine, and writes to no disk.
package health

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// tick is the pause between looks. The kernel's log is read at each, before it can be overwritten.
	tick = 10 * time.Second
	// checkTimeout is above that of a call to etcd.
	checkTimeout = 15 * time.Second
)

type findings = []protocol.Finding

// Monitor may be used by any goroutine.
type Monitor struct {
	host     host.Host
	snapshot func() *api.Snapshot
	program  string
	log      *kernelLog
	checks   []*check
	cluster  atomic.Pointer[protocol.ClusterHealth]
}

// New reads only the start of the node's program.
func New(h host.Host, files k3s.Install, snapshot func() *api.Snapshot) *Monitor {
	m := &Monitor{host: h, snapshot: snapshot, program: programID(h), log: &kernelLog{host: h}}
	add := func(code reason.Code, every time.Duration, run func(context.Context, *api.Snapshot) findings) {
		m.checks = append(m.checks, &check{code: code, every: every, run: run})
	}
	add(reason.UnderVoltage, 0, power{h, m.log}.check)
	add(reason.TooHot, time.Minute, (&heat{host: h}).check)
	add(reason.LowSpace, time.Minute, (&room{host: h, paths: ownPaths}).check)
	// Apart, since a file server that is down holds its check up.
	add(reason.LowSpace, time.Minute, (&room{host: h, paths: requiredPaths}).check)
	add(reason.DiskErrors, time.Minute, (&faults{host: h, log: m.log}).check)
	add(reason.DiskWorn, time.Minute, (&wear{host: h, ask: askDrive}).check)
	add(reason.DiskSlow, time.Minute, (&syncs{host: h, read: files.Etcd().Syncs}).check)
	add(reason.CertificateEnding, time.Hour, certificates{h, files}.check)
	add(reason.QuorumAtRisk, time.Minute, (&cluster{host: h, began: h.Monotonic(), seen: &m.cluster}).check)
	return m
}

// programID covers the Go build ID, which is in the first page. It is empty for a file that cannot be read.
func programID(h host.Host) string {
	file, err := os.Open(h.Path(paths.NodeBinary))
	if err != nil {
		return ""
	}
	defer file.Close()
	sum := sha256.New()
	if _, err := io.CopyN(sum, file, 4096); err != nil {
		return ""
	}
	return fmt.Sprintf("%.6x", sum.Sum(nil))
}

// Run keeps the Node's conditions until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	defer m.log.close()
	conditions := conditions{host: m.host}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(tick):
		}
		if found := m.look(ctx, false); ctx.Err() == nil {
			conditions.keep(ctx, m.snapshot(), found)
		}
	}
}

// Health makes every check now.
func (m *Monitor) Health(ctx context.Context) protocol.Health {
	found := m.look(ctx, true)
	return protocol.Health{
		Findings: found, Time: m.host.Now(), Versions: m.snapshot().Versions, Program: m.program,
		Cluster: m.cluster.Load(),
	}
}

// look makes the checks that are due, or all, side by side. It returns within checkTimeout.
func (m *Monitor) look(ctx context.Context, all bool) (found findings) {
	now := m.snapshot()
	for _, c := range m.checks {
		c.start(ctx, now, all)
	}
	for _, c := range m.checks {
		found = append(found, c.await(ctx)...)
	}
	for _, addon := range now.Status.Addons {
		if addon.State == protocol.AddonFailed {
			found = append(found, protocol.Wrong(reason.AddonFailed, "It is %s.", addon.Name))
		}
	}
	return slices.Concat(found, now.Findings)
}

// check is a reading that may block for ever, as on a dying disk. It never runs twice at once,
// so run needs no lock for its own state, and a blocked one costs one thread.
type check struct {
	code  reason.Code
	every time.Duration
	run   func(context.Context, *api.Snapshot) findings

	mu sync.Mutex
	// done is nil unless it runs.
	done  chan struct{}
	began time.Time
	// state is the node's when it last ran. Much is checked only on a node that has joined.
	state protocol.State
	found findings
}

func (c *check) start(ctx context.Context, now *api.Snapshot, anyway bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done != nil || !anyway && c.state == now.Status.State && time.Since(c.began) < c.every {
		return
	}
	c.done, c.began, c.state = make(chan struct{}), time.Now(), now.Status.State
	go func() {
		limited, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		found := c.run(limited, now)
		c.mu.Lock()
		defer c.mu.Unlock()
		if ctx.Err() == nil { // a caller who has hung up is no finding
			c.found = found
		}
		close(c.done)
		c.done = nil
	}()
}

// await keeps what was last found wrong beside the news that the check is blocked.
func (c *check) await(ctx context.Context) findings {
	c.mu.Lock()
	done, left := c.done, checkTimeout-time.Since(c.began)
	c.mu.Unlock()
	if done != nil {
		select {
		case <-done:
		case <-ctx.Done():
		case <-time.After(left):
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if done != nil && c.done == done {
		blocked := protocol.Unknown(c.code, "The reading does not end, as when a disk or a server hangs.")
		return append(slices.Clone(c.found), blocked)
	}
	return c.found
}

// minute is how a finding gives a time.
func minute(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 UTC") }
