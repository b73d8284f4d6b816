package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/operator/kubeconfig"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func kubeconfigCommand(ui *ui) *cobra.Command {
	cmd := &cobra.Command{
		Use: "kubeconfig",
		Long: `Let kubectl on this computer use the cluster.

It adds a context named for the cluster to your kubeconfig, once it has seen it
work. Other contexts stay. The certificate lasts a year; run this again to renew
it, or when the server has a new address. With addons.vip it uses the virtual IP.

With --read-only the context is NAME-read-only. It can look at nodes, workloads,
logs and events, and can neither read Secrets or ConfigMaps nor change anything.`,
		Example: `  prole-image kubeconfig && kubectl get nodes
  prole-image kubeconfig --kubeconfig attic.yaml
  prole-image kubeconfig --read-only --print > dashboard.yaml`,
	}
	flags := cmd.Flags()
	toStdout := flags.Bool("print", false, "print a kubeconfig, and change no file")
	path := flags.String("kubeconfig", "", "the `FILE` to change (default: the one that kubectl uses)")
	name := flags.String("context", "", "the context's `NAME` (default: the cluster's)")
	readOnly := flags.Bool("read-only", false, "a context that can only look, and cannot read Secrets")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *toStdout && *path != "" {
			return badUsage(errors.New("--print changes no file, so it does not go with --kubeconfig"),
				"leave one of them out")
		}
		return nil
	}
	return operates(cmd, func(ctx context.Context, op *operator.Operator, _ []string) error {
		rights := protocol.Administer
		if *readOnly {
			rights = protocol.View
		}
		login, err := workingLogin(ctx, ui, op, rights)
		if err != nil {
			return err
		}
		login.Context = cmp.Or(*name, login.Context)
		if *path != "" {
			op.Project.IgnoreSecrets(ui.stderr, *path)
		}
		if !*toStdout {
			return mergeLogin(ctx, ui, login, *path)
		}
		yaml, err := login.YAML()
		if err == nil {
			_, err = ui.stdout.Write(yaml)
		}
		return err
	})
}

func workingLogin(ctx context.Context, ui *ui, op *operator.Operator, rights protocol.Rights,
) (*kubeconfig.Login, error) {
	server, err := op.Server(ctx)
	if err != nil {
		return nil, err
	}
	login, err := kubeconfig.Request(ctx, op.Credential, server, op.Project.Config.Cluster, rights)
	if errors.Is(err, protocol.ErrUnknownCall) {
		return nil, fmt.Errorf("ask %s for a certificate: %w", server.Hello.Name, protocol.ErrUnknownCall)
	} else if err != nil {
		err := fmt.Errorf("ask %s for a certificate: %s", server.Hello.Name, text.Printable(err.Error()))
		return nil, hint.With(err, "try again; `prole-image logs %s` may say more", server.Hello.Name)
	}
	if err := login.Check(ctx); errors.Is(err, kubeconfig.ErrForbidden) {
		ui.warn(fmt.Sprintf("%v; to restore its rights, delete the ClusterRoleBinding %s and run this again",
			err, rights.User(op.Credential.Name, op.Credential)))
	} else if err != nil {
		return nil, err
	}
	if err := login.UseVIP(ctx); err != nil {
		ui.warn(fmt.Sprintf("%v; this kubeconfig uses the server %s, "+
			"so run this again once `prole-image status` shows vip as ready", err, server.Hello.Name))
	}
	if host := login.ProxiedHost(); host != "" {
		ui.warn("kubectl will go through your HTTPS_PROXY; if that fails, add " + host + " to NO_PROXY")
	}
	return login, nil
}

func mergeLogin(ctx context.Context, ui *ui, login *kubeconfig.Login, path string) error {
	paths, kubectl := kubeconfig.Paths(), "kubectl"
	if path != "" {
		paths, kubectl = []string{path}, "kubectl --kubeconfig "+path
	}
	merged, err := login.Merge(ctx, paths)
	if err != nil {
		return err
	}
	fmt.Fprintf(ui.stdout, "The context %s in %s reaches %s, until %s.\n", login.Context, merged.Path, login.Server(),
		login.Expires.Format(time.DateOnly))
	if merged.Switched {
		ui.warn("it reached another cluster before, or this one under another certificate authority")
	}
	if merged.Tightened {
		ui.say("Others could read that file; now only its owner can.")
	}
	if merged.Current == login.Context {
		ui.next("run `%s get nodes`", kubectl)
	} else {
		ui.next("your current context is still %s; switch with `%s config use-context %s`", merged.Current, kubectl,
			login.Context)
	}
	return nil
}
