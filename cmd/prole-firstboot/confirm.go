//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"golang.org/x/term"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// consent asks, unless yes is set. From then on a lost SSH connection does not leave the work half done.
func consent(ctx context.Context, yes bool, question string) error {
	if !yes {
		if err := confirm(ctx, question); err != nil {
			return err
		}
	}
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	return nil
}

func confirm(ctx context.Context, question string) error {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return hint.Usage(hint.With(errors.New("nothing was changed, as there is no terminal to ask on"), "check the above, and add --yes"))
	}
	fmt.Fprint(os.Stderr, question, " [y/N] ")
	typed := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n') // no line is no
		typed <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
	case answer := <-typed:
		if answer == "y" || answer == "yes" {
			return nil
		}
	}
	return errors.New("nothing was changed")
}
