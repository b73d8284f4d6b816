//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/prole-image/prole-image/units"
)

// runTailscaled runs the command line of the node's own unit, with each path moved under root.
func (s *services) runTailscaled(ctx context.Context) error {
	unit, err := os.ReadFile(filepath.Join(s.root, units.TailscaledFile))
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(unit)) {
		if command, ok := strings.CutPrefix(line, "ExecStart="); ok {
			args := strings.Fields(s.root + strings.ReplaceAll(command, "=/", "="+s.root+"/"))
			cmd := exec.CommandContext(ctx, args[0], args[1:]...)
			cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.root,
				"XTABLES_LOCKFILE=" + filepath.Join(s.root, "run/xtables.lock")}
			return s.supervise(cmd, "tailscaled")
		}
	}
	return errors.New("the unit has no ExecStart")
}

// runTailscale runs the command, whose error the node reads.
func runTailscale(ctx context.Context, program string, args ...string) ([]byte, error) {
	out, err := exec.CommandContext(ctx, program, args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(string(exit.Stderr)))
	}
	return out, err
}
