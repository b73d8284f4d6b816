// Command prole-image builds disk images whose machines form a k3s cluster by themselves.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/prole-image/prole-image/internal/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	// The first signal lets the command clean up; a second ends it at once.
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
