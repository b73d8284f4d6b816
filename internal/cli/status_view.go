package cli

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// statusView shows the reports of a watch or a wait.
type statusView interface {
	show(operator.Report) error
	// end is given nil if there was no report.
	end(last *operator.Report) error
}

func newStatusView(ui *ui, o statusOptions) statusView {
	switch {
	case !o.watch:
		return &countView{ui: ui, statusOptions: o, joined: -1}
	case o.json || ui.screen == nil:
		return &changesView{ui: ui, json: o.json}
	}
	v := &liveView{ui, o.wait}
	fmt.Fprint(ui.stdout, enterAlternateScreen)
	_ = v.draw([]string{"Looking for machines..."}, 0) // the next drawing reports a dead terminal
	return v
}

// countView tells stderr how many have joined, and prints only the last report.
type countView struct {
	ui *ui
	statusOptions
	joined int
	// claims is what was last said of the machines that wait for one.
	claims string
	warned bool
}

func (v *countView) show(r operator.Report) error {
	if r.Joined != v.joined {
		v.joined = r.Joined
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
	return nil
}

const claimAllHint = "to erase and use those disks, run `prole-image claim --all`"

func (v *countView) end(last *operator.Report) error {
	if last == nil {
		return nil
	}
	return v.ui.printStatus(*last, v.json)
}

// changesView prints each report that differs from the one before.
type changesView struct {
	ui    *ui
	json  bool
	shown *operator.Report
}

func (v *changesView) show(r operator.Report) error {
	if reflect.DeepEqual(&r, v.shown) {
		return nil
	}
	if v.shown != nil && !v.json {
		fmt.Fprintln(v.ui.stdout)
	}
	v.shown = &r
	return v.ui.printStatus(r, v.json)
}

func (v *changesView) end(*operator.Report) error { return nil }

// liveView redraws in place. On the alternate screen, neither a resize nor a stray key can misplace the picture.
type liveView struct {
	ui   *ui
	wait int
}

const (
	enterAlternateScreen = "\x1b[?1049h"
	leaveAlternateScreen = "\x1b[?1049l"
	cursorHome           = "\x1b[H"
	eraseLine            = "\x1b[2K"
	eraseBelow           = "\x1b[J"
)

func (v *liveView) show(r operator.Report) error {
	return v.draw(v.ui.statusLayout().lines(r), r.Joined)
}

func (v *liveView) draw(lines []string, joined int) error {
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

// end leaves the whole of the last report in the scrollback.
func (v *liveView) end(last *operator.Report) error {
	fmt.Fprint(v.ui.stdout, leaveAlternateScreen)
	if last == nil {
		return nil
	}
	return v.ui.printStatus(*last, false)
}
