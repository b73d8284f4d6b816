package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/hint"
	"github.com/prole-image/prole-image/internal/project"
)

func initCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a first config",
		Long: `Write a first config, with comments, and the schema that it names.
On a terminal it asks for what the flags leave open. It never replaces a config.`,
		Example: `  prole-image init
  prole-image init --cluster attic --user ada --ssh-key ~/.ssh/id_ed25519.pub`,
		Args: takes(),
	}
	var starter config.Starter
	flags := cmd.Flags()
	path := configFlag(cmd)
	flags.StringVar(&starter.Cluster, "cluster", "prole", "the cluster's `NAME`")
	flags.StringVar(&starter.User, "user", "admin", "the `NAME` to log in with")
	keys := flags.StringArray("ssh-key", nil, "a public `KEY` or a file of them; may be repeated (default: yours in ~/.ssh)")
	yes := flags.BoolP("yes", "y", false, "ask nothing, and take the defaults")

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if _, err := os.Lstat(*path); err == nil {
			return hint.With(fmt.Errorf("%s exists already", *path), "edit it, or name another file with --config")
		}
		ask := ui.interactive && !*yes
		for _, q := range []struct {
			flag, text string
			answer     *string
		}{{"cluster", "Name of the cluster?", &starter.Cluster}, {"user", "Name to log in with?", &starter.User}} {
			if ask && !flags.Changed(q.flag) {
				if *q.answer, err = ui.ask(cmd.Context(), q.text, *q.answer); err != nil {
					return err
				}
			}
		}
		if len(*keys) > 0 {
			starter.SSHKeys, err = readKeys(*keys)
		} else {
			starter.SSHKeys, err = offerKeys(cmd.Context(), ui, ask)
		}
		if err != nil {
			return err
		}
		return writeStarter(ui, *path, starter)
	}
	return cmd
}

func writeStarter(ui *ui, path string, starter config.Starter) error {
	content := config.Template(starter)
	_, err := config.Parse(content, path)
	if faults, ok := errors.AsType[*config.Faults](err); ok {
		// Its line numbers are of a file that was never written.
		f := faults.List[0]
		return hint.Usage(hint.With(fmt.Errorf("%s: %s", f.Key, f.Message), "%s", f.Fix))
	}
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := project.WriteConfig(path, content); err != nil {
		return err
	}
	ui.say("Wrote %s", path)
	flag := ""
	if path != project.DefaultConfig {
		flag = " --config " + path
	}
	ui.next("read it through, then run `prole-image build --board rpi4%s`; `prole-image boards` lists the other boards", flag)
	return nil
}

// readKeys takes each value as a file of public keys or, if it looks like one, as a key.
func readKeys(values []string) ([]string, error) {
	var keys []string
	for _, value := range values {
		data, err := os.ReadFile(value)
		if err != nil && !strings.Contains(value, " AAAA") {
			return nil, hint.Usage(hint.With(fmt.Errorf("read --ssh-key: %w", err), "name a file such as ~/.ssh/id_ed25519.pub"))
		}
		if err == nil {
			value = strings.TrimPrefix(string(data), "\ufeff")
		}
		for line := range strings.Lines(value) {
			if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "#") {
				keys = append(keys, line)
			}
		}
	}
	return keys, nil
}

// offerKeys returns the user's own public keys: those agreed to if ask is set,
// or else all. It says which were chosen.
func offerKeys(ctx context.Context, ui *ui, ask bool) ([]string, error) {
	var found []config.LocalKey
	if home, err := os.UserHomeDir(); err == nil {
		found = config.LocalSSHKeys(home)
	}
	if len(found) == 0 {
		ui.say("Found no SSH public key in ~/.ssh; `ssh-keygen` makes one, for user.ssh-keys in the config")
	}
	var keys []string
	for _, key := range found {
		if ask {
			agreed, err := ui.confirm(ctx, "Let "+key.File+" log in to the nodes?", true)
			if err != nil {
				return nil, err
			}
			if !agreed {
				continue
			}
		}
		ui.say("Using the SSH key %s", key.File)
		keys = append(keys, key.Key)
	}
	return keys, nil
}
