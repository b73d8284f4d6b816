package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// answers are what init puts into the config.
type answers struct {
	config.Starter
	servers string
}

func initCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Write a first config",
		Long: `Write a first config, with comments, and the schema that it names.
On a terminal it asks for what the flags leave open. It never replaces a config.`,
		Example: `  prole-image init
  prole-image init --cluster attic --servers 3 --ssh-key ~/.ssh/id_ed25519.pub`,
	}
	var a answers
	flags := cmd.Flags()
	path := configFlag(cmd)
	flags.StringVar(&a.Cluster, "cluster", "prole", "the cluster's `NAME`")
	flags.StringVar(&a.servers, "servers", "1", "the `NUMBER` of servers: 1, 3 or 5")
	flags.StringVar(&a.User, "user", "admin", "the `NAME` to log in with")
	keys := flags.StringArray("ssh-key", nil,
		"a public `KEY` or a file of them; may be repeated (default: yours in ~/.ssh)")
	yes := flags.BoolP("yes", "y", false, "ask nothing, and take the defaults")

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if _, err := os.Lstat(*path); err == nil {
			return hint.With(fmt.Errorf("%s exists already", *path), "edit it, or name another file with --config")
		}
		// A bad flag is refused before any question.
		a.SSHKeys, err = readKeys(*keys)
		if err != nil {
			return err
		}
		if err := a.check(); err != nil {
			return err
		}
		ctx, ask := cmd.Context(), ui.interactive && !*yes
		for _, q := range []struct {
			flag, text string
			answer     *string
		}{
			{"cluster", "Name of the cluster?", &a.Cluster},
			{"servers", "Servers: 1, or 3 or 5 to survive the loss of one?", &a.servers},
			{"user", "Name to log in with?", &a.User},
		} {
			if !ask || flags.Changed(q.flag) {
				continue
			}
			if err := ui.askUntil(ctx, q.text, *q.answer, func(typed string) error {
				*q.answer = typed
				return a.check()
			}); err != nil {
				return err
			}
		}
		if len(*keys) == 0 {
			if err := a.chooseKeys(ctx, ui, ask); err != nil {
				return err
			}
		}
		return a.write(ui, *path)
	}
	return cmd
}

// askUntil asks until accept takes the answer, and says what is wrong with each other one.
func (u *ui) askUntil(ctx context.Context, question, fallback string, accept func(string) error) error {
	for {
		typed, err := u.Ask(ctx, question, fallback)
		if err != nil {
			return err
		}
		err = accept(typed)
		if err == nil {
			return nil
		}
		for _, line := range []string{err.Error(), hint.Next(err)} {
			u.say("%s", strings.Join(wrap(text.PrintableLines(line), "  ", 80), "\n"))
		}
	}
}

// chooseKeys offers the user's own keys, and if that gives none asks for another.
func (a *answers) chooseKeys(ctx context.Context, ui *ui, ask bool) (err error) {
	a.SSHKeys, err = offerKeys(ctx, ui, ask)
	if err != nil || !ask || len(a.SSHKeys) > 0 {
		return err
	}
	const question = "Paste a public key or name its file, or press Enter for no SSH:"
	return ui.askUntil(ctx, question, "", func(typed string) (err error) {
		a.SSHKeys = nil
		if typed == "" {
			return nil
		}
		// No shell has seen it.
		if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(typed, "~/") {
			typed = filepath.Join(home, typed[2:])
		}
		a.SSHKeys, err = readKeys([]string{typed})
		return cmp.Or(err, a.check())
	})
}

func (a *answers) config() []byte {
	return bytes.Replace(config.Template(a.Starter), []byte("\nservers: 1"), []byte("\nservers: "+a.servers), 1)
}

// check refuses what validate would.
func (a *answers) check() error {
	if !slices.Contains([]string{"1", "3", "5"}, a.servers) {
		return badUsage(fmt.Errorf("servers: %q is not 1, 3 or 5", a.servers),
			"count only the servers; all further machines become agents")
	}
	_, err := config.Parse(a.config(), project.DefaultConfig)
	if faults, ok := errors.AsType[*config.Faults](err); ok {
		// Its line numbers are of a file that was never written.
		f := faults.List[0]
		return badUsage(fmt.Errorf("%s: %s", f.Key, f.Message), "%s", f.Fix)
	}
	return err
}

func (a *answers) write(ui *ui, path string) error {
	err := os.MkdirAll(filepath.Dir(path), 0o755)
	if err == nil {
		err = project.WriteConfig(path, a.config())
	}
	if err != nil {
		return hint.With(err, "name a file that you may write with --config")
	}
	ui.say("Wrote %s; read it through. `prole-image boards` lists the boards.", path)
	flag := ""
	if path != project.DefaultConfig {
		flag = " --config " + path
	}
	ui.next("run `prole-image build --board rpi4%s`", flag)
	return nil
}

// readKeys takes each value as a file of public keys or, if it looks like one, as a key.
func readKeys(values []string) ([]string, error) {
	var keys []string
	for _, value := range values {
		data, err := os.ReadFile(value)
		if err != nil && !strings.Contains(value, " AAAA") {
			return nil, badUsage(fmt.Errorf("read the SSH key: %w", err), "name a file such as ~/.ssh/id_ed25519.pub")
		}
		if err != nil {
			data, value = []byte(value), "the SSH key"
		}
		found, err := config.ParseSSHKeys(data)
		if err != nil {
			return nil, badUsage(fmt.Errorf("%s %w", value, err), "name a file such as ~/.ssh/id_ed25519.pub")
		}
		keys = append(keys, found...)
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
		ui.say("Found no SSH public key in ~/.ssh for user.ssh-keys; `ssh-keygen` makes one")
	}
	var keys []string
	for _, key := range found {
		if ask {
			agreed, err := ui.Confirm(ctx, "Let "+key.File+" log in to the nodes?", true)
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

func validateCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate",
		Short: "Check the config, and report every fault with its fix",
		Example: `  prole-image validate
  prole-image validate --no-secrets --config lab/prole.yaml --json`,
	}
	path := configFlag(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print the verdict and the faults as JSON")
	noSecrets := cmd.Flags().Bool("no-secrets", false, "read no secret, as in a checkout that has none; check all else")
	cmd.RunE = func(*cobra.Command, []string) (err error) {
		var cfg *config.Config
		var skipped []string
		if *noSecrets {
			cfg, skipped, err = config.LoadWithoutSecrets(*path)
		} else {
			cfg, err = config.Load(*path)
		}
		if err == nil {
			err = addons.Check(cfg, *path)
		}
		faults, faulty := errors.AsType[*config.Faults](err)
		if err != nil && (!faulty || !*asJSON) {
			return err
		}
		if !*asJSON {
			if len(skipped) > 0 {
				ui.say("Not read: %s", strings.Join(skipped, ", "))
			}
			_, err := fmt.Fprintln(ui.stdout, *path, "is valid")
			return err
		}
		verdict := struct {
			Valid   bool           `json:"valid"`
			Faults  []config.Fault `json:"faults"`
			Skipped []string       `json:"skipped,omitempty"`
		}{true, []config.Fault{}, skipped}
		if faulty {
			verdict.Valid, verdict.Faults = false, faults.List
			err = hint.Usage(fmt.Errorf("%s is not valid", *path))
		}
		return errors.Join(err, printJSON(ui.stdout, verdict))
	}
	return cmd
}

func schemaCommand(ui *ui) *cobra.Command {
	return &cobra.Command{
		Use:     "schema",
		Short:   "Print the config's JSON Schema, for an editor",
		Example: "  prole-image schema > " + config.SchemaFile,
		RunE: func(*cobra.Command, []string) error {
			_, err := ui.stdout.Write(config.Schema())
			return err
		},
	}
}
