package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mattn/go-runewidth"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func (u *ui) printStatus(r operator.Report, o statusOptions) error {
	if o.json {
		return printJSON(u.stdout, r)
	}
	_, err := fmt.Fprintln(u.stdout, strings.Join(u.statusLines(r, o.wide), "\n"))
	return err
}

// statusLayout sets a report as text.
type statusLayout struct {
	// columns is 0 where lines may be of any length.
	columns int
	color   bool
	// more are shown after the usual columns.
	more []statusColumn
}

func (u *ui) statusLayout() statusLayout {
	if u.screen == nil {
		return statusLayout{}
	}
	columns, _ := u.screen.size()
	return statusLayout{columns: columns, color: u.screen.color}
}

func (u *ui) statusLines(r operator.Report, wide bool) []string {
	l := u.statusLayout()
	if wide {
		l.more = wideColumns
	}
	return l.lines(r)
}

type statusRow struct {
	name, role, address, k3s, data, state string
	color                                 int
	problems                              []protocol.Problem
	system                                protocol.System
}

type statusColumn struct {
	heading string
	cell    func(statusRow) string
}

var (
	usualColumns = []statusColumn{
		{"NAME", func(r statusRow) string { return r.name }},
		{"ROLE", func(r statusRow) string { return r.role }},
		{"ADDRESS", func(r statusRow) string { return r.address }},
		{"K3S", func(r statusRow) string { return r.k3s }},
		{"DATA", func(r statusRow) string { return r.data }},
		{"STATE", func(r statusRow) string { return r.state }},
	}
	wideColumns = []statusColumn{
		{"MODEL", func(r statusRow) string { return r.system.Model }},
		{"SERIAL", func(r statusRow) string { return r.system.Serial }},
		{"MAC", func(r statusRow) string { return r.system.MAC }},
		{"OS", func(r statusRow) string { return r.system.OS }},
		{"KERNEL", func(r statusRow) string { return r.system.Kernel }},
		{"UPTIME", func(r statusRow) string { return uptime(r.system.UptimeSeconds) }},
	}
)

// uptime is written as kubectl writes an age.
func uptime(seconds int64) string {
	if seconds <= 0 {
		return ""
	}
	return duration.HumanDuration(time.Duration(seconds) * time.Second)
}

var (
	stateColors = map[protocol.State]int{protocol.StateJoined: green, protocol.StateStarting: yellow}
	addonColors = map[protocol.AddonState]int{
		protocol.AddonReady: green, protocol.AddonWaiting: yellow, protocol.AddonFailed: red}
)

func statusRows(r operator.Report) (rows []statusRow) {
	for _, m := range r.Machines {
		row := statusRow{m.Name, string(m.Role), m.Address, m.K3sVersion, m.Data(), string(m.State),
			cmp.Or(stateColors[m.State], red), m.Problems(), m.System}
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
			[]protocol.Problem{operator.SilentProblem(m)}, protocol.System{}})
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
	lines := l.tables(rows)
	if lines == nil {
		lines = l.tables(abridged(rows))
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

// tables sets the usual columns in one table, and more in as few as there is room for. It may return nil.
func (l statusLayout) tables(rows []statusRow) (lines []string) {
	first, more := usualColumns, l.more
	for {
		table := l.table(rows, first)
		n := 0
		for ; n < len(more); n++ {
			wider := l.table(rows, slices.Concat(first, more[:n+1]))
			if wider == nil {
				break
			}
			table = wider
		}
		if table == nil || n == 0 && lines != nil {
			return nil
		}
		lines = append(lines, table...)
		if first, more = usualColumns[:1], more[n:]; len(more) == 0 {
			return lines
		}
		lines = append(lines, "")
	}
}

// table returns nil if it would be too wide.
func (l statusLayout) table(rows []statusRow, columns []statusColumn) []string {
	lines, total := make([]string, 1+len(rows)), 0
	for i, column := range columns {
		cells, width := []string{column.heading}, len(column.heading)
		for _, row := range rows {
			cell := cmp.Or(column.cell(row), "-")
			cells, width = append(cells, cell), max(width, runewidth.StringWidth(cell))
		}
		if total += width; l.columns > 0 && total+2*i > l.columns {
			return nil
		}
		for j, cell := range cells {
			gap := strings.Repeat(" ", width+2-runewidth.StringWidth(cell))
			if column.heading == "STATE" && j > 0 {
				cell = paint(l.color, rows[j-1].color, cell)
			}
			lines[j] += cell + gap
		}
	}
	for j := range lines {
		lines[j] = strings.TrimRight(lines[j], " ")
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
		lines = append(lines, l.wrap(listed(row.role, row.address, row.k3s, row.data), "  ")...)
		for _, column := range l.more {
			if cell := column.cell(row); cell != "" {
				lines = append(lines, l.wrap(strings.ToLower(column.heading)+": "+cell, "  ")...)
			}
		}
	}
	return lines
}

// listed joins the facts that are known.
func listed(facts ...string) string {
	return strings.Join(slices.DeleteFunc(facts, func(s string) bool { return s == "" }), ", ")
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
