//go:build linux

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/prole-image/prole-image/firstboot"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/host"
)

func reset(ctx context.Context, h host.Host, args []string) error {
	r := firstboot.Resetting{Out: os.Stdout}
	flags := flag.NewFlagSet("reset", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.BoolVar(&r.Uninstall, "uninstall", false, "")
	flags.BoolVar(&r.EraseData, "erase-data", false, "")
	flags.BoolVar(&r.Force, "force", false, "")
	dryRun, yes := flags.Bool("dry-run", false, ""), flags.Bool("yes", false, "")
	err := flags.Parse(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
		return nil
	case err == nil && flags.NArg() > 0:
		err = fmt.Errorf("reset does not take the argument %q", flags.Arg(0))
	}
	if err != nil {
		return hint.Usage(hint.With(err, "run prole-firstboot --help"))
	}
	if *dryRun {
		return firstboot.Reset(ctx, h, r)
	}
	r.Confirm = func() error { return consent(ctx, *yes, "Reset this machine?") }
	if err := firstboot.Reset(ctx, h, r); err != nil {
		return err
	}
	if r.Uninstall {
		fmt.Println("k3s and prole-firstboot are uninstalled.")
	} else {
		fmt.Println("The machine is reset. At its next boot it looks for a cluster, as a new one does.")
	}
	return nil
}
