//go:build linux

package reset

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// asideDir has a directory for each reset. Each is laid out like paths.DataDir,
// so that it can be copied back.
const (
	asideDir      = paths.DataDir + "/set-aside"
	asideNode     = "node"
	asideSettings = "etc-rancher"
	asideRancher  = "rancher"
	// asideDraft is where the identity is gathered, so that no dated directory is ever without it.
	asideDraft = asideDir + "/.new"
)

// aside is what is still to be set aside, and where.
type aside struct {
	dir place
	// begun is true if an earlier run made dir.
	begun bool
	// server is what is to be moved, from within rancherBind.
	server []place
}

// findAside returns nil if there is nothing to set aside.
func (j *job) findAside() (*aside, error) {
	if j.EraseData || !j.hasDisk {
		return nil, nil
	}
	p := &picker{job: j}
	p.addContent(j.rancher(datastoreDir), j.snapshots()...)
	p.addAllButSetUp(j.rancher(serverDir), j.rancher(datastoreDir))
	earlier, err := j.list(j.onData(asideDir), j.onData(asideDraft))
	if err := errors.Join(p.err, err); err != nil {
		return nil, err
	}
	if len(p.places) == 0 && !j.exists(memberFile) && !j.exists(j.settings(tokenFile).String()) {
		return nil, nil
	}
	for _, dir := range slices.Backward(earlier) {
		if j.continues(dir, p.places) {
			return &aside{dir: dir, begun: true, server: p.places}, nil
		}
	}
	day := j.Now().UTC().Format(time.DateOnly)
	dir := j.onData(asideDir).join(day)
	for n := 2; slices.Contains(earlier, dir); n++ {
		dir = j.onData(asideDir).join(fmt.Sprintf("%s.%d", day, n))
	}
	return &aside{dir: dir, server: p.places}, nil
}

// continues reports whether dir is of this very membership, and has room for the rest of it.
func (j *job) continues(dir place, server []place) bool {
	read := func(p place) []byte {
		data, _ := os.ReadFile(j.host(p.String())) // a missing file matches only another
		return data
	}
	token := read(j.settings(tokenFile))
	return bytes.Equal(read(j.onData(memberFile)), read(dir.join(asideNode).join(filepath.Base(memberFile)))) &&
		(token == nil || bytes.Equal(token, read(dir.join(asideSettings).join(tokenFile)))) &&
		!slices.ContainsFunc(server, func(p place) bool { return j.exists(dir.join(asideRancher).join(p.rel).String()) })
}

// setAside saves what a snapshot cannot be restored without, and takes the token, so that k3s stays stopped.
func (j *job) setAside(ctx context.Context) error {
	a, err := j.findAside()
	if err != nil || !j.hasDisk {
		return err
	}
	if a != nil && !a.begun {
		if err := j.copyIdentity(ctx, a.dir); errors.Is(err, unix.ENOSPC) {
			return hint.With(err, "free a megabyte on the data disk, and run the reset again")
		} else if err != nil {
			return err
		}
	}
	if err := j.remove(ctx, j.settings(tokenFile)); err != nil || a == nil {
		return err
	}
	for _, p := range a.server {
		if err := j.move(ctx, place{j.binds[rancherBind].onDisk, p.rel}, a.dir.join(asideRancher).join(p.rel)); err != nil {
			return err
		}
	}
	return nil
}

func (j *job) copyIdentity(ctx context.Context, dir place) error {
	draft := j.onData(asideDraft)
	if err := j.remove(ctx, draft); err != nil {
		return err
	}
	for _, p := range []place{draft.parent(), draft, draft.join(asideNode)} {
		if err := atomicfile.MkdirAll(j.host(p.String()), 0o700); err != nil {
			return err
		}
	}
	node, err := j.list(j.onData(paths.NodeDir), j.lasting()...)
	if err != nil {
		return err
	}
	for into, places := range map[string][]place{asideNode: node, asideSettings: {j.settings("k3s"), j.settings("node")}} {
		for _, from := range places {
			to := draft.join(into).join(filepath.Base(from.rel))
			if err := copyTree(ctx, j.host(from.String()), j.host(to.String())); err != nil {
				return err
			}
		}
	}
	return j.move(ctx, draft, dir)
}

// move renames durably, and replaces nothing.
func (j *job) move(ctx context.Context, from, to place) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(j.host(to.parent().String()), 0o700); err != nil {
		return err
	}
	fromDir, err := j.enter(from.parent())
	if err != nil {
		return err
	}
	defer fromDir.Close()
	toDir, err := j.enter(to.parent())
	if err != nil {
		return err
	}
	defer toDir.Close()
	if err := unix.Renameat2(int(fromDir.Fd()), filepath.Base(from.rel), int(toDir.Fd()), filepath.Base(to.rel), unix.RENAME_NOREPLACE); err != nil {
		return fmt.Errorf("move %s to %s: %w", from, to, err)
	}
	return errors.Join(syncDir(toDir), syncDir(fromDir))
}

// copyTree copies files, links and directories with their modes. It passes over
// a source that is missing, and a file that is there already.
func copyTree(ctx context.Context, from, to string) error {
	if _, err := os.Lstat(from); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		dest := rebase(path, from, to)
		if _, err := os.Lstat(dest); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return copyEntry(path, dest, info.Mode())
	})
}

func copyEntry(from, to string, mode fs.FileMode) error {
	switch mode.Type() {
	case fs.ModeDir:
		return atomicfile.MkdirAll(to, mode.Perm())
	case fs.ModeSymlink:
		target, err := os.Readlink(from)
		if err != nil {
			return err
		}
		return errors.Join(os.Symlink(target, to), atomicfile.SyncDir(filepath.Dir(to)))
	case 0:
		f, err := os.Open(from)
		if err != nil {
			return err
		}
		defer f.Close()
		return atomicfile.Copy(to, f, mode.Perm())
	}
	return nil // a socket or a pipe holds nothing
}
