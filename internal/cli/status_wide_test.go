package cli

import (
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/mattn/go-runewidth"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func shelf() operator.Report {
	var pi operator.Entry
	pi.Status = protocol.Status{
		Name: "pi1", Role: "server", Address: "192.0.2.11", State: protocol.StateJoined, System: protocol.System{
			Model: "Raspberry Pi 4 Model B Rev 1.4", Serial: "10000000abcdef01", MAC: "dc:a6:32:01:02:03",
			OS: "Debian GNU/Linux 13 (trixie)", Kernel: "6.12.47+rpt-rpi-v8", UptimeSeconds: 3*86400 + 4*3600 + 5,
			IDs: []string{"dc:a6:32:01:02:03", "10000000abcdef01"},
		},
	}
	return operator.Report{Machines: []operator.Entry{pi}}
}

func TestWideStatusAtEightyColumns(t *testing.T) {
	const want = `NAME  ROLE    ADDRESS     K3S  DATA  STATE   MODEL
pi1   server  192.0.2.11  -    -     joined  Raspberry Pi 4 Model B Rev 1.4

NAME  SERIAL            MAC                OS
pi1   10000000abcdef01  dc:a6:32:01:02:03  Debian GNU/Linux 13 (trixie)

NAME  KERNEL              UPTIME
pi1   6.12.47+rpt-rpi-v8  3d4h`
	if got := strings.Join(statusLayout{columns: 80, more: wideColumns}.lines(shelf()), "\n"); got != want {
		t.Errorf("got:\n%s", got)
	}
	if got := (statusLayout{more: wideColumns}).lines(shelf()); len(got) != 2 {
		t.Errorf("without a terminal, it is not one table: %q", got)
	}
}

func TestWideStatusFitsAnyWidthAndLosesNothing(t *testing.T) {
	r := shelf()
	r.Machines[0].Model = strings.Repeat("日本", 20)
	s := r.Machines[0].System
	for columns := 10; columns < 230; columns++ {
		lines := statusLayout{columns: columns, more: wideColumns}.lines(r)
		all := strings.ReplaceAll(strings.Join(lines, ""), " ", "")
		lost := func(fact string) bool { return !strings.Contains(all, strings.ReplaceAll(fact, " ", "")) }
		if slices.ContainsFunc(lines, func(line string) bool { return runewidth.StringWidth(line) > columns }) ||
			slices.ContainsFunc([]string{s.Model, s.Serial, s.MAC, s.OS, s.Kernel, "3d4h"}, lost) {
			t.Fatalf("at %d columns:\n%s", columns, strings.Join(lines, "\n"))
		}
	}
}

func TestAWatchTakesUptimeForNoChange(t *testing.T) {
	var out strings.Builder
	view := newStatusView(&ui{stdout: &out}, statusOptions{watch: true, json: true})
	for i, bootID := range []string{"a", "a", "b"} {
		r := shelf()
		r.Machines[0].BootID, r.Machines[0].UptimeSeconds = bootID, int64(i+1)
		if err := view.show(r); err != nil {
			t.Fatal(err)
		}
	}
	if strings.Count(out.String(), `"uptimeSeconds"`) != 2 {
		t.Errorf("it prints:\n%s", &out)
	}
}

func TestNodeEntriesAreValidAndMatchEachMachineAlone(t *testing.T) {
	const shared = "12345678-1234-5678-90ab-cddeefaabbcc"
	r, want := shelf(), []string{"pi1"}
	add := func(name, wantName string, ids ...string) {
		var m operator.Entry
		m.Name, m.IDs, m.Kernel = name, ids, "6.12"
		r.Machines, want = append(r.Machines, m), append(want, wantName)
	}
	add("007", "007", shared, "1234e567")
	add("true", "true", shared, "a:b", `#"x': y`, `"x" \ #y`)
	add("null", "null", "12:34:56:12:34:56")
	add("nas.example.org", "", "00:00:5e:00:53:01")
	add("twin", "", "00:00:5e:00:53:02")
	add("twin", "twin", "00:00:5e:00:53:03")
	r.Machines[len(r.Machines)-1].Node = &protocol.Member{}
	r.Silent = []protocol.Member{{Name: "off"}}

	// Half are pasted first, and the rest after them.
	text, cfg := "version: 1\n", &config.Config{}
	for _, count := range []int{3, len(r.Machines), len(r.Machines)} {
		var out, warnings strings.Builder
		some := operator.Report{Machines: r.Machines[:count], Silent: r.Silent}
		err := newUI(nil, &out, &warnings).printNodeEntries(some, cfg.Nodes)
		if text += out.String(); err == nil {
			cfg, err = config.Parse([]byte(text), "prole.yaml")
		}
		if err != nil || len(cfg.Nodes) != count || !strings.Contains(warnings.String(), "off is left out") {
			t.Fatalf("%v, with the warnings %q:\n%s", err, &warnings, text)
		}
	}
	var found []string
	for i, m := range r.Machines {
		entry := config.FindNode(cfg.Nodes, "", m.IDs...)
		if entry.Match == "" || entry.Name != want[i] || entry.Role != "" || slices.Contains(found, entry.Match) {
			t.Errorf("%s gets %+v from:\n%s", m.Name, entry, text)
		}
		found = append(found, entry.Match)
	}
}

func FuzzNodeEntries(f *testing.F) {
	f.Add("pi1", "dc:a6:32:01:02:03", "Pi\nservers: 3")
	f.Add("a\n    role: server", "\xff\"\\ {env: HOME}", "\u2028\u0085")
	f.Add("pi1", "dc:a6:32:01:02:03", "Mod\xe8le")
	f.Fuzz(func(t *testing.T, name, id, model string) {
		r := shelf()
		r.Machines[0].Name, r.Machines[0].Model, r.Machines[0].IDs[0] = name, model, id
		protocol.Scrub(&r)
		var out strings.Builder
		_ = newUI(nil, &out, io.Discard).printNodeEntries(r, nil)
		cfg, err := config.Parse([]byte("version: 1\n"+out.String()), "prole.yaml")
		if err != nil || cfg.Servers != 1 || config.FindNode(cfg.Nodes, "", r.Machines[0].IDs...).Match == "" {
			t.Fatalf("%v:\n%s", err, &out)
		}
	})
}
