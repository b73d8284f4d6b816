//go:build linux

package storage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	settingsDir = "/etc/rancher"
	// carriedFile is a record of the files that a config has put on the data disk, by their paths there.
	carriedFile = paths.DataDir + "/files.json"
)

// nodeState matches what k3s, the kubelet and we make for one node, as against what sets them up.
var nodeState = regexp.MustCompile(`^(` + strings.Join([]string{
	k3sDir + `/server/(db|tls|cred|[^/]*token)`,
	k3sDir + `/agent/(containerd|[^/]*\.(crt|key|kubeconfig)|etc/k3s-[^/]*\.json)`,
	k3sDir + `/data`,
	settingsDir + `/(node|k3s/(k3s\.yaml|prole-[^/]*))`,
	`/var/lib/kubelet/(pods|pki|plugins|plugins_registry|device-plugins|pod-resources|[^/]*_state)`,
	`/var/log/pods`,
}, "|") + `)(/|$)`)

// IsNodeState reports whether a path holds what belongs to one node, and no image may replace.
func IsNodeState(path string) bool { return nodeState.MatchString(path) }

// checkNothingHidden refuses to bind over a datastore, or over the k3s of a machine's owner.
func (g guard) checkNothingHidden(dir string) error {
	built, err := record.Read(livefs.Tree(g.host.Root))
	if err != nil {
		built = record.New() // which only makes more files count
	}
	file, err := g.host.firstFile(dir, func(path string) bool {
		_, configured := built.Files[path]
		return blockdev.Within(path, datastoreDir) ||
			g.host.inPlace && dir != settingsDir && IsNodeState(path) && !configured
	})
	if file != "" {
		return reason.DataInTheWay.Errorf("%s holds the data of another k3s, such as %s.", dir, file)
	}
	return err
}

// carry gives the data disk what the boot disk has under the binds' targets, when the two first meet. The boot disk
// keeps its copy for a later disk. From then on `apply` writes through the binds, and UpdateBootDisk updates that copy.
func carry(m *machine, sys *blockdev.System, firstMeeting bool) error {
	built, err := record.Read(livefs.Tree(m.Root))
	if err != nil && !firstMeeting {
		m.Log.Warn("cannot read the boot disk's list of files, which the data disk has already", "error", err)
		return nil
	} else if err != nil {
		return err
	}
	moved, err := Moved(m.Root)
	if err != nil {
		return err
	}
	binds, planned := slices.Concat(paths.Binds, moved), record.New()
	for _, file := range built.Paths() {
		if onDisk := sourceIn(binds, file); onDisk != file && !IsNodeState(file) {
			planned.Files[onDisk] = built.Files[file]
		}
	}
	if firstMeeting {
		if err := dropFormerFiles(m, planned); err != nil {
			return err
		}
	}
	for _, b := range binds {
		entries, _ := os.ReadDir(m.path(b.Source)) // the copy reports a failure
		if _, mounted := sys.MountedAt(b.Target); mounted || !firstMeeting && len(entries) > 0 {
			continue
		}
		if err := carryTree(m, b, built); err != nil {
			return fmt.Errorf("copy %s to the data disk: %w", b.Target, err)
		}
	}
	if len(planned.Files) == 0 && m.absent(carriedFile) {
		return nil
	}
	text, err := json.Marshal(planned)
	if err == nil {
		_, err = atomicfile.Write(m.path(carriedFile), text, 0o600)
	}
	if unwritable(err) {
		return nil // k3s must start, to clear a full disk; the next boot writes it
	}
	return err
}

// carryTree lets the config's files replace the disk's, and adds the base's where the disk has none. The node's state
// is never replaced, and is added to only by the config, as with a CA of the user's own.
func carryTree(m *machine, b paths.Bind, built *record.Record) error {
	return m.walk(b.Target, func(file string, e fs.DirEntry) error {
		_, configured := built.Files[file]
		inside := func(path string) bool { return blockdev.Within(path, file) }
		isState, to := IsNodeState(file), b.Source+strings.TrimPrefix(file, b.Target)
		switch {
		case isState && !configured && !e.IsDir(), !e.IsDir() && !e.Type().IsRegular() && e.Type() != fs.ModeSymlink:
			return nil
		case b.Unit == "" && !configured && !e.IsDir():
			return nil // it is data, for MovePaths
		case isState && e.IsDir() && !slices.ContainsFunc(built.Paths(), inside):
			return fs.SkipDir
		case !m.absent(to) && (!configured || isState || e.IsDir()):
			return nil
		}
		c, err := livefs.Describe(m.Root, file)
		if err != nil {
			return err
		}
		c.Path = to
		return livefs.Write(m.Root, c)
	})
}

// dropFormerFiles deletes what only an earlier boot disk's config had, unless it has been changed since.
func dropFormerFiles(m *machine, planned *record.Record) error {
	text, err := os.ReadFile(m.path(carriedFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	former, tree := record.New(), draft.New(livefs.Tree(m.Root))
	if err == nil {
		err = json.Unmarshal(text, former)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", carriedFile, err)
	}
	for file := range planned.Files {
		delete(former.Files, file)
	}
	if _, err := former.Undo(tree); err != nil {
		return err
	}
	for _, c := range tree.Changes() {
		if blockdev.Within(c.Path, paths.DataDir) && c.Op != plan.OpMkdir {
			if err := livefs.Write(m.Root, c); err != nil {
				return err
			}
		}
	}
	return nil
}

// sourceIn returns where the data disk has a path, or the path itself if no bind covers it. The last bind wins.
func sourceIn(binds []paths.Bind, path string) string {
	for _, b := range slices.Backward(binds) {
		if blockdev.Within(path, b.Target) {
			return b.Source + strings.TrimPrefix(path, b.Target)
		}
	}
	return path
}

// UpdateBootDisk repeats on the boot disk, which a later data disk is filled from, what has been changed through the
// binds. The paths are in the order of their change. It may be repeated.
func UpdateBootDisk(ctx context.Context, h Host, changed []string) error {
	m := New(h, config.Storage{}, "").host
	for _, b := range paths.Binds {
		files := slices.DeleteFunc(slices.Clone(changed), func(file string) bool {
			return !strings.HasPrefix(file, b.Target+"/")
		})
		if len(files) == 0 || m.absent(b.Source) { // an adopted machine has no binds
			continue
		}
		if err := copyUnderBind(ctx, m, b, files); err != nil {
			return fmt.Errorf("update the boot disk's %s: %w", b.Target, err)
		}
	}
	return nil
}

func copyUnderBind(ctx context.Context, m *machine, b paths.Bind, files []string) error {
	// A copy of the parent's mount, attached nowhere, has none of the mounts on it.
	parent, point := filepath.Split(b.Target)
	fd, err := unix.OpenTree(unix.AT_FDCWD, m.path(parent), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	bare := &machine{Host: m.Host}
	bare.Root = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd)
	bare.setImmutable(ctx, point, false)
	defer bare.setImmutable(ctx, point, true)
	for _, file := range files {
		c, err := livefs.Describe(m.Root, sourceIn(paths.Binds, file))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			c = plan.Remove(file, "")
		case err != nil:
			return err
		case IsNodeState(file):
			continue
		}
		c.Path = strings.TrimPrefix(file, parent)
		if err := livefs.Write(bare.Root, c); err != nil {
			return err
		}
	}
	return nil
}
