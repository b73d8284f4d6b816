package cli

import (
	"errors"
	"io"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
)

func commandTree() *cobra.Command { return rootCommand(newUI(nil, io.Discard, io.Discard)) }

// runLine runs prole-image with args, and wants an exit status.
func runLine(t *testing.T, want int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	if got := Run(t.Context(), args, strings.NewReader(""), &out, &errs); got != want {
		t.Errorf("%q exits with %d, want %d:\n%s", args, got, want, &errs)
	}
	return out.String(), errs.String()
}

var (
	exampleCall = regexp.MustCompile(`(?m)(?:^|[ (])prole-image((?: +(?:"[^"]*"|'[^']*'|[^\s|&;<>()#]+))*)`)
	exampleWord = regexp.MustCompile(`"[^"]*"|'[^']*'|\S+`)
)

// parseCall checks a command line as cobra does before it runs one.
func parseCall(line string) (*cobra.Command, error) {
	words := exampleWord.FindAllString(line, -1)
	for i := range words {
		words[i] = strings.Trim(words[i], `"'`)
	}
	cmd, rest, err := commandTree().Find(words)
	if err != nil {
		return cmd, err
	}
	cmd.InitDefaultHelpFlag()
	if err := cmd.ParseFlags(rest); err != nil {
		return cmd, err
	}
	return cmd, errors.Join(cmd.ValidateArgs(cmd.Flags().Args()), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
}

func TestHelpGivesExamplesThatParse(t *testing.T) {
	for _, cmd := range commands(commandTree()) {
		path := cmd.CommandPath()
		help, _ := runLine(t, 0, append(strings.Fields(path)[1:], "--help")...)
		if !strings.Contains(help, "Examples:\n"+cmd.Example) {
			t.Errorf("%s --help shows no example:\n%s", path, help)
		}
		own := false
		for _, call := range exampleCall.FindAllStringSubmatch(cmd.Example, -1) {
			called, err := parseCall(call[1])
			if err != nil {
				t.Errorf("%s has the example %q: %v", path, call[0], err)
			}
			own = own || strings.HasPrefix(called.CommandPath()+" ", path+" ")
		}
		if !own {
			t.Errorf("no example of %s runs it", path)
		}
	}
}

func TestEveryCommandIsListedUnderATask(t *testing.T) {
	root := commandTree()
	help, _ := runLine(t, 0, "--help")
	page := Manual("v1", time.Time{})
	for _, cmd := range root.Commands() {
		if !root.ContainsGroup(cmd.GroupID) {
			t.Errorf("%s belongs to no task; add it with addTask", cmd.Name())
			continue
		}
		_, list, _ := strings.Cut(help, "\n"+cmd.GroupID+":")
		if list, _, _ = strings.Cut(list, "\n\n"); !strings.Contains(list, "\n  "+cmd.Name()+" ") {
			t.Errorf("the help lacks %s under %q:\n%s", cmd.Name(), cmd.GroupID, help)
		}
		_, section, _ := strings.Cut(page, ".SH "+strings.ToUpper(cmd.GroupID)+"\n")
		section, _, _ = strings.Cut(section, ".SH ")
		if !strings.Contains(section, ".SS\n"+roff("prole-image "+cmd.Use)) {
			t.Errorf("the man page lacks %s under %q", cmd.Name(), cmd.GroupID)
		}
	}
	if !regexp.MustCompile(`(?s)\n  build .*\n  flash .*\n  status .*\n  apply .*\n  recover `).MatchString(help) {
		t.Errorf("the everyday commands do not come first:\n%s", help)
	}
}

func TestAWrongExampleDoesNotParse(t *testing.T) {
	for _, line := range []string{"biuld", "build --bord rpi4", "claim pi1", "cache prune --older-than soon",
		"completion csh", "help cache lsit"} {
		if _, err := parseCall(line); err == nil {
			t.Errorf("%q parses", line)
		}
	}
}

func TestHelpOnAnUnknownCommandIsBadUsage(t *testing.T) {
	if _, stderr := runLine(t, 2, "help", "biuld"); !strings.Contains(stderr, "build") {
		t.Errorf("it suggests nothing:\n%s", stderr)
	}
	if stdout, _ := runLine(t, 0, "help", "cache", "prune"); !strings.Contains(stdout, "--older-than") {
		t.Errorf("it shows:\n%s", stdout)
	}
}
