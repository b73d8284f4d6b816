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
		return v.draw(v.ui.statusLayout().lines(r), r.Joined)
	case !v.watch:
		v.count(r)
		return nil
	case reflect.DeepEqual(&r, v.last):
		return nil
	case v.last != nil && !v.json:
		fmt.Fprintln(v.ui.stdout)
	}
	return v.ui.printStatus(r, v.json)
}

// end leaves the whole of the last report in the scrollback, unless it is there already.
func (v *statusView) end() error {
	if v.live {
		fmt.Fprint(v.ui.stdout, leaveAlternateScreen)
	}
	if v.last == nil || v.watch && !v.live {
		return nil
	}
	return v.ui.printStatus(*v.last, v.json)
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
