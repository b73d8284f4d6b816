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
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// arriving holds a copy until it has been compared.
const arriving = paths.DataDir + "/arriving"

// mover binds the further directories, and moves their files to the data disk.
type mover struct {
	host    *machine
	guard   guard
	mounter *mounter
	// failure stands until retry. That spaces the tries, each of which reads every file, and may stop the pods.
	failure error
	retry   time.Time
}

// MovePaths moves to the data disk what the boot disk holds in the further directories, and binds those. quiesce stops
// all that writes there; it is called only if there is work, and room for it. The boot disk's files go only once their
// copy has been compared and has its final name, so a power cut at any point leaves one whole copy, and the next call
// goes on. After a failure Guard says whether k3s can run with things as they are.
func (m *Manager) MovePaths(ctx context.Context, quiesce func() error) error {
	if err := m.busy.Acquire(ctx, 1); err != nil {
		return err
	}
	defer m.busy.Release(1)
	return m.mover.moveWhenDue(ctx, quiesce)
}

func (m *mover) moveWhenDue(ctx context.Context, quiesce func() error) error {
	if m.failure != nil && m.host.Now().Before(m.retry) {
		return m.failure
	}
	pause := time.Minute
	err := m.movePaths(ctx, func() error {
		err := quiesce()
		if err == nil {
			pause = time.Hour
		}
		return err
	})
	if err != nil && m.guard.checkAll() != nil {
		pause = time.Minute // there are no pods to disturb
	}
	m.failure, m.retry = err, m.host.Now().Add(pause)
	return err
}

func (m *mover) movePaths(ctx context.Context, quiesce func() error) error {
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	if m.guard.checkData(sys, saved) != nil {
		return nil //nolint:nilerr // Mount reports a disk that has just gone
	}
	todo, err := m.guard.furthers(sys, saved)
	todo = slices.DeleteFunc(todo, func(f further) bool {
		return f.placing < unmoved || f.placing == unmoved && (m.host.absent(f.Target) || m.programOnTrial())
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
			return stays(f, errors.Join(err, os.RemoveAll(m.host.path(arriving))))
		}
	}
	return cmp.Or(m.mountPaths(ctx), m.mounter.mountAllRequired(ctx))
}

func (m *mover) checkRoomFor(ctx context.Context, f further) error {
	if err := os.RemoveAll(m.host.path(arriving)); err != nil || f.placing == unbound {
		return err // most likely the disk has that copy already
	}
	if _, err := os.ReadDir(m.host.path(f.Target)); err != nil {
		return err
	}
	size, err := livefs.Size(ctx, m.host.path(f.Target))
	return cmp.Or(err, livefs.CheckRoom(m.host.path(paths.DataDir), size))
}

func (m *mover) move(ctx context.Context, f further) error {
	if err := m.clearWay(ctx, f.Target); err != nil {
		return err
	}
	if user := m.userOf(f.Target); user != "" {
		return fmt.Errorf("%s has it open", user)
	}
	from := m.host.path(f.Target)
	// Where the disk has other files for this directory, the two are never mixed, and the disk's keep their place.
	to := m.host.path(f.Source)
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
		to = m.host.path(fmt.Sprint(f.Source, "/from-boot-disk-", n))
	}
	if err := m.emptyOut(ctx, f.Target); err != nil && !unwritable(err) {
		return err
	}
	return m.bind(ctx, f.Bind)
}

func (m *mover) copyAs(ctx context.Context, from, to string) error {
	if err := livefs.CopyTree(ctx, m.host.Run, from, m.host.path(arriving)); err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	return atomicfile.Rename(m.host.path(arriving), to)
}

// emptyOut deletes what is in a directory of the boot disk, durably: what came back would be taken for other data.
func (m *mover) emptyOut(ctx context.Context, dir string) error {
	entries, err := os.ReadDir(m.host.path(dir))
	if len(entries) == 0 {
		return err
	}
	err = m.host.walk(dir, func(path string, e fs.DirEntry) error {
		if e.IsDir() {
			m.host.setImmutable(ctx, path, false) // it may have been a mount point
		}
		return nil
	})
	for _, e := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(m.host.path(dir), e.Name())))
	}
	return cmp.Or(err, m.host.run(ctx, "sync", "--file-system", m.host.path(dir)))
}

// dataOnBootDisk returns a file that the boot disk has in a directory of the data disk's, or "".
// The config's files, which carry has copied, are deleted if they are all that is there.
func (m *mover) dataOnBootDisk(ctx context.Context, f further) (string, error) {
	file, err := m.host.firstFile(f.Target, anyFile)
	if file == "" {
		return "", err
	}
	built, err := record.Read(livefs.Tree(m.host.Root))
	if err != nil {
		return "", err
	}
	file, err = m.host.firstFile(f.Target, func(path string) bool {
		_, configured := built.Files[path]
		return !configured || m.host.absent(sourceIn([]paths.Bind{f.Bind}, path))
	})
	if file != "" || err != nil {
		return file, err
	}
	if err := m.emptyOut(ctx, f.Target); !unwritable(err) {
		return "", err
	}
	return "", nil
}

// mountsInTheWay lists the mounts under dir, and refuses one that nobody would make again.
func (m *mover) mountsInTheWay(sys *blockdev.System, dir string) ([]string, error) {
	points := sys.MountPointsUnder(dir)
	for _, point := range points {
		// A kubelet whose root-dir this is leaves its pods' volumes mounted.
		ofPod := workload.MatchString("/var/lib/kubelet" + strings.TrimPrefix(point, dir))
		if !ofPod && !m.guard.isRequired(sys, point) && !slices.Contains(boundDirs(sys), point) {
			return nil, reason.DataNotMoved.Errorf("%s has a mount at %s, which storage.mounts must list.", dir, point)
		}
	}
	return points, nil
}

func (m *mover) clearWay(ctx context.Context, dir string) error {
	sys, err := blockdev.Read(m.host.Root)
	if err != nil {
		return err
	}
	points, err := m.mountsInTheWay(sys, dir)
	for _, point := range slices.Backward(points) {
		err = cmp.Or(err, m.host.unmount(ctx, point))
	}
	return err
}

// userOf names a process that has something under dir open, whose later writes would be lost, or returns "".
func (m *mover) userOf(dir string) string {
	processes, _ := os.ReadDir(m.host.path("/proc")) // blockdev.Read has just read from it
	for _, p := range processes {
		if _, err := strconv.Atoi(p.Name()); err != nil {
			continue
		}
		home := m.host.path("/proc/" + p.Name())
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

// programOnTrial reports whether an undo may yet bring back an older program, which would not bind what this one moves.
func (m *mover) programOnTrial() bool {
	j, err := trial.At(m.host.Root).Read()
	return err != nil || j != nil && j.NewBinary && j.State != trial.Confirmed
}

// mountPaths binds the further directories at which the boot disk has no data, and leaves the others to MovePaths.
func (m *mover) mountPaths(ctx context.Context) error {
	sys, saved, err := m.host.look()
	if err != nil {
		return err
	}
	all, err := m.guard.furthers(sys, saved)
	if err != nil {
		return err
	}
	var waiting []string
	for _, f := range all {
		if slices.ContainsFunc(waiting, func(parent string) bool { return blockdev.Within(f.Target, parent) }) {
			continue
		}
		done, err := m.mountPath(ctx, sys, f)
		if err != nil {
			return err
		}
		if !done {
			waiting = append(waiting, f.Target)
		}
	}
	return nil
}

func (m *mover) mountPath(ctx context.Context, sys *blockdev.System, f further) (done bool, _ error) {
	switch f.placing {
	case ownersMount:
		return true, m.giveWay(ctx, sys, f)
	case unbound:
		file, err := m.dataOnBootDisk(ctx, f)
		if file != "" || err != nil {
			return false, err
		}
		return true, m.bind(ctx, f.Bind)
	case unmoved:
		// A pod may have even an empty directory mounted, and would go on writing there.
		if !m.host.absent(f.Target) || m.programOnTrial() {
			return false, nil
		}
		err := atomicfile.MkdirAll(m.host.path(f.Target), 0o755)
		if err == nil {
			err = atomicfile.MkdirAll(m.host.path(f.Source), 0o755)
		}
		if unwritable(err) {
			return false, nil // then no pod can write there either, or the disk's health says why
		} else if err != nil {
			return false, err
		}
		return true, m.bind(ctx, f.Bind)
	}
	return true, nil
}

// giveWay lets a mount of the owner's take a directory over, unless the data disk has files for it.
func (m *mover) giveWay(ctx context.Context, sys *blockdev.System, f further) error {
	if !m.host.absent(f.Source) {
		if file, err := m.host.firstFile(f.Source, anyFile); err != nil {
			return err
		} else if file != "" {
			return reason.DataInTheWay.Errorf("The mount at %s would hide the data disk's %s, which is in %s.",
				f.under, f.Target, f.Source)
		}
		if slices.Contains(boundDirs(sys), f.Target) && m.guard.checkBind(sys, f.Bind) == nil {
			if err := m.host.unmount(ctx, f.Target); err != nil {
				return err
			}
		}
		if err := os.RemoveAll(m.host.path(f.Source)); err != nil {
			return err
		}
	}
	if _, mounted := sys.MountedAt(f.under); mounted || m.guard.isRequired(sys, f.under) {
		return nil
	}
	return m.host.startMountUnit(ctx, f.under, mountTimeout)
}

func (m *mover) bind(ctx context.Context, b paths.Bind) error {
	if err := m.clearWay(ctx, b.Target); err != nil {
		return err
	}
	return m.host.bind(ctx, b)
}
