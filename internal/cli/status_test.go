package cli

import (
	"context"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mattn/go-runewidth"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func sampleReport(name string) operator.Report {
	entry := func(name, address string, state protocol.State, step string, err error) operator.Entry {
		s := protocol.Status{Name: name, Role: "agent", Address: address, K3sVersion: "v1.36.4+k3s1",
			State: state, Step: step}
		if err != nil {
			s.Reason = new(protocol.NewProblem(err))
		}
		return operator.Entry{Status: s}
	}
	server := entry("pi1", "192.0.2.101", protocol.StateJoined, "", nil)
	server.Role, server.DataDisk = "server", "/dev/nvme0n1p1"
	server.Node = &protocol.Member{Ready: true, Cordoned: true}
	return operator.Report{Joined: 1, Machines: []operator.Entry{
		server, entry(name, "192.0.2.102", protocol.StateBlocked, "storage",
			reason.DataDiskChoice.Errorf("The disks are sda (ext4 photos) and sdb (blank).")),
	}, Silent: []protocol.Member{{Name: "pi2", Role: "agent", Address: "192.0.2.103"}, {Name: "pi3", Role: "server"}}}
}

func TestStatusAtEightyColumns(t *testing.T) {
	const want = `NAME            ROLE    ADDRESS      K3S      DATA       STATE
pi1             server  192.0.2.101  v1.36.4  nvme0n1p1  joined, cordoned
pi2             agent   192.0.2.103  -        -          silent
pi3             server  -            -        -          silent
prole-1a2b3c4d  agent   192.0.2.102  v1.36.4  -          blocked: storage

pi2, pi3: silent
  This member of the cluster does not answer.
  Next: Check its power and its cable.

prole-1a2b3c4d: data-disk-choice
`
	got := strings.Join(statusLayout{columns: 80}.lines(sampleReport("prole-1a2b3c4d")), "\n")
	if !strings.HasPrefix(got, want) || !strings.Contains(got, "`prole-image claim prole-1a2b3c4d DISK`") {
		t.Errorf("got:\n%s", got)
	}
}

func TestStatusFitsAnyWidthAndCutsNoName(t *testing.T) {
	for _, name := range []string{"pi4", strings.Repeat("long", 15), strings.Repeat("日本", 30), "$(reboot)"} {
		for columns := 10; columns < 130; columns++ {
			lines := statusLayout{columns: columns}.lines(sampleReport(name))
			for _, line := range lines {
				if runewidth.StringWidth(line) > columns {
					t.Fatalf("%q is wider than %d", line, columns)
				}
			}
			if all := strings.Join(lines, ""); !strings.Contains(all, name) || strings.Contains(all, "claim $(") {
				t.Fatalf("at %d columns:\n%s", columns, strings.Join(lines, "\n"))
			}
		}
	}
}

func TestFollowStatus(t *testing.T) {
	// Nobody answers, then one machine twice, and then two for good.
	follow := func(o statusOptions) (stdout, stderr string, err error) {
		synctest.Test(t, func(t *testing.T) {
			ctx, interrupt := context.WithTimeout(t.Context(), time.Hour)
			defer interrupt()
			var out, messages strings.Builder
			round := 0
			err = followStatus(ctx, newUI(nil, &out, &messages), func(context.Context) (operator.Report, error) {
				if round++; round == 1 {
					return operator.Report{}, operator.ErrNobody
				}
				r := sampleReport("pi4")
				r.Joined = min(round/2, 2)
				return r, nil
			}, o)
			stdout, stderr = out.String(), messages.String()
		})
		return stdout, stderr, err
	}

	out, messages, err := follow(statusOptions{wait: 2, json: true})
	var r operator.Report
	if err != nil || json.Unmarshal([]byte(out), &r) != nil || r.Joined != 2 ||
		strings.Count(messages, "of 2 machines") != 3 {
		t.Errorf("a wait gives %v, and:\n%s%s", err, messages, out)
	}
	out, _, err = follow(statusOptions{wait: 3, timeout: time.Minute})
	if hint.ExitCode(err) != 1 || !strings.Contains(err.Error(), "2 of 3") ||
		!strings.Contains(out, "data-disk-choice") {
		t.Errorf("a wait in vain gives %v, and:\n%s", err, out)
	}
	out, _, err = follow(statusOptions{watch: true})
	if err != nil || !strings.HasPrefix(out, "No machine") || strings.Count(out, "NAME") != 2 ||
		strings.Contains(out, "\x1b") {
		t.Errorf("a watch without a terminal gives %v, and:\n%s", err, out)
	}
}

func TestErrorsCannotSteerTheTerminal(t *testing.T) {
	var messages strings.Builder
	newUI(nil, io.Discard, &messages).warn("a\x1b[2Jb\u009bc\u202ed")
	if got := messages.String(); got != "warning: a?[2Jb?c?d\n" {
		t.Errorf("got %q", got)
	}
}
