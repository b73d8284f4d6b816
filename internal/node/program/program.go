// Package program runs the other programs of a node.
package program

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Runner runs a program and returns its standard output. Its error wraps
// *exec.ExitError and carries standard error. It is Run, except in tests.
type Runner func(ctx context.Context, name string, args ...string) ([]byte, error)

func Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	var out bytes.Buffer
	err := RunTo(ctx, &out, name, args...)
	return out.Bytes(), err
}

// RunTo is Run with the output written as it comes.
func RunTo(ctx context.Context, stdout io.Writer, name string, args ...string) error {
	cmd := exec.CommandContext(ctx, name, args...)
	var stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdout, &stderr, 5*time.Second
	// Without NOTIFY_SOCKET a child cannot speak for our unit.
	cmd.Env = append(os.Environ(), "LC_ALL=C", "NOTIFY_SOCKET=")
	// No hook of apt's may ask a question, or restart k3s.
	cmd.Env = append(cmd.Env, "DEBIAN_FRONTEND=noninteractive", "APT_LISTCHANGES_FRONTEND=none",
		"APT_LISTBUGS_FRONTEND=none", "UCF_FORCE_CONFFOLD=1", "NEEDRESTART_SUSPEND=1")
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, strings.Join(strings.Fields(stderr.String()), " "))
	}
	return nil
}
