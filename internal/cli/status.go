package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

type statusOptions struct {
	json, wide, watch bool
	wait              int
	timeout           time.Duration
}

func statusCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show every machine of this cluster, and why any is blocked",
		Long: `Show every machine of this cluster, joined or not, and why any is blocked.

A member that does not answer is listed as silent. Where multicast does not
reach, one server's address in --peer finds all members.`,
		Example: `  prole-image status --watch
  prole-image status --wide
  prole-image status --nodes
  prole-image status --wait 3 --timeout 10m --json
  prole-image status --peer 192.0.2.10`,
	}
	var o statusOptions
	flags := cmd.Flags()
	flags.BoolVar(&o.json, "json", false, "print JSON")
	flags.BoolVar(&o.wide, "wide", false, "also show model, serial number, MAC address, OS, kernel and uptime")
	nodes := flags.Bool("nodes", false, "print an entry for each machine, to paste under nodes in the config")
	flags.BoolVarP(&o.watch, "watch", "w", false, "keep showing changes, until Ctrl-C")
	flags.IntVar(&o.wait, "wait", 0, "wait until `N` machines have joined")
	flags.DurationVar(&o.timeout, "timeout", 15*time.Minute, "how long --wait waits; 0 is for ever")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		var fault string
		switch {
		case *nodes && (o.json || o.wide || o.watch || flags.Changed("wait")):
			return badUsage(errors.New("--nodes does not go with --json, --wide, --watch or --wait"),
				"run `prole-image status --nodes` by itself")
		case flags.Changed("wait") && o.wait < 1:
			fault = "--wait needs a number of machines, from 1 up"
		case flags.Changed("timeout") && o.wait == 0:
			fault = "--timeout goes only with --wait"
		case o.timeout < 0:
			fault = "--timeout cannot be negative"
		default:
			return nil
		}
		return badUsage(errors.New(fault), "write it like `prole-image status --wait 3 --timeout 10m`")
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		if o.watch || o.wait > 0 {
			return followStatus(ctx, ui, op.Report, o)
		}
		report, err := op.Report(ctx)
		if err != nil {
			return err
		}
		if *nodes {
			return ui.printNodeEntries(report, op.Project.Config.Nodes)
		}
		return ui.printStatus(report, o)
	})
}

// statusPause is the time between the rounds of a watch or a wait.
const statusPause = time.Second

// followStatus asks again and again, until enough machines have joined, the time is up, or Ctrl-C.
func followStatus(ctx context.Context, ui *ui, ask func(context.Context) (operator.Report, error),
	o statusOptions) (err error) {
	if o.wait > 0 && o.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.timeout)
		defer cancel()
	}
	view := newStatusView(ui, o)
	defer func() { err = cmp.Or(err, view.end()) }()
	var told string
	for {
		report, err := ask(ctx)
		switch {
		case ctx.Err() != nil && o.wait == 0:
			return nil //nolint:nilerr // Ctrl-C is how a watch ends
		case ctx.Err() != nil:
			return o.timedOut(view.last)
		case err != nil && !errors.Is(err, operator.ErrNobody):
			return err
		case err != nil && err.Error() != operator.ErrNobody.Error() && err.Error() != told:
			told = err.Error()
			ui.warn(told + "; " + hint.Next(err))
		}
		err = view.show(report)
		if err != nil || o.wait > 0 && report.Joined >= o.wait {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(statusPause):
		}
	}
}

func (o statusOptions) timedOut(last *operator.Report) error {
	if last == nil {
		return hint.With(fmt.Errorf("%s is too short to look for the machines", o.timeout), "give a longer --timeout")
	}
	next := "see what the others wait for with `prole-image status`, or give a longer --timeout"
	if len(last.Machines) == 0 {
		next = hint.Next(operator.ErrNobody)
	} else if last.OnlyClaimsMissing(o.wait) != nil {
		next = claimAllHint
	}
	return hint.With(fmt.Errorf("after %s, %d of %d machines have joined", o.timeout, last.Joined, o.wait), "%s", next)
}

// statusView shows the reports of a watch or a wait. A wait counts on stderr, and prints only the last report.
// A watch redraws a terminal, and elsewhere prints each report that differs from the one before.
type statusView struct {
	ui *ui
	statusOptions
	// live redraws in place. On the alternate screen, neither a resize nor a stray key can misplace the picture.
	live bool
	last *operator.Report
	// claims is what was last said of the machines that wait for one.
	claims string
	warned bool
}

func newStatusView(ui *ui, o statusOptions) *statusView {
	v := &statusView{ui: ui, statusOptions: o, live: o.watch && !o.json && ui.screen != nil}
	if v.live {
		fmt.Fprint(ui.stdout, enterAlternateScreen)
		_ = v.draw([]string{"Looking for machines..."}, 0) // the next drawing reports a dead terminal
	}
	return v
}

func (v *statusView) show(r operator.Report) error {
	defer func() { v.last = &r }()
	switch {
	case v.live:
		return v.draw(v.ui.statusLines(r, v.wide), r.Joined)
	case !v.watch:
		v.count(r)
		return nil
	case v.last != nil && reflect.DeepEqual(withoutUptime(r), withoutUptime(*v.last)):
		return nil
	case v.last != nil && !v.json:
		fmt.Fprintln(v.ui.stdout)
	}
	return v.ui.printStatus(r, v.statusOptions)
}

// withoutUptime leaves out what differs each time. A reboot shows in the boot ID.
func withoutUptime(r operator.Report) operator.Report {
	r.Machines = slices.Clone(r.Machines)
	for i := range r.Machines {
		r.Machines[i].UptimeSeconds = 0
	}
	return r
}

// end leaves the whole of the last report in the scrollback, unless it is there already.
func (v *statusView) end() error {
	if v.live {
		fmt.Fprint(v.ui.stdout, leaveAlternateScreen)
	}
	if v.last == nil || v.watch && !v.live {
		return nil
	}
	return v.ui.printStatus(*v.last, v.statusOptions)
}

func (v *statusView) count(r operator.Report) {
	if v.last == nil || r.Joined != v.last.Joined {
		v.ui.say("%d of %d machines have joined", r.Joined, v.wait)
	}
	notPinned := func(p protocol.Problem) bool { return p.Code == reason.NotPinned }
	for _, m := range r.Machines {
		if !v.warned && slices.ContainsFunc(m.Warnings, notPinned) {
			v.warned = true
			v.ui.warn(m.Name + " is of another cluster than the lock names, and does not count; " +
				"see `prole-image status`")
		}
	}
	var claims string
	for _, s := range r.OnlyClaimsMissing(v.wait) {
		claims += fmt.Sprintf("  %s: %s\n", s.Name, s.Reason.Message)
	}
	if claims != "" && claims != v.claims && r.Joined < v.wait {
		v.claims = claims
		v.ui.say("Only data disks are missing:\n%snext: %s, here after Ctrl-C or in another terminal",
			claims, claimAllHint)
	}
}

const claimAllHint = "to erase and use those disks, run `prole-image claim --all`"

const (
	enterAlternateScreen = "\x1b[?1049h"
	leaveAlternateScreen = "\x1b[?1049l"
	cursorHome           = "\x1b[H"
	eraseLine            = "\x1b[2K"
	eraseBelow           = "\x1b[J"
)

func (v *statusView) draw(lines []string, joined int) error {
	footer := fmt.Sprintf("%d joined.", joined)
	if v.wait > 0 {
		footer = fmt.Sprintf("%d of %d joined.", joined, v.wait)
	}
	columns, rows := v.ui.screen.size()
	// The footer, a blank line above it, and the cursor's below.
	if room := max(rows-3, 0); len(lines) > room {
		footer += fmt.Sprintf(" %d more lines do not fit.", len(lines)-room)
		lines = lines[:room]
	}
	lines = append(lines, "", wrap(footer+" Ctrl-C ends.", "", columns)[0], "")
	_, err := fmt.Fprint(v.ui.stdout, cursorHome+eraseLine+strings.Join(lines, "\n"+eraseLine)+eraseBelow)
	return err
}
