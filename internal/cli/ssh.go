package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// sshClient is the system's ssh, and what the user has asked of it.
type sshClient struct {
	program, user       string
	identities, options []string
	tty                 bool
	command             []string
}

// sshFailed is the status with which ssh tells its own failure from the command's.
const sshFailed = 255

const sshFailedHint = "if the login failed, check that your key is under user.ssh-keys, " +
	"and see whether sshd runs with `prole-image logs NODE --unit ssh`"

func sshCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "ssh NODE|--all [-- COMMAND]",
		Long: `Log in to a machine, or run a command on one or on all.

It runs your ssh with the machine's user, address and host key, so there is no
question, even after a reflash. Your known_hosts is neither read nor changed.
NODE is a name or an address. The machine need not have joined.

As with ssh, the machine's shell reads COMMAND, and its exit status is passed
on. --all runs it on all machines at once, begins each line with the machine's
name, and fails if it fails on any, or if a member does not answer.`,
		Example: `  prole-image ssh pi3
  prole-image ssh pi3 -t -- sudo htop
  prole-image ssh --all -- df -h /`,
	}
	var client sshClient
	flags := cmd.Flags()
	all := flags.Bool("all", false, "run COMMAND on all machines at once")
	flags.StringVarP(&client.user, "user", "l", "", "log in as `NAME`, and not as the config's user")
	flags.StringArrayVarP(&client.identities, "identity", "i", nil, "log in with the private key in `FILE`")
	flags.StringArrayVarP(&client.options, "option", "o", nil, "pass `KEY=VALUE` to ssh's -o; may be repeated")
	flags.BoolVarP(&client.tty, "tty", "t", false, "give COMMAND a terminal")
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if dash := cmd.ArgsLenAtDash(); dash >= 0 {
			args, client.command = args[:dash], args[dash:]
		}
		switch {
		case len(args) > 1, *all && len(client.command) == 0:
			return errors.New("ssh needs -- and then the COMMAND, as in `prole-image ssh --all -- uptime`")
		case *all && client.tty:
			return errors.New("--tty is for one NODE, and does not go with --all")
		case flags.Changed("user") && operator.CheckUser(client.user) != nil:
			return operator.CheckUser(client.user)
		}
		return nodeOrAll(all)(cmd, args)
	}
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string,
	) ([]cobra.Completion, cobra.ShellCompDirective) {
		if *all || len(args) > 0 { // the command's files are the machine's
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return completeArgument(cmd, args, typed)
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, args []string) (err error) {
		client.program, err = exec.LookPath("ssh")
		if err != nil {
			return hint.With(fmt.Errorf("this computer has no ssh: %w", err),
				"install OpenSSH's client: the package openssh-client, or on Windows that optional feature")
		}
		if *all {
			return client.runOnAll(ctx, op, ui, cmd.InOrStdin())
		}
		machine, err := op.Reach(ctx, args[0])
		// Only a member has proved its name. Any other machine may have taken that of one which is slower to answer.
		if id := machine.Holder.ClusterID; err == nil && (id == "" || id != op.Lock.ClusterID) {
			machine, err = op.Machine(ctx, args[0])
		}
		if err != nil {
			return err
		}
		err = client.run(ctx, op, machine, func(session *exec.Cmd) error {
			session.Stdin, session.Stdout, session.Stderr = cmd.InOrStdin(), ui.stdout, ui.stderr
			return session.Run()
		})
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() && ctx.Err() == nil {
			if exit.ExitCode() == sshFailed {
				ui.next("%s", strings.Replace(sshFailedHint, "NODE", args[0], 1))
			}
			return exitStatus(exit.ExitCode())
		}
		return err
	})
}

// exitStatus ends the program with that status, and with no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// run prepares ssh for a machine, and has f run it.
func (c sshClient) run(ctx context.Context, op *operator.Operator, machine protocol.Peer, f func(*exec.Cmd) error,
) error {
	login, err := op.Login(ctx, machine, c.user)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "prole-ssh-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	// The file serves this one connection, so its keys stand for any host.
	var keys []byte
	for _, key := range login.HostKeys {
		keys = fmt.Appendf(keys, "* %s", ssh.MarshalAuthorizedKey(key))
	}
	knownHosts := filepath.Join(dir, "known_hosts")
	if err := os.WriteFile(knownHosts, keys, 0o600); err != nil {
		return err
	}
	session := exec.CommandContext(ctx, c.program, c.args(login, filepath.ToSlash(knownHosts))...)
	// Killed at once, ssh would leave the terminal raw. Windows has no such signal, and kills after the delay.
	session.Cancel, session.WaitDelay = func() error { return session.Process.Signal(syscall.SIGTERM) }, time.Second
	return f(session)
}

// sshPath quotes a path for an option in which ssh splits at spaces and expands % tokens.
var sshPath = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "%", "%%")

// args has our checks first, since ssh keeps the first value of each option.
func (c sshClient) args(login operator.Login, knownHosts string) (args []string) {
	for _, option := range slices.Concat([]string{
		"StrictHostKeyChecking=yes", `UserKnownHostsFile="` + sshPath.Replace(knownHosts) + `"`,
		"GlobalKnownHostsFile=none", "VerifyHostKeyDNS=no",
		// A shared connection would skip the check, and may lead to the machine that had the address before.
		"ControlPath=none",
	}, c.options, []string{fmt.Sprint("Port=", login.Addr.Port())}) {
		args = append(args, "-o", option)
	}
	for _, file := range c.identities {
		args = append(args, "-i", file)
	}
	if c.tty {
		args = append(args, "-t")
	}
	return slices.Concat(args, []string{"-l", login.User, "--", login.Addr.Addr().String()}, c.command)
}
