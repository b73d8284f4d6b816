package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/prompt"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/backup"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const noVolumes = "Volumes are not in it: back those up by their own means."

func backupCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "backup FILE",
		Long: `Save the datastore, the server token and the cluster identity, encrypted.

The file is encrypted with age, to a passphrase or to public keys, and is read
back before it is kept. The cluster runs on meanwhile.
` + noVolumes + `
A FILE of - is standard output.`,
		Example: `  prole-image backup homelab.age
  prole-image backup homelab.age --recipient "$(age-keygen -y key.txt)"`,
	}
	recipients := cmd.Flags().StringArrayP("recipient", "r", nil,
		"encrypt to this public `KEY` of age, and not to a passphrase")
	passphraseFile := passphraseFlag(cmd, "recipient")
	keptBy := cmd.Flags().String("from-shutdown", "",
		"save the snapshot that the server `NODE` has kept from the last shutdown --all")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) (err error) {
		piped := args[0] == "-"
		switch {
		case piped && prompt.IsTerminal(ui.stdout):
			return badUsage(errors.New("a backup is not for a terminal"), "name a file, or pipe it into a program")
		case !piped && exists(args[0]):
			return hint.With(fmt.Errorf("%s exists, and a backup replaces no file", args[0]), "name another")
		}
		var to seal.Lock
		if len(*recipients) > 0 {
			to, err = seal.Recipients(*recipients)
			err = badUsage(err, "`age-keygen` makes a pair of keys")
		} else {
			to, err = passphraseLock(ui, *passphraseFile, true)
		}
		if err != nil {
			return err
		}
		var server protocol.Peer
		call := protocol.TakeBackup
		if *keptBy == "" {
			server, err = op.Server(ctx)
		} else {
			call = protocol.ReadSnapshot
			server, err = op.Reach(ctx, *keptBy)
		}
		if err != nil {
			return err
		}
		ui.tell("Taking a backup on " + server.Hello.Name)
		var header backup.Header
		name, report := args[0], ui.stdout
		if piped {
			name, report = "The backup", ui.stderr
			header, err = op.BackupTo(ctx, call, server, ui.stdout, to)
		} else {
			header, err = op.BackupBy(ctx, call, server, name, to)
		}
		if err != nil {
			return err
		}
		fmt.Fprintf(report, "%s holds cluster %.12s as of %s, and is verified.\n",
			name, server.Holder.ClusterID, header.Time.Local().Format(time.DateTime))
		ui.say(noVolumes)
		if *keptBy == "" { // any machine can be named, also one of another cluster
			ui.pin(op, server.Holder.ClusterID)
		}
		ui.next("keep it away from the cluster. A restore also needs the config and the cluster key")
		return nil
	})
}

func restoreCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "restore FILE NODE",
		Long: `Bring the cluster back from a backup, with one machine as its first server.

The cluster's other machines follow by themselves. What is replaced is set
aside on each, in /var/lib/rancher/k3s/prole-set-aside.`,
		Example: `  prole-image restore homelab.age prole-1a2b3c4d
  prole-image restore homelab.age pi1 --identity key.txt`,
	}
	yes := cmd.Flags().BoolP("yes", "y", false, "restore without asking")
	identity := cmd.Flags().StringP("identity", "i", "",
		"the `FILE` with the private key, for a backup that was made to a recipient")
	passphraseFile := passphraseFlag(cmd, "identity")
	timeout := cmd.Flags().Duration("timeout", 20*time.Minute, "how long the server may take to come up")
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) error {
		saved, err := readBackup(ui, args[0], *identity, *passphraseFile)
		if err != nil {
			return err
		}
		r, err := op.PlanRestore(ctx, saved, args[1])
		if err != nil {
			return err
		}
		ui.tell(fmt.Sprintf("%s, at %s, will serve cluster %.12s as it was on %s.",
			r.Target.Hello.Name, r.Target.Addr.Addr(), saved.ClusterID(), saved.Time.Local().Format(time.DateTime)))
		ui.say("What has changed in the cluster since is not carried over. %s", noVolumes)
		if id := r.Target.Holder.ClusterID; id != "" {
			ui.warn(fmt.Sprintf("it is a member of cluster %.12s now, and sets that aside", id))
		}
		if len(r.Servers) > 0 {
			ui.warn("these servers set their datastores aside, and join anew: " + strings.Join(r.Servers, ", "))
		}
		if err := ui.consent(ctx, *yes, "Restore it?"); err != nil {
			return err
		}
		if err := op.Restore(ctx, r); err != nil {
			return fmt.Errorf("restore on %s: %w", args[1], err)
		}
		ui.pin(op, saved.ClusterID())
		ui.say("The machine has the backup, and is starting k3s with it")
		if err := op.AwaitRestored(ctx, r, *timeout); err != nil {
			return fmt.Errorf("%s is not up: %w", args[1], err)
		}
		fmt.Fprintf(ui.stdout, "Cluster %.12s is restored.\n", saved.ClusterID())
		ui.next("run `prole-image kubeconfig`, and follow the others with `prole-image status --watch`")
		return nil
	})
}

func readBackup(ui *ui, path, identity, passphraseFile string) (saved operator.Saved, err error) {
	if _, err := os.Stat(path); err != nil {
		return saved, hint.With(err, "check the path")
	}
	var with seal.Lock
	if identity != "" {
		with.Check, err = seal.ReadKey(identity)
	} else {
		with, err = passphraseLock(ui, passphraseFile, false)
	}
	if err != nil {
		return saved, err
	}
	saved, err = operator.ReadBackup(path, with.Check)
	switch {
	case errors.Is(err, seal.ErrWrongKey):
		err = hint.With(fmt.Errorf("read %s: %w", path, err),
			"check the passphrase; for a backup that was made to a recipient, give --identity")
	case err != nil:
		err = hint.With(fmt.Errorf("%s is cut short, altered or no backup, so nothing was changed: %w", path, err),
			"use another copy of it")
	}
	return saved, err
}

func passphraseFlag(cmd *cobra.Command, alternative string) *string {
	file := cmd.Flags().String("passphrase-file", "", "read the passphrase from this `FILE`, and do not ask")
	cmd.MarkFlagsMutuallyExclusive("passphrase-file", alternative)
	return file
}

// passphraseLock reads a passphrase from a file or the terminal, where a new one is typed twice.
func passphraseLock(ui *ui, file string, isNew bool) (seal.Lock, error) {
	ask := func(question string) ([]byte, error) {
		fmt.Fprint(ui.stderr, question)
		defer ui.say("")
		return term.ReadPassword(int(os.Stdin.Fd()))
	}
	var typed []byte
	var err error
	switch {
	case file != "":
		typed, err = os.ReadFile(file)
	case !ui.interactive:
		return seal.Lock{}, badUsage(errors.New("there is no terminal to ask for a passphrase on"),
			"give --passphrase-file, or a key of age")
	default:
		typed, err = ask("Passphrase: ")
		if err == nil && isNew {
			if again, _ := ask("Again: "); !bytes.Equal(again, typed) {
				err = hint.With(errors.New("the two differ"), "run this again")
			}
		}
	}
	passphrase := strings.TrimRight(text.Plain(typed), "\n")
	if err == nil && passphrase == "" {
		err = badUsage(errors.New("the passphrase is empty"), "choose one of several words")
	}
	if err != nil {
		return seal.Lock{}, err
	}
	return seal.Passphrase(passphrase)
}
