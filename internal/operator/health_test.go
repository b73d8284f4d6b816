package operator

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestHealthComparesTheMachines(t *testing.T) {
	current := protocol.Versions{K3s: "v1.34.1+k3s1", Revision: 4}
	for want, change := range map[string]func(*Entry, *checked){
		"[]":                           func(_ *Entry, c *checked) { c.Versions.Revision = 5 }, // from its image
		"[b version-drift]":            func(_ *Entry, c *checked) { c.Versions.K3s = "v1.33.5+k3s1" },
		"[ version-drift]":             func(_ *Entry, c *checked) { c.Program = "other" },
		"[b config-drift]":             func(_ *Entry, c *checked) { c.Versions.Revision = 3 },
		"[b clock-differs]":            func(_ *Entry, c *checked) { c.Time = c.Time.Add(-time.Minute) },
		"[b older-release]":            func(_ *Entry, c *checked) { c.err = protocol.ErrUnknownCall },
		"[b no-answer]":                func(_ *Entry, c *checked) { c.err = io.EOF },
		"[b not-ready]":                func(m *Entry, _ *checked) { m.Node.Ready = false },
		"[b not-joined]":               func(m *Entry, _ *checked) { m.State = protocol.StateStarting },
		"[b not-ready b config-drift]": func(m *Entry, c *checked) { m.Node.Ready, c.Versions.Applied = false, 5 },
	} {
		var status Report
		for _, name := range []string{"a", "b"} {
			own := protocol.Status{Name: name, State: protocol.StateJoined, Arch: "arm64"}
			status.Machines = append(status.Machines, Entry{Status: own, Node: &protocol.Member{Ready: true}})
		}
		now := time.Now()
		well := checked{protocol.Health{Time: now, Versions: current, Program: "x"}, nil, now, now}
		answers := []checked{well, well}
		answers[0].Cluster = &protocol.ClusterHealth{Versions: current}
		change(&status.Machines[1], &answers[1])
		report, _ := healthOf(status, answers)
		var got []string
		for _, f := range report.Findings {
			got = append(got, f.Node+" "+string(f.Code))
		}
		if fmt.Sprint(got) != want {
			t.Errorf("found %s, want %s", got, want)
		}
	}
}
