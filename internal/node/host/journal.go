//go:build linux

package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/units"
)

// journal answers a protocol.LogQuery with journalctl. Each of the caller's values is part of one option.
type journal struct {
	// dir is paths.Journal.
	dir string
	run func(ctx context.Context, stdout io.Writer, name string, args ...string) error
}

func (j journal) read(ctx context.Context, q protocol.LogQuery, w io.Writer) error {
	args, err := j.filters(q)
	if err != nil {
		return err
	}
	out, lines, since := &timedWriter{w, time.Now()}, q.Lines, q.Since
	if q.Ago > 0 {
		since = time.Now().Add(-q.Ago)
	}
	// Given both, older releases of journalctl show the first lines since then, and not the last.
	if !since.IsZero() && lines <= math.MaxInt32 {
		if first := j.firstOfLast(ctx, args, lines); first.After(since) {
			since = time.Time{}
		} else {
			lines = protocol.AllLines
		}
	}
	for {
		shown := slices.Concat(args, []string{"--output=short-iso", linesOption(lines)})
		if !since.IsZero() {
			shown = append(shown, fmt.Sprintf("--since=@%d.%06d", max(0, since.Unix()), since.Nanosecond()/1000))
		}
		if !q.Follow {
			return j.run(ctx, w, "journalctl", shown...)
		}
		if err := j.follow(ctx, out, shown); !errors.Is(err, errRemounted) {
			return err
		}
		lines, since = protocol.AllLines, out.last
	}
}

func (j journal) filters(q protocol.LogQuery) ([]string, error) {
	args := []string{"--no-pager", "--quiet", "--no-hostname"}
	switch {
	case q.Kernel:
		args = append(args, "_TRANSPORT=kernel") // --dmesg would keep to this boot
	case len(q.Units) == 0:
		// A pattern would match only the units that have logged already.
		q.Units = []string{
			units.Firstboot, units.Drain, units.HostKeys, units.Undo, units.Update,
			units.K3sServer, units.K3sAgent, units.Tailscaled,
		}
	}
	for _, unit := range q.Units {
		args = append(args, "--unit="+unit)
	}
	if q.Boot == nil {
		return args, nil
	}
	boot := strconv.Itoa(*q.Boot)
	if q.EarlierBoot() {
		// journalctl would answer with nothing, and no error.
		if kept, _ := filepath.Glob(j.dir + "/*/*.journal*"); len(kept) == 0 {
			return nil, errors.New("it has no earlier boot, as its journal is in memory. That is so without " +
				"the data disk, on an SD card or a stick, and where the machine's owner has set it")
		}
		list, _ := os.ReadFile(filepath.Join(j.dir, paths.JournalBoots)) // without it, journalctl goes by the clock
		if ids := strings.Fields(string(list)); len(ids)-1+*q.Boot >= 0 {
			boot = strings.ReplaceAll(ids[len(ids)-1+*q.Boot], "-", "")
		}
	}
	return append(args, "--boot="+boot), nil
}

func linesOption(lines uint32) string {
	if lines > math.MaxInt32 {
		return "--lines=all"
	}
	return fmt.Sprint("--lines=", lines)
}

// firstOfLast returns when the first of the last so many entries was made, or now if there is none.
func (j journal) firstOfLast(ctx context.Context, args []string, lines uint32) time.Time {
	var start head
	// A failure shows in the run that follows.
	_ = j.run(ctx, &start, "journalctl", slices.Concat(args, []string{"--output=short-unix", linesOption(lines)})...)
	var seconds, micros int64
	if _, err := fmt.Sscanf(string(start), "%d.%d", &seconds, &micros); err != nil {
		return time.Now()
	}
	return time.Unix(seconds, micros*1000)
}

// head takes the start of what is written to it, and fails after that.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	const enough = 32
	if *h = append(*h, p...); len(*h) >= enough {
		return len(p), io.ErrClosedPipe
	}
	return len(p), nil
}

var errRemounted = errors.New("the journal's directory has been mounted or unmounted")

// follow ends when the data disk comes or goes. journalctl would miss the new files, and hold on to the old.
func (j journal) follow(ctx context.Context, w io.Writer, args []string) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	before, _ := os.Stat(j.dir) // there may be none
	go func() {
		for ctx.Err() == nil {
			time.Sleep(time.Second)
			if now, _ := os.Stat(j.dir); (now != nil || before != nil) && !os.SameFile(before, now) {
				cancel(errRemounted)
			}
		}
	}()
	err := j.run(ctx, w, "journalctl", append(args, "--follow")...)
	return errors.Join(err, context.Cause(ctx))
}

// timedWriter knows when it was last written to.
type timedWriter struct {
	w    io.Writer
	last time.Time
}

func (t *timedWriter) Write(p []byte) (int, error) {
	t.last = time.Now()
	return t.w.Write(p)
}
