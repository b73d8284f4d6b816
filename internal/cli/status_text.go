package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/mattn/go-runewidth"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func (u *ui) printStatus(r operator.Report, asJSON bool) error {
	if asJSON {
		return printJSON(u.stdout, r)
	}
	_, err := fmt.Fprintln(u.stdout, strings.Join(u.statusLayout().lines(r), "\n"))
	return err
}

// statusLayout sets a report as text.
type statusLayout struct {
	// columns is 0 where lines may be of any length.
	columns int
	color   bool
}

func (u *ui) statusLayout() statusLayout {
	if u.screen == nil {
		return statusLayout{}
	}
	columns, _ := u.screen.size()
	return statusLayout{columns, u.screen.color}
}

type statusRow struct {
	name, role, address, k3s, data, state string
	color                                 int
	problems                              []protocol.Problem
}

var (
	stateColors = map[protocol.State]int{protocol.StateJoined: green, protocol.StateStarting: yellow}
	addonColors = map[protocol.AddonState]int{
		protocol.AddonReady: green, protocol.AddonWaiting: yellow, protocol.AddonFailed: red}
)

func statusRows(r operator.Report) (rows []statusRow) {
	for _, m := range r.Machines {
		row := statusRow{m.Name, string(m.Role), m.Address, m.K3sVersion, m.Data(), string(m.State),
			cmp.Or(stateColors[m.State], red), m.Problems()}
		switch {
		case m.Step != "":
			row.state += ": " + m.Step
		case m.Trial != nil:
			row.state, row.color = row.state+", on trial", yellow
		case m.Node != nil && !m.Node.Ready:
			row.state, row.color = row.state+", not ready", yellow
		case m.Node != nil && m.Node.Cordoned:
			row.state, row.color = row.state+", cordoned", yellow
		}
		rows = append(rows, row)
	}
	for _, m := range r.Silent {
		rows = append(rows, statusRow{m.Name, string(m.Role), m.Address, m.K3sVersion, "", "silent", red,
			[]protocol.Problem{operator.SilentProblem(m)}})
	}
	slices.SortStableFunc(rows, func(a, b statusRow) int { return cmp.Compare(a.name, b.name) })
	return rows
}

func (l statusLayout) lines(r operator.Report) []string {
	rows := statusRows(r)
	if len(rows) == 0 {
		return slices.Concat(l.wrap("No machine of this cluster key answers.", ""),
			l.wrap("Next: "+hint.Next(operator.ErrNobody)+".", "  "))
	}
	lines := l.table(rows)
	if lines == nil {
		lines = l.table(abridged(rows))
	}
	if lines == nil {
		lines = l.list(rows)
	}
	lines = slices.Concat(lines, l.problems(rows), l.addons(r.Addons))
	if r.NoRoster {
		lines = slices.Concat(lines, []string{""},
			l.wrap("No server lists the members now, so silent ones may be missing.", ""))
	}
	return lines
}

// table returns nil if it would be too wide.
func (l statusLayout) table(rows []statusRow) (lines []string) {
	heading := statusRow{name: "NAME", role: "ROLE", address: "ADDRESS", k3s: "K3S", data: "DATA", state: "STATE"}
	rows = append([]statusRow{heading}, rows...)
	cells := func(r statusRow) [5]string { return [...]string{r.name, r.role, r.address, r.k3s, r.data} }
	var widths [5]int
	for _, row := range rows {
		for i, cell := range cells(row) {
			widths[i] = max(widths[i], runewidth.StringWidth(cell))
		}
	}
	for _, row := range rows {
		line := ""
		for i, cell := range cells(row) {
			line += runewidth.FillRight(cmp.Or(cell, "-"), widths[i]+2)
		}
		if l.columns > 0 && runewidth.StringWidth(line+row.state) > l.columns {
			return nil
		}
		lines = append(lines, line+paint(l.color, row.color, row.state))
	}
	return lines
}

// abridged leaves out what says least.
func abridged(rows []statusRow) []statusRow {
	rows = slices.Clone(rows)
	for i := range rows {
		rows[i].k3s, _, _ = strings.Cut(rows[i].k3s, "+")
		rows[i].data = strings.TrimPrefix(rows[i].data, "/dev/")
	}
	return rows
}

// list is for names that no table has room for. They are never cut, since commands take them.
func (l statusLayout) list(rows []statusRow) (lines []string) {
	for _, row := range rows {
		for _, line := range l.wrap(row.name+": "+row.state, "") {
			lines = append(lines, paint(l.color, row.color, line))
		}
		facts := []string{row.role, row.address, row.k3s, row.data}
		facts = slices.DeleteFunc(facts, func(s string) bool { return s == "" })
		lines = append(lines, l.wrap(strings.Join(facts, ", "), "  ")...)
	}
	return lines
}

// problems explains each one once, under the names of all who have it.
func (l statusLayout) problems(rows []statusRow) (lines []string) {
	var order []protocol.Problem
	names := map[protocol.Problem][]string{}
	for _, row := range rows {
		for _, p := range row.problems {
			if names[p] == nil {
				order = append(order, p)
			}
			names[p] = append(names[p], row.name)
		}
	}
	for _, p := range order {
		next := p.Next
		// The command is there to be pasted, so only a name that means nothing to a shell goes into it.
		if name := names[p][0]; len(names[p]) == 1 && len(validation.IsDNS1123Subdomain(name)) == 0 {
			next = strings.ReplaceAll(next, " NODE", " "+name)
		}
		lines = slices.Concat(lines, []string{""}, l.wrap(strings.Join(names[p], ", ")+": "+string(p.Code), ""),
			l.wrap(p.Message, "  "), l.wrap("Next: "+next, "  "))
	}
	return lines
}

func (l statusLayout) wrap(text, indent string) []string { return wrap(text, indent, l.columns) }

// addons lists each one's state, and under it what it waits for or why it has failed.
func (l statusLayout) addons(addons []protocol.Addon) []string {
	if len(addons) == 0 {
		return nil
	}
	const heading = "ADD-ON"
	width := len(heading)
	for _, a := range addons {
		width = max(width, runewidth.StringWidth(a.Name))
	}
	lines := []string{"", runewidth.FillRight(heading, width+2) + "STATE"}
	for _, a := range addons {
		state := string(a.State)
		if a.Step != "" {
			state += ": " + a.Step
		}
		lines = append(lines, runewidth.FillRight(a.Name, width+2)+paint(l.color, addonColors[a.State], state))
		if a.Detail != "" {
			lines = append(lines, l.wrap(a.Detail, "  ")...)
		}
	}
	if slices.ContainsFunc(addons, func(a protocol.Addon) bool { return a.State == protocol.AddonFailed }) {
		lines = append(lines, l.wrap("Next: "+reason.AddonFailed.Reason().Next, "")...)
	}
	return lines
}
