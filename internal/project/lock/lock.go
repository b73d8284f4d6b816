// Package lock reads and writes prole.lock, which records what builds have
// resolved so that later builds repeat them. It holds no secret and no path from outside the project.
package lock

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"time"

	"gopkg.in/yaml.v3"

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
	// Asked is the channel or version that Version was resolved from.
	Asked   string `yaml:"asked,omitempty"`
	Version string `yaml:"version,omitempty"`
	// Assets maps the names of release files to their checksums.
	Assets map[string]string `yaml:"assets,omitempty"`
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
