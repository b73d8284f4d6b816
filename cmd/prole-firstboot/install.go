//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
)

// oneArgument reads a command line of one argument and one switch, in either order.
func oneArgument(command, argument, flag string, args []string) (value string, set bool, _ error) {
	rest := slices.DeleteFunc(slices.Clone(args), func(arg string) bool { return arg == flag })
	if len(rest) != 1 || strings.HasPrefix(rest[0], "-") {
		return "", false, hint.Usage(hint.With(fmt.Errorf("%s takes %s, and may take %s", command, argument, flag), "run prole-firstboot --help"))
	}
	if os.Geteuid() != 0 {
		return "", false, hint.With(fmt.Errorf("%s needs root", command), "run it with sudo")
	}
	return rest[0], len(rest) < len(args), nil
}

func install(ctx context.Context, h host.Host, args []string) error {
	bundle, dryRun, err := oneArgument("install", "BUNDLE", "--dry-run", args)
	if err != nil {
		return err
	}
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	return firstboot.Install(ctx, h, bundle, dryRun, os.Stdout)
}

func moveData(ctx context.Context, h host.Host, args []string) error {
	dir, yes, err := oneArgument("move-data", "DIR", "--yes", args)
	if err == nil {
		dir, err = filepath.Abs(dir)
	}
	if err != nil {
		return err
	}
	return firstboot.MoveData(ctx, h, dir, os.Stdout, func() error { return consent(ctx, yes, "Move it?") })
}
