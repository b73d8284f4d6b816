// Package lock reads and writes prole.lock, which records what builds have
// resolved so that later builds repeat them. It holds no secret and no path from outside the project.
package lock

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

const FileName = "prole.lock"

const (
	version = 1
	maxSize = 1 << 20
	header  = `# Written by prole-image. Commit this file: it holds no secret.
# It pins what builds resolved, so that they repeat. To move to a newer base
# or k3s, delete its entry under "bases", or the "k3s" section, and build again.
`
)

// Lock is the content of prole.lock. Change its fields, then call Save.
type Lock struct {
	Version int `yaml:"version"`
	// Key is the fingerprint of the cluster key.
	Key       string `yaml:"key,omitempty"`
	ClusterID string `yaml:"cluster-id,omitempty"`
	// Generation numbers the image credentials, from 1.
	Generation int `yaml:"generation"`
	// Revision is the last that `apply` has begun from this config.
	Revision int `yaml:"revision,omitempty"`
	// Operators gives, by name, the fingerprint of each added operator's key, or Revoked.
	Operators map[string]string `yaml:"operators,omitempty"`
	// Epoch is the time of the first build, which later builds use in place of the clock.
	Epoch time.Time `yaml:"epoch,omitempty"`
	// Bases is keyed by "NAME/ARCH" for a named base, and otherwise by URL.
	Bases     map[string]Base `yaml:"bases,omitempty"`
	K3s       Release         `yaml:"k3s,omitempty"`
	Tailscale Release         `yaml:"tailscale,omitempty"`
	// Addons is keyed by URL, by "REPO CHART [VERSION]", or by a file's path from the config.
	Addons map[string]Addon `yaml:"addons,omitempty"`
	// HostKeys holds lines of known_hosts, by "HOST:PORT".
	HostKeys map[string]string `yaml:"host-keys,omitempty"`

	path string
	// saved is the file as last read or written, from which Save tells what changed.
	saved *Lock
}

// Revoked stands in Lock.Operators for a name that is never used again.
const Revoked = "revoked"

// RevokedOperators lists those names.
func (l *Lock) RevokedOperators() []string {
	names := slices.Sorted(maps.Keys(l.Operators))
	return slices.DeleteFunc(names, func(name string) bool { return l.Operators[name] != Revoked })
}

type Base struct {
	// URL is where a named base was found. A base given by URL has it as its key.
	URL string `yaml:"url,omitempty"`
	// Checksum is "sha256:HEX" or "sha512:HEX", of the file as downloaded.
	Checksum string `yaml:"checksum"`
}

type Addon struct {
	// Version and URL are what a chart repository's index gave.
	Version  string `yaml:"version,omitempty"`
	URL      string `yaml:"url,omitempty"`
	Checksum string `yaml:"checksum"`
}

// Release pins one release of a program for all architectures.
type Release struct {
	// Asked is the channel or version that Version was resolved from. An upgrade moves only Version.
	Asked   string `yaml:"asked,omitempty"`
	Version string `yaml:"version,omitempty"`
	// Assets maps the names of release files to their checksums.
	Assets map[string]string `yaml:"assets,omitempty"`
}

// For returns the version that is pinned for asked, or else asked.
func (k *Release) For(asked string) string {
	if k.Asked == asked {
		return cmp.Or(k.Version, asked)
	}
	return asked
}

// Load reads the lock at path. A missing file gives an empty lock that Save will create.
func Load(path string) (*Lock, error) {
	l := &Lock{path: path}
	data, err := text.ReadLimited(path, maxSize)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		l.Version = version
	case err != nil:
		return nil, fmt.Errorf("read %s: %w", path, err)
	case len(data) > maxSize:
		return nil, fmt.Errorf("read %s: it is over 1 MiB, which no lock is", path)
	default:
		if err := l.parse(data); err != nil {
			next := cmp.Or(hint.Next(err), "restore it from version control, or delete it to resolve everything again")
			return nil, hint.Usage(hint.With(fmt.Errorf("read %s: %w", path, err), "%s", next))
		}
	}
	l.Generation = max(l.Generation, 1)
	l = l.clone()
	l.saved = l.clone()
	return l, nil
}

func (l *Lock) Path() string { return l.path }

// Stamp returns the epoch, first setting it to now if the lock has none.
func (l *Lock) Stamp(now time.Time) time.Time {
	if l.Epoch.IsZero() {
		l.Epoch = now.UTC().Truncate(time.Second)
	}
	return l.Epoch
}

var conflictMark = regexp.MustCompile(`(?m)^(<{7}|={7}|>{7})(\s|$)`)

func (l *Lock) parse(data []byte) error {
	if at := conflictMark.FindIndex(data); at != nil {
		err := fmt.Errorf("line %d is a merge conflict mark", 1+bytes.Count(data[:at[0]], []byte("\n")))
		return hint.With(err, "keep one side of each conflict, and remove the marks")
	}
	// Aliases would be expanded when the lock is saved.
	if _, fault := yamldoc.Read(string(data)); fault != nil {
		return fault
	}
	// The version comes first, since a newer release may have changed any other key.
	var head struct{ Version int }
	if err := yaml.Unmarshal(data, &head); err != nil {
		return err
	}
	if head.Version > version {
		err := fmt.Errorf("it has version %d, and this release reads version %d", head.Version, version)
		return hint.With(err, "upgrade prole-image")
	}
	if head.Version < 1 {
		return errors.New("it has no version")
	}
	dec := yaml.NewDecoder(bytes.NewReader(data))
	dec.KnownFields(true)
	if err := dec.Decode(l); err != nil {
		return err
	}
	if l.Generation < 0 {
		return fmt.Errorf("generation is %d, and must be 1 or more", l.Generation)
	}
	return nil
}

// clone returns a copy in which no map is nil.
func (l *Lock) clone() *Lock {
	c := *l
	c.Bases, c.Addons, c.HostKeys = copyOf(l.Bases), copyOf(l.Addons), copyOf(l.HostKeys)
	c.K3s.Assets, c.Tailscale.Assets = copyOf(l.K3s.Assets), copyOf(l.Tailscale.Assets)
	c.Operators, c.saved = copyOf(l.Operators), nil
	return &c
}

func copyOf[T any](m map[string]T) map[string]T { return maps.Collect(maps.All(m)) }

func (l *Lock) marshal() ([]byte, error) {
	out := bytes.NewBufferString(header)
	enc := yaml.NewEncoder(out)
	enc.SetIndent(2)
	err := errors.Join(enc.Encode(l), enc.Close())
	return out.Bytes(), err
}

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
