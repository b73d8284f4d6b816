//go:build linux

package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// arriving holds a copy until it has been compared.
const arriving = paths.DataDir + "/arriving"

// failedMove spaces the tries, each of which reads every file, and may stop the pods.
type failedMove struct {
	err   error
	retry time.Time
}

// MovePaths moves to the data disk what the card holds in the further directories, and binds those. quiesce stops all
// that writes there; it is called only if there is work, and room for it. The card's files go only once their copy has
// been compared and has its final name, so a power cut at any point leaves one whole copy, and the next call goes on.
// After a failure Guard says whether k3s can run with things as they are.
func (m *Manager) MovePaths(ctx context.Context, quiesce func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failedMove.err != nil && m.host.Now().Before(m.failedMove.retry) {
		return m.failedMove.err
	}
	pause := time.Minute
	err := m.movePaths(ctx, func() error {
		err := quiesce()
		if err == nil {
			pause = time.Hour
		}
		return err
	})
	if err != nil && m.Guard() != nil {
		pause = time.Minute // there are no pods to disturb
	}
	m.failedMove = failedMove{err, m.host.Now().Add(pause)}
	return err
}

func (m *Manager) movePaths(ctx context.Context, quiesce func() error) error {
	sys, card, err := m.look()
	if err != nil {
		return err
	}
	if m.checkData(sys, card) != nil {
		return nil //nolint:nilerr // Mount reports a disk that has just gone
	}
	todo, err := m.furthers(sys, card)
	todo = slices.DeleteFunc(todo, func(f further) bool {
		return f.placing < unmoved || f.placing == unmoved && (m.absent(f.Target) || m.programOnTrial())
	})
	if len(todo) == 0 {
		return err
	}
	stays := func(f further, err error) error {
		return reason.DataNotMoved.Errorf("%s is still on the boot disk: %v.", f.Target, err)
	}
	for _, f := range todo {
		if _, err := m.mountsInTheWay(sys, f.Target); err != nil {
			return err
		}
		if err := m.checkRoomFor(ctx, f); err != nil {
			return stays(f, err)
		}
	}
	if err := quiesce(); err != nil {
		return stays(todo[0], err)
	}
	for _, f := range todo {
		if err := m.move(ctx, f); err != nil {
			return stays(f, errors.Join(err, os.RemoveAll(m.path(arriving))))
		}
	}
	return cmp.Or(m.mountPaths(ctx), m.mountAllRequired(ctx))
}

func (m *Manager) checkRoomFor(ctx context.Context, f further) error {
	if err := os.RemoveAll(m.path(arriving)); err != nil || f.placing == unbound {
		return err // most likely the disk has that copy already
	}
	if _, err := os.ReadDir(m.path(f.Target)); err != nil {
		return err
	}
	size, err := livefs.Size(ctx, m.path(f.Target))
	return cmp.Or(err, livefs.CheckRoom(m.path(paths.DataDir), size))
}

func (m *Manager) move(ctx context.Context, f further) error {
	if err := m.clearWay(ctx, f.Target); err != nil {
		return err
	}
	if user := m.userOf(f.Target); user != "" {
		return fmt.Errorf("%s has it open", user)
	}
	from := m.path(f.Target)
	// Where the disk has other files for this directory, the two are never mixed, and the disk's keep their place.
	to := m.path(f.Source)
	_ = os.Remove(to) // which succeeds only where it has none
	for n := 1; ; n++ {
		if _, err := os.Lstat(to); errors.Is(err, fs.ErrNotExist) {
			m.host.Log.Info("moving a directory to the data disk", "from", from, "to", to)
			if err := m.copyAs(ctx, from, to); err != nil {
				return err
			}
			break
		}
		err := livefs.Compare(ctx, m.host.Run, from, to)
		if err == nil {
			break
		} else if !errors.Is(err, livefs.ErrDiffers) {
			return err
		}
		to = m.path(fmt.Sprint(f.Source, "/from-boot-disk-", n))
	}
	if err := m.emptyOut(ctx, f.Target); err != nil && !Unwritable(err) {
		return err
	}
	return m.bind(ctx, f.Bind)
}

func (m *Manager) copyAs(ctx context.Context, from, to string) error {
	if err := livefs.CopyTree(ctx, m.host.Run, from, m.path(arriving)); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	return atomicfile.Rename(m.path(arriving), to)
}

// emptyOut deletes what is in a directory of the card, durably: what came back would be taken for other data.
func (m *Manager) emptyOut(ctx context.Context, dir string) error {
	entries, err := os.ReadDir(m.path(dir))
	if len(entries) == 0 {
		return err
	}
	err = m.walk(dir, func(path string, e fs.DirEntry) error {
		if e.IsDir() {
			m.setImmutable(ctx, path, false) // it may have been a mount point
		}
		return nil
	})
	for _, e := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(m.path(dir), e.Name())))
	}
	return cmp.Or(err, m.run(ctx, "sync", "--file-system", m.path(dir)))
}

// dataOnCard returns a file that the card has in a directory of the data disk's, or "".
// The config's files, which carry has copied, are deleted if they are all that is there.
func (m *Manager) dataOnCard(ctx context.Context, f further) (string, error) {
	file, err := m.firstFile(f.Target, func(string) bool { return true })
	if file == "" {
		return "", err
	}
	built, err := record.Read(livefs.Tree(m.host.Root))
	if err != nil {
		return "", err
	}
	file, err = m.firstFile(f.Target, func(path string) bool {
		_, configured := built.Files[path]
		return !configured || m.absent(sourceIn([]paths.Bind{f.Bind}, path))
	})
	if file != "" || err != nil {
		return file, err
	}
	if err := m.emptyOut(ctx, f.Target); !Unwritable(err) {
		return "", err
	}
	return "", nil
}

// mountsInTheWay lists the mounts under dir, and refuses one that nobody would make again.
func (m *Manager) mountsInTheWay(sys *blockdev.System, dir string) ([]string, error) {
	points := sys.MountPointsUnder(dir)
	for _, point := range points {
		// A kubelet whose root-dir this is leaves its pods' volumes mounted.
		ofPod := isWorkload("/var/lib/kubelet" + strings.TrimPrefix(point, dir))
		if !ofPod && !m.isRequired(sys, point) && !slices.Contains(Bound(sys), point) {
			return nil, reason.DataNotMoved.Errorf("%s has a mount at %s, which storage.mounts must list.", dir, point)
		}
	}
	return points, nil
}

func (m *Manager) clearWay(ctx context.Context, dir string) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	points, err := m.mountsInTheWay(sys, dir)
	for _, point := range slices.Backward(points) {
		err = cmp.Or(err, m.unmount(ctx, point))
	}
	return err
}

// userOf names a process that has something under dir open, whose later writes would be lost, or returns "".
func (m *Manager) userOf(dir string) string {
	processes, _ := os.ReadDir(m.path("/proc")) // blockdev.Read has just read from it
	for _, p := range processes {
		if _, err := strconv.Atoi(p.Name()); err != nil {
			continue
		}
		home := m.path("/proc/" + p.Name())
		links, _ := filepath.Glob(home + "/fd/*") // the process may just have ended
		for _, link := range append(links, home+"/cwd") {
			if to, _ := os.Readlink(link); blockdev.Within(to, dir) {
				name, _ := os.ReadFile(home + "/comm")
				return fmt.Sprintf("process %s (%s)", p.Name(), printable(strings.TrimSpace(string(name))))
			}
		}
	}
	return ""
}
