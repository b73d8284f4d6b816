//go:build linux

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// UpdateCard repeats on the card, which a later data disk is filled from, what has been changed through the binds.
// The paths are in the order of their change. It may be repeated.
func UpdateCard(ctx context.Context, h Host, changed []string) error {
	m := New(h, config.Storage{}, "")
	for _, b := range paths.Binds {
		files := slices.DeleteFunc(slices.Clone(changed), func(file string) bool {
			return !strings.HasPrefix(file, b.Target+"/")
		})
		if len(files) == 0 || m.absent(b.Source) { // an adopted machine has no binds
			continue
		}
		if err := m.copyUnderBind(ctx, b, files); err != nil {
			return fmt.Errorf("update the card's %s: %w", b.Target, err)
		}
	}
	return nil
}

func (m *Manager) copyUnderBind(ctx context.Context, b paths.Bind, files []string) error {
	// A copy of the parent's mount, attached nowhere, has none of the mounts on it.
	parent, point := filepath.Split(b.Target)
	fd, err := unix.OpenTree(unix.AT_FDCWD, m.path(parent), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	bare := &Manager{host: m.host}
	bare.host.Root = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd)
	bare.setImmutable(ctx, point, false)
	defer bare.setImmutable(ctx, point, true)
	for _, file := range files {
		c, err := livefs.Describe(m.host.Root, sourceIn(paths.Binds, file))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			c = plan.Remove(file, "")
		case err != nil:
			return err
		case IsNodeState(file):
			continue
		}
		c.Path = strings.TrimPrefix(file, parent)
		if err := livefs.Write(bare.host.Root, c); err != nil {
			return err
		}
	}
	return nil
}
