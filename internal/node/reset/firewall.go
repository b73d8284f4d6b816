//go:build linux

package reset

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/program"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// systemDirs are searched for iptables. PATH is not, since sudo and cron each have their own.
var systemDirs = []string{"/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin"}

// backends are the two programs behind every iptables command. Each sees only
// its own rules, and k3s may have used either.
var backends = []string{"xtables-nft-multi", "xtables-legacy-multi"}

// cleanup is the input for one run of iptables-restore.
type cleanup struct {
	program, family string
	script          string
	chains          int
}

// findIptables returns a program for each backend: the system's, or else k3s's.
func (l *layout) findIptables() (programs []string) {
	dirs := slices.Clone(systemDirs)
	if l.hasDisk {
		unpacked := l.tree.host(l.rancher(unpackedDir).String())
		// Each release is unpacked under its hash. The pattern is valid.
		bundled, _ := fs.Glob(os.DirFS(unpacked), "[0-9a-f][0-9a-f]*/bin/aux")
		for _, dir := range bundled {
			dirs = append(dirs, filepath.Join(unpacked, dir))
		}
	}
	for _, backend := range backends {
		for _, dir := range dirs {
			if path, err := exec.LookPath(filepath.Join(dir, backend)); err == nil {
				programs = append(programs, path)
				break
			}
		}
	}
	return programs
}

func findCleanups(ctx context.Context, run program.Runner, programs []string) ([]cleanup, error) {
	var cleanups []cleanup
	var errs []error
	answered := false
	for _, backend := range programs {
		for _, family := range []string{"iptables", "ip6tables"} {
			saved, err := run(ctx, backend, family+"-save")
			if err != nil {
				errs = append(errs, err)
				continue
			}
			answered = true
			if script, chains := undoScript(string(saved)); script != "" {
				cleanups = append(cleanups, cleanup{backend, family, script, chains})
			}
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// A kernel may lack a backend or a family, which then has no rules, but not all of them.
	if len(errs) > 0 && !answered {
		return nil, hint.With(fmt.Errorf("read the firewall: %w", errors.Join(errs...)),
			"fix iptables, so that `iptables-save` works, and run the reset again")
	}
	return cleanups, nil
}

func (j *job) clearFirewall(ctx context.Context) error {
	cleanups, err := findCleanups(ctx, j.run, j.at.findIptables())
	if err != nil {
		return err
	}
	input := j.tree.host(paths.RunDir + "/reset-firewall")
	defer os.Remove(input)
	for _, c := range cleanups {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := atomicfile.Write(input, []byte(c.script), 0o600); err != nil {
			return err
		}
		if _, err := j.run(ctx, c.program, c.family+"-restore", "--noflush", "--wait=30", input); err != nil {
			return hint.With(fmt.Errorf("remove k3s's firewall rules: %w", err),
				"reboot, which clears them, and run the reset again")
		}
	}
	return nil
}
