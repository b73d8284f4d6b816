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
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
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
func (l *layout) findAside() (*aside, error) {
	if l.EraseData || !l.hasDisk {
		return nil, nil
	}
	p := &picker{tree: l.tree}
	p.addContent(l.rancher(datastoreDir), l.snapshots()...)
	p.addAllButSetUp(l.setUp, l.rancher(serverDir), l.rancher(datastoreDir))
	earlier := p.list(l.onData(asideDir), l.onData(asideDraft))
	if p.err != nil {
		return nil, p.err
	}
	if len(p.places) == 0 && !l.tree.exists(memberFile) && !l.tree.exists(l.settings(tokenFile).String()) {
		return nil, nil
	}
	for _, dir := range slices.Backward(earlier) {
		if l.continues(dir, p.places) {
			return &aside{dir: dir, begun: true, server: p.places}, nil
		}
	}
	day := l.now().UTC().Format(time.DateOnly)
	dir := l.onData(asideDir).join(day)
	for n := 2; slices.Contains(earlier, dir); n++ {
		dir = l.onData(asideDir).join(fmt.Sprintf("%s.%d", day, n))
	}
	return &aside{dir: dir, server: p.places}, nil
}

// continues reports whether dir is of this very membership, and has room for the rest of it.
func (l *layout) continues(dir place, server []place) bool {
	read := func(p place) []byte {
		data, _ := os.ReadFile(l.tree.host(p.String())) // a missing file matches only another
		return data
	}
	token := read(l.settings(tokenFile))
	taken := func(p place) bool { return l.tree.exists(dir.join(asideRancher).join(p.rel).String()) }
	return bytes.Equal(read(l.onData(memberFile)), read(dir.join(asideNode).join(filepath.Base(memberFile)))) &&
		(token == nil || bytes.Equal(token, read(dir.join(asideSettings).join(tokenFile)))) &&
		!slices.ContainsFunc(server, taken)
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
	if err := j.tree.remove(ctx, j.settings(tokenFile)); err != nil || a == nil {
		return err
	}
	for _, p := range a.server {
		from := place{j.binds[rancherBind].onDisk, p.rel}
		if err := j.tree.move(ctx, from, a.dir.join(asideRancher).join(p.rel)); err != nil {
			return err
		}
	}
	return nil
}

func (j *job) copyIdentity(ctx context.Context, dir place) error {
	draft := j.onData(asideDraft)
	if err := j.tree.remove(ctx, draft); err != nil {
		return err
	}
	for _, p := range []place{draft.parent(), draft, draft.join(asideNode)} {
		if err := atomicfile.MkdirAll(j.tree.host(p.String()), 0o700); err != nil {
			return err
		}
	}
	node, err := j.tree.list(j.onData(paths.NodeDir), j.lasting()...)
	if err != nil {
		return err
	}
	settings := []place{j.settings("k3s"), j.settings("node")}
	for into, places := range map[string][]place{asideNode: node, asideSettings: settings} {
		for _, from := range places {
			to := draft.join(into).join(filepath.Base(from.rel))
			if err := copyTree(ctx, j.tree.host(from.String()), j.tree.host(to.String())); err != nil {
				return err
			}
		}
	}
	return j.tree.move(ctx, draft, dir)
}

// copyTree copies files, links and directories with their modes and owners. It passes over
// a source that is missing, and a file that is there already.
func copyTree(ctx context.Context, from, to string) error {
	if _, err := os.Lstat(from); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
			return nil // a socket or a pipe holds nothing
		}
		dest := rebase(path, from, to)
		if _, err := os.Lstat(dest); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		c, err := livefs.Describe("/", path)
		if err != nil {
			return err
		}
		c.Path = dest
		return livefs.Write("/", c)
	})
}

// addAllButSetUp is addContent for what is to be moved whole. It opens a directory that holds a file to be spared.
func (p *picker) addAllButSetUp(setUp []string, dir place, except ...place) {
	for _, at := range p.list(dir, except...) {
		if slices.ContainsFunc(setUp, func(file string) bool { return blockdev.Within(file, at.String()) }) {
			p.addAllButSetUp(setUp, at)
		} else {
			p.add(at)
		}
	}
}
