package lock

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Save writes what has changed since Load into the file, and touches nothing if
// nothing has. What another process saved meanwhile is kept, and is in l
// afterwards: read Epoch after Save. If that process pinned the same thing
// differently, Save fails and the file stays as it is.
func (l *Lock) Save() error {
	if same(l, l.saved) {
		return nil
	}
	target := l.path
	if resolved, err := filepath.EvalSymlinks(target); err == nil {
		target = resolved
	}
	release, err := exclude(target)
	if err != nil {
		return fmt.Errorf("write %s: %w", l.path, err)
	}
	defer release()

	merged, err := Load(l.path)
	if err != nil {
		return err
	}
	if clash := merged.take(l); clash != "" {
		err := fmt.Errorf("write %s: another run has changed %s meanwhile", l.path, clash)
		return hint.With(err, "run the command again")
	}
	if !same(merged, merged.saved) {
		data, err := merged.marshal()
		if err != nil {
			return fmt.Errorf("write %s: %w", l.path, err)
		}
		if _, err := atomicfile.Write(target, data, 0o644); err != nil {
			return err
		}
	}
	merged.saved = merged.clone()
	*l = *merged
	return nil
}

func same(a, b *Lock) bool {
	x, errA := a.marshal()
	y, errB := b.marshal()
	return errA == nil && errB == nil && bytes.Equal(x, y)
}

// take lays the changes of ours over l, and names a part that both have changed.
func (l *Lock) take(ours *Lock) (clash string) {
	was := ours.saved
	// Of two first builds, the one that saves first sets the epoch.
	if !ours.Epoch.Equal(was.Epoch) && l.Epoch.Equal(was.Epoch) {
		l.Epoch = ours.Epoch
	}
	if ours.Generation != was.Generation {
		l.Generation = max(l.Generation, ours.Generation)
	}
	l.Revision = max(l.Revision, ours.Revision)
	switch {
	case !mergeMap(l.Operators, was.Operators, ours.Operators):
		return "the operators"
	case !merge(&l.Key, was.Key, ours.Key):
		return "the cluster key"
	case !merge(&l.ClusterID, was.ClusterID, ours.ClusterID):
		return "the cluster ID"
	case !mergeMap(l.Bases, was.Bases, ours.Bases):
		return "the base"
	case !l.K3s.take(was.K3s, ours.K3s):
		return "k3s"
	case !l.Tailscale.take(was.Tailscale, ours.Tailscale):
		return "Tailscale"
	case !mergeMap(l.Addons, was.Addons, ours.Addons), !mergeMap(l.HostKeys, was.HostKeys, ours.HostKeys):
		return "the add-ons"
	}
	return ""
}

func (k *Release) take(was, ours Release) bool {
	// Checksums belong to one version, so they merge only within it.
	switch k.Version {
	case ours.Version:
		if was.Version != ours.Version {
			was.Assets = nil
		}
		return merge(&k.Asked, was.Asked, ours.Asked) && mergeMap(k.Assets, was.Assets, ours.Assets)
	case was.Version:
		k.Asked, k.Version = ours.Asked, ours.Version
		clear(k.Assets)
		return mergeMap(k.Assets, nil, ours.Assets)
	}
	return same(&Lock{K3s: was}, &Lock{K3s: ours})
}

// merge is a three-way merge of one value. It reports false for a conflict.
func merge[T comparable](theirs *T, was, ours T) bool {
	if *theirs == was {
		*theirs = ours
	}
	return *theirs == ours || ours == was
}

func mergeMap[T comparable](theirs, was, ours map[string]T) bool {
	var absent T
	for _, side := range []map[string]T{was, ours} {
		for key := range side {
			value := theirs[key]
			if !merge(&value, was[key], ours[key]) {
				return false
			}
			theirs[key] = value
			if value == absent {
				delete(theirs, key)
			}
		}
	}
	return true
}

// exclude waits until no other process is saving the lock at path. It locks the
// directory, since the file is replaced and a second file would litter the project.
func exclude(path string) (release func(), err error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(dir); err != nil {
		return nil, err
	}
	if runtime.GOOS != "windows" {
		if l := flock.New(dir, flock.SetFlag(os.O_RDONLY)); l.Lock() == nil {
			return func() { _ = l.Unlock() }, nil
		}
	}
	// Windows and NFS cannot lock a directory.
	l := flock.New(filepath.Join(os.TempDir(), fmt.Sprintf("prole-image-%.8x.lock", sha256.Sum256([]byte(dir)))))
	if err := l.Lock(); err != nil {
		return nil, err
	}
	return func() { _ = l.Unlock() }, nil
}
