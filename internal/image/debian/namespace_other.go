//go:build !linux

package debian

import (
	"context"
	"errors"
	"os/exec"
)

// inNamespace is never reached here, because findTools refuses first.
func inNamespace(context.Context, ...string) *exec.Cmd {
	return &exec.Cmd{Err: errors.ErrUnsupported}
}
