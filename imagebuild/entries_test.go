package imagebuild

import (
	"bytes"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestAnImageHoldsOnlyWhatItsMachinesMayNeed(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig+`
boards: {x86: {files: [{path: /etc/own, content: hunter2-pc}]}}
nodes:
  - {match: abcd1234, role: server, files: [{path: /etc/own, content: hunter2-server}]}
  - {match: abcd5678, files: [{path: /etc/own, content: for-an-agent}]}`)
	layout := fixture.RaspiOSTrixie
	o := w.local(layout, fixture.Build(t, layout), "agent.img")
	o.Role = config.RoleAgent
	w.build(o)
	if bytes.Contains(read(t, o.Output), []byte("hunter2")) {
		t.Error("the image holds a file of a server, or of another board")
	}
	var holders []string
	for name, text := range contents(t, o.Output) {
		if strings.Contains(text, "for-an-agent") {
			holders = append(holders, name)
		}
	}
	if len(holders) != 1 || !paths.Within(holders[0], paths.NodeSettings) {
		t.Errorf("the agent's file is in %q", holders)
	}
}

func TestBuildRefusesWhatAnEntrysMachineCouldNotTake(t *testing.T) {
	t.Parallel()
	layout := fixture.RaspiOSTrixie
	base := fixture.Build(t, layout)
	for settings, want := range map[string]string{
		"files: [{path: /boot/firmware/config.txt, content: a}]": "under config-txt",
		"files: [{path: /etc/a, content: a, owner: nosuch}]":     "owner as numbers",
		"files: [{path: /etc/prole/known.json, content: a}]":     "another path",
		"kernel-args: [a=" + strings.Repeat("a", 2000) + "]":     "shorten kernel-args",
	} {
		w := newWorkspace(t, plainConfig+"nodes: [{name: pi1, "+settings+"}]")
		_, err := w.try(w.local(layout, base, "out.img"))
		if err == nil || !strings.Contains(err.Error(), "for the node pi1") || !strings.Contains(hint.Next(err), want) {
			t.Errorf("%.80s: %v", settings, err)
		}
	}
}
