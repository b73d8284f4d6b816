// Package prompt asks questions on a terminal.
package prompt

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

func IsTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

type Prompt struct {
	in  *bufio.Reader
	out io.Writer
}

// New returns a Prompt that asks on out, and from then on is the only reader of in.
func New(in io.Reader, out io.Writer) Prompt { return Prompt{bufio.NewReader(in), out} }

// Ask returns the line that is typed, or fallback for an empty one. The end of the input is an error.
func (p Prompt) Ask(ctx context.Context, question, fallback string) (string, error) {
	if fallback != "" {
		question += " [" + fallback + "]"
	}
	fmt.Fprint(p.out, question, " ")
	// A read from a terminal cannot be cancelled, so Ctrl-C leaves it behind.
	var line string
	read := make(chan error, 1)
	go func() {
		var err error
		line, err = p.in.ReadString('\n')
		read <- err
	}()
	select {
	case <-ctx.Done():
		fmt.Fprintln(p.out)
		return "", ctx.Err()
	case err := <-read:
		if err != nil {
			fmt.Fprintln(p.out)
			return "", hint.With(fmt.Errorf("no answer was given: %w", err), "run it again and answer, or add --yes")
		}
		return cmp.Or(strings.TrimSpace(line), fallback), nil
	}
}

// Confirm asks until the answer is yes or no.
func (p Prompt) Confirm(ctx context.Context, question string, fallback bool) (bool, error) {
	choices := "y/N"
	if fallback {
		choices = "Y/n"
	}
	for {
		answer, err := p.Ask(ctx, question, choices)
		switch {
		case err != nil:
			return false, err
		case answer == choices:
			return fallback, nil
		case strings.HasPrefix("yes", strings.ToLower(answer)):
			return true, nil
		case strings.HasPrefix("no", strings.ToLower(answer)):
			return false, nil
		}
	}
}
