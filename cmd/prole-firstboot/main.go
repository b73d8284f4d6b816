//go:build linux

// Command prole-firstboot runs on each node. It joins the machine to its k3s
// cluster, guards its storage, and drains it at shutdown.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, host.System(slog.New(report.NewLogHandler(os.Stderr))), os.Args[1:])
	stop()
	if err != nil {
		next := hint.Next(err)
		if blocked, ok := errors.AsType[*reason.Blocked](err); ok {
			err, next = fmt.Errorf("%s: %w", blocked.Code, err), blocked.Code.Reason().Next
		}
		fmt.Fprintln(os.Stderr, "prole-firstboot:", err)
		if next != "" {
			fmt.Fprintln(os.Stderr, "Next:", next)
		}
	}
	os.Exit(hint.ExitCode(err))
}

func run(ctx context.Context, h host.Host, args []string) error {
	c := &call{host: h}
	do, err := c.parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		fmt.Print(usage)
		return nil
	} else if err != nil {
		return hint.Usage(hint.With(err, "run prole-firstboot --help"))
	}
	if do.needsRoot && os.Geteuid() != 0 {
		return hint.With(fmt.Errorf("%s needs root", args[0]), "run it with sudo")
	}
	if c.atShutdown {
		if down, err := h.Services.ShuttingDown(ctx); !down {
			return err
		}
	}
	return do.run(ctx)
}

// parse fills the call in, and returns its command.
func (c *call) parse(args []string) (subcommand, error) {
	name := strings.Join(args[:min(1, len(args))], "")
	do, known := c.commands()[name]
	if name == "help" || name == "--help" || name == "-h" {
		return do, pflag.ErrHelp
	} else if !known {
		return do, fmt.Errorf("unknown command %q", name)
	}
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	for flag, value := range do.flags {
		flags.BoolVar(value, flag, false, "")
	}
	if err := flags.Parse(args[1:]); err != nil {
		return do, err
	}
	c.argument = flags.Arg(0)
	switch {
	case do.argument == "" && flags.NArg() > 0:
		return do, fmt.Errorf("%s does not take the argument %q", name, c.argument)
	case do.argument != "" && flags.NArg() != 1:
		return do, fmt.Errorf("%s takes %s", name, do.argument)
	}
	return do, nil
}
