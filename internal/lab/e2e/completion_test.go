//go:build linux && e2e

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/lab/terminal"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// bashCompletion returns the script that bash loads completions with.
func bashCompletion(t *testing.T) string {
	t.Helper()
	const script = "/usr/share/bash-completion/bash_completion"
	if _, err := os.Stat(script); err != nil {
		labtest.Lacking(t, "bash-completion")
	}
	return script
}

// wantTab types the beginning of a line and Tab into a shell, and wants the line that results.
func wantTab(shell *terminal.Terminal, typed, want string) {
	const clearLine = "\x15"
	shell.Type(typed + "\t#")
	shell.Await(want + "#")
	shell.Type(clearLine)
}

func TestOperateCompletesNodeNames(t *testing.T) {
	s := newScene(t, "")
	for _, node := range []*scenario.Native{
		s.Native("attic-1", config.RoleAgent), s.Native("cellar", config.RoleAgent),
	} {
		node.Start(fast...)
		s.AwaitBlocked(node.Addr, reason.NoServer)
	}
	stranger := scenario.On(t, s.Lab, s.LAN, "")
	foreign := stranger.Native("attic-2", config.RoleAgent)
	foreign.Start(fast...)
	stranger.AwaitBlocked(foreign.Addr, reason.NoServer)

	project := filepath.Dir(s.Config)
	files := func() string {
		out, err := s.Laptop.Output("find", project, "-printf", "%p %s %T@\n")
		s.Must(err)
		return out
	}
	before := files()
	bash := s.Laptop.Command("bash", "--norc")
	bash.Dir = project
	bash.Env = []string{
		"HOME=" + s.Lab.Dir(), "HISTFILE=", "PS1=$ ",
		"PATH=" + filepath.Dir(s.Binary("./cmd/prole-image", "amd64")) + ":/usr/bin:/bin",
	}
	bash.SysProcAttr = nil // the terminal gives it a session of its own
	shell := terminal.Start(t, bash)
	shell.Type(". " + bashCompletion(t) + "; . <(prole-image completion bash); echo loaded $?" + terminal.Enter)
	shell.Await("loaded 0")

	// The other key's attic-2 would make this ambiguous.
	wantTab(shell, "prole-image approve a", "prole-image approve attic-1 ")
	wantTab(shell, "prole-image claim --yes c", "prole-image claim --yes cellar ")
	wantTab(shell, "prole-image claim cellar a", "prole-image claim cellar a")
	shell.Type("other=" + stranger.Config + terminal.Enter)
	wantTab(shell, "prole-image approve -c $other a", "prole-image approve -c $other attic-2 ")
	if screen := shell.Screen(); strings.Contains(screen, "error") {
		t.Errorf("the shell shows:\n%s", screen)
	}
	if after := files(); after != before {
		t.Errorf("completion changed the project from\n%s\nto\n%s", before, after)
	}
}
