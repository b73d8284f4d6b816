package config

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// The limits, which docs/configuration.md states.
const (
	maxFileSize = 1 << 20
	maxDepth    = 32
	maxValues   = 200_000  // with every alias expanded
	maxText     = 16 << 20 // with every alias expanded; again for the secrets that are read
	maxFaults   = 1000
)

const (
	formatVersion  = 1
	defaultCluster = "prole"
	defaultUser    = "admin"
)

type loader struct {
	*report
	// dir is what relative paths start from.
	dir        string
	patterns   map[string]*regexp.Regexp
	secretText int
	// clusterRanges are those of pods and services, once checkK3s has run.
	clusterRanges []netip.Prefix
	// outline leaves secrets unread.
	outline bool
}

// Load reads and checks the config at path. Its error holds a *Faults; for a
// missing file it is also fs.ErrNotExist.
func Load(path string) (*Config, error) { return load(path, false) }

// LoadOutline is Load for talking to a cluster that exists. It needs none of the
// variables and files that the config names: secrets stay empty, and the rules
// that only a build needs are not checked. Nothing may be built from its result.
func LoadOutline(path string) (*Config, error) { return load(path, true) }

func load(path string, outline bool) (*Config, error) {
	data, err := text.ReadLimited(path, maxFileSize)
	if err == nil {
		return parse(data, path, outline)
	}
	fix := "name a readable file with --config"
	if errors.Is(err, fs.ErrNotExist) {
		fix = "run `prole-image init` to write one, or name yours with --config"
	}
	fault := Fault{File: path, Message: "cannot be read: " + hint.Cause(err).Error(), Fix: fix}
	return nil, hint.Usage(&Faults{List: []Fault{fault}, cause: err})
}

// Parse is Load for a config that is already in memory. Path names it in
// faults, and relative paths in it start from path's directory.
func Parse(data []byte, path string) (*Config, error) { return parse(data, path, false) }

func parse(data []byte, path string, outline bool) (*Config, error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	r := &report{file: path, lines: map[string]int{}, unread: map[string]bool{}}
	l := &loader{report: r, dir: dir, patterns: map[string]*regexp.Regexp{}, outline: outline}
	root := l.document(data)
	if root == nil {
		return nil, l.err()
	}
	c := &Config{
		Version: formatVersion, Cluster: defaultCluster, Servers: 1, Join: JoinOpen,
		User:  User{Name: defaultUser},
		K3s:   K3s{Version: "stable"},
		Drain: Drain{Timeout: 300 * time.Second},
	}
	l.decode(root, reflect.ValueOf(c).Elem(), "", "")
	for i, peer := range c.Peers {
		l.checkPeer(item("peers", i), peer)
	}
	if !outline {
		l.check(c)
	}
	if err := l.err(); err != nil {
		return nil, err
	}
	return c, nil
}

// localPath makes a path on this computer absolute.
func (l *loader) localPath(name string) string {
	path := filepath.FromSlash(name)
	if rest, ok := strings.CutPrefix(path, "~"+string(filepath.Separator)); ok {
		if home, err := os.UserHomeDir(); err == nil {
			path = filepath.Join(home, rest)
		}
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(l.dir, path)
	}
	return path
}

// localFile returns the absolute path of a file on this computer that key
// names, or "" after a fault.
func (l *loader) localFile(key, name string) string {
	path := l.localPath(name)
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("not a regular file")
	}
	if err != nil {
		l.refuse(key, fmt.Sprintf("cannot read %s: %v", quote(path), hint.Cause(err)),
			"name an existing file; a relative path starts from the config's directory")
		return ""
	}
	return path
}
