//go:build linux

package sim

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

// process is one run of the node's program. Once its ctx has ended, nothing that it asks of its Host has an effect.
type process struct {
	m    *Machine
	boot *boot
	ctx  context.Context
	// fedAt is when it last fed the watchdog. stuck is set if a fault has held it up since.
	fedAt atomic.Int64
	stuck atomic.Bool
	idle  idleWatch
}

func (b *boot) newProcess(ctx context.Context) *process { return &process{m: b.m, boot: b, ctx: ctx} }

func (p *process) host() host.Host {
	m := p.m
	return host.Host{
		Root: m.root, Log: slog.New(logHandler{p}), Run: p.run, Services: services{p},
		Storage: func(cfg config.Storage, _ string, _ *manifest.InPlace) host.Storage { return disks{p, cfg.AllowSD} },
		StopPods: func(context.Context, string, time.Duration, func()) error {
			sleep(p.ctx, 3*time.Second)
			return p.ctx.Err()
		},
		Network: links{p}, Peers: port{m.w, p}, HTTP: p,
		Now: m.Now, Monotonic: time.Now, After: p.pause, SetClock: m.setSystemClock, RTC: m.readRTC,
		Synchronized: func() bool { return m.get().clock.source == NTP },
		Watch:        p.watch,
		Statfs:       func(string, *unix.Statfs_t) error { return nil },
		SetHostname:  func(string) error { return nil },
		Notify:       func(string) {},
		Watchdog:     p.feedWatchdog,
		Journal:      func(context.Context, protocol.LogQuery, io.Writer) error { return errors.ErrUnsupported },
	}
}

// watch serves for the link too.
func (p *process) watch(_ context.Context, changed func()) error {
	p.m.set(func() { p.boot.wake = changed })
	return nil
}

// longestPause leaves a server time to probe its API within the minute for which it is said to serve.
const longestPause = 45 * time.Second

func (p *process) pause(d time.Duration) <-chan time.Time {
	p.checkIdlePass()
	if p.m.w.setup.Stretch {
		d = max(d, min(time.Since(p.m.get().newsAt), longestPause))
	}
	return time.After(d)
}

// run plays the programs that the node starts.
func (p *process) run(ctx context.Context, name string, args ...string) ([]byte, error) {
	switch {
	case p.ctx.Err() != nil:
		return nil, p.ctx.Err()
	case filepath.Base(name) == "k3s":
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(p.ctx, cancel)()
		return p.m.K3s.Exec(ctx, name, args...)
	case debs.Runs(name):
		return p.apt(ctx, name, args)
	case name == "journalctl":
		return p.boot.k3sJournal(args), nil
	case name == "systemctl" && args[0] == "stop":
		return nil, errors.Join(services{p}.Stop(ctx, units.K3sServer), services{p}.Stop(ctx, units.K3sAgent))
	case name == "systemctl", name == "modprobe":
		return nil, nil
	}
	p.m.w.Failf("%s runs %s %q, which the simulation does not play", p.m, name, args)
	return nil, errors.ErrUnsupported
}

// RoundTrip is the way to k3s, and to the download site.
func (p *process) RoundTrip(r *http.Request) (*http.Response, error) {
	m := p.m
	switch {
	case p.ctx.Err() != nil:
		return nil, p.ctx.Err()
	case !fakek3s.Serves(r) && m.w.Site == nil:
		return nil, netError("dial", syscall.ENETUNREACH)
	case !fakek3s.Serves(r):
		return m.w.Site(r)
	}
	answer, err := m.K3s.RoundTrip(r)
	if r.URL.Path == "/readyz" && err == nil && answer.StatusCode == http.StatusOK {
		m.noteProbe()
	}
	// The first lock is created, under a path without its name.
	if r.Method == http.MethodPost && strings.HasSuffix(r.URL.Path, "/configmaps") ||
		r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/prole-stop-lock") {
		m.noteLock()
	}
	return answer, err
}

// logHandler puts the node's log into the trace.
type logHandler struct{ *process }

func (logHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }
func (h logHandler) WithAttrs([]slog.Attr) slog.Handler             { return h }
func (h logHandler) WithGroup(string) slog.Handler                  { return h }

func (h logHandler) Handle(_ context.Context, r slog.Record) error {
	// The first pass of each boot names every step.
	if h.ctx.Err() == nil && !strings.HasPrefix(r.Message, "step ") {
		line := r.Message
		for attr := range r.Attrs {
			line += " " + attr.String()
		}
		h.m.log("%.220s", strings.ReplaceAll(line, h.m.root, ""))
		h.m.set(func() { h.m.newsAt = time.Now() })
	}
	return nil
}
