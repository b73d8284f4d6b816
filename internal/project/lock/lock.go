// Package lock reads and writes prole.lock, which records what builds have
// resolved so that later builds repeat them. It holds no secret and no path from outside the project.
package lock

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"time"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// FileName is the lock's name, beside the config.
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
	return slices.DeleteFunc(slices.Sorted(maps.Keys(l.Operators)), func(name string) bool { return l.Operators[name] != Revoked })
}

// Base pins one base image.
type Base struct {
	// URL is where a named base was found. A base given by URL has it as its key.
	URL string `yaml:"url,omitempty"`
	// Checksum is "sha256:HEX" or "sha512:HEX", of the file as downloaded.
	Checksum string `yaml:"checksum"`
}

// Addon pins one manifest or chart.
type Addon struct {
	// Version and URL are what a chart repository's index gave.
	Version  string `yaml:"version,omitempty"`
	URL      string `yaml:"url,omitempty"`
	Checksum string `yaml:"checksum"`
}

// Release pins one release of a program for all architectures.
type Release struct {
	// Asked is the channel or version that Version was resolved from.
	Asked   string `yaml:"asked,omitempty"`
	Version string `yaml:"version,omitempty"`
	// Assets maps the names of release files to their checksums.
	Assets map[string]string `yaml:"assets,omitempty"`
}

// Load reads the lock at path. A missing file gives an empty lock that Save will create.
func Load(path string) (*Lock, error) {
	l := &Lock{path: path}
	data, err := readLimited(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		l.Version = version
	case err != nil:
		return nil, fmt.Errorf("read %s: %w", path, err)
	default:
		if err := l.parse(data); err != nil {
			return nil, hint.Usage(fmt.Errorf("read %s: %w", path, err))
		}
	}
	l.Generation = max(l.Generation, 1)
	l.makeMaps()
	l.saved = l.clone()
	return l, nil
}

// Path returns where the lock is kept.
func (l *Lock) Path() string { return l.path }

// Stamp returns the epoch, first setting it to now if the lock has none.
func (l *Lock) Stamp(now time.Time) time.Time {
	if l.Epoch.IsZero() {
		l.Epoch = now.UTC().Truncate(time.Second)
	}
	return l.Epoch
}

func readLimited(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if len(data) > maxSize {
		return nil, errors.New("it is over 1 MiB, which no lock is")
	}
	return data, err
}

var conflictMark = regexp.MustCompile(`(?m)^(<{7}|={7}|>{7})(\s|$)`)

func (l *Lock) parse(data []byte) error {
	const restore = "restore it from version control, or delete it to resolve everything again"
	if at := conflictMark.FindIndex(data); at != nil {
		err := fmt.Errorf("line %d is a merge conflict mark", 1+bytes.Count(data[:at[0]], []byte("\n")))
		return hint.With(err, "keep one side of each conflict, and remove the marks")
	}
	// Aliases would be expanded when the lock is saved.
	if _, fault := yamldoc.Read(string(data)); fault != nil {
		return hint.With(fault, restore)
	}
	// The version comes first, since a newer release may have changed any other key.
	var head struct {
		Version int `yaml:"version"`
	}
	if err := yaml.Unmarshal(data, &head); err != nil {
		return hint.With(err, restore)
	}
	if head.Version > version {
		err := fmt.Errorf("it has version %d, and this release reads version %d", head.Version, version)
		return hint.With(err, "upgrade prole-image")
	}
	if head.Version < 1 {
		return hint.With(errors.New("it has no version"), restore)
	}
	dec := yaml.NewDecoder(bytes.NewReader(data))
	dec.KnownFields(true)
	if err := dec.Decode(l); err != nil {
		return hint.With(err, restore)
	}
	if l.Generation < 0 {
		return hint.With(fmt.Errorf("generation is %d, and must be 1 or more", l.Generation), restore)
	}
	return nil
}

func (l *Lock) makeMaps() {
	if l.Bases == nil {
		l.Bases = map[string]Base{}
	}
	if l.K3s.Assets == nil {
		l.K3s.Assets = map[string]string{}
	}
	if l.Addons == nil {
		l.Addons = map[string]Addon{}
	}
	if l.Operators == nil {
		l.Operators = map[string]string{}
	}
	if l.HostKeys == nil {
		l.HostKeys = map[string]string{}
	}
	if l.Tailscale.Assets == nil {
		l.Tailscale.Assets = map[string]string{}
	}
}

func (l *Lock) clone() *Lock {
	c := *l
	c.Bases, c.K3s.Assets, c.saved = maps.Clone(l.Bases), maps.Clone(l.K3s.Assets), nil
	c.Addons, c.HostKeys = maps.Clone(l.Addons), maps.Clone(l.HostKeys)
	c.Tailscale.Assets, c.Operators = maps.Clone(l.Tailscale.Assets), maps.Clone(l.Operators)
	return &c
}

func (l *Lock) marshal() ([]byte, error) {
	out := bytes.NewBufferString(header)
	enc := yaml.NewEncoder(out)
	enc.SetIndent(2)
	if err := errors.Join(enc.Encode(l), enc.Close()); err != nil {
		return nil, err
	}
	return out.Bytes(), nil
}
