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
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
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

// purpose says how much of a config is read.
type purpose int

const (
	toBuild purpose = iota
	toOperate
	toValidate
)

type loader struct {
	*report
	// dir is what relative paths start from.
	dir        string
	patterns   map[string]*regexp.Regexp
	secretText int
	// clusterRanges are those of pods and services, once checkK3s has run.
	clusterRanges []netip.Prefix
	purpose       purpose
	// skipped are the keys whose secrets have not been read, for toValidate.
	skipped []string
	// referenced are the values that came from {file: PATH} and {env: NAME}, and are no whole files.
	referenced []string
	// secretFiles are those that a checkout need not have, public keys aside.
	secretFiles []string
}

// Load reads and checks the config at path. Its error holds a *Faults; for a
// missing file it is also fs.ErrNotExist.
func Load(path string) (*Config, error) { return load(path, toBuild) }

// LoadOutline is Load for talking to a cluster that exists. It needs none of the
// variables and files that the config names: secrets stay empty, and the rules
// that only a build needs are not checked. Nothing may be built from its result.
func LoadOutline(path string) (*Config, error) { return load(path, toOperate) }

// LoadWithoutSecrets is Load for a checkout that has none. It makes every check that does not need their values,
// and returns the keys that it has skipped. Nothing may be built from its result.
func LoadWithoutSecrets(path string) (c *Config, skipped []string, err error) {
	data, err := readFile(path)
	if err != nil {
		return nil, nil, err
	}
	return parse(data, path, toValidate)
}

func load(path string, p purpose) (*Config, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	c, _, err := parse(data, path, p)
	return c, err
}

func readFile(path string) ([]byte, error) {
	data, err := text.ReadLimited(path, maxFileSize)
	if err == nil {
		return data, nil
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
func Parse(data []byte, path string) (*Config, error) {
	c, _, err := parse(data, path, toBuild)
	return c, err
}

// decodeFile checks no more than each key's form, and leaves those faults in the loader.
func decodeFile(data []byte, path string, p purpose) (*loader, *Config, error) {
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", path, err)
	}
	r := &report{file: path, lines: map[string]int{}, unread: map[string]bool{}}
	l := &loader{report: r, dir: dir, patterns: map[string]*regexp.Regexp{}, purpose: p}
	root := l.document(data)
	if root == nil {
		return nil, nil, l.err()
	}
	c := &Config{
		Version: formatVersion, Cluster: defaultCluster, Servers: 1, Join: JoinOpen,
		User:  User{Name: defaultUser},
		K3s:   K3s{Version: "stable"},
		Drain: Drain{Timeout: 300 * time.Second},
	}
	l.decode(root, reflect.ValueOf(c).Elem(), "", "")
	return l, c, nil
}

func parse(data []byte, path string, p purpose) (_ *Config, skipped []string, _ error) {
	l, c, err := decodeFile(data, path, p)
	if err != nil {
		return nil, nil, err
	}
	for i, peer := range c.Peers {
		l.checkPeer(item("peers", i), peer)
	}
	if strings.HasPrefix(c.K3s.Version, "1.") {
		c.K3s.Version = "v" + c.K3s.Version
	}
	if p != toOperate {
		l.check(c)
	}
	if err := l.err(); err != nil {
		return nil, l.skipped, err
	}
	c.SecretFiles = l.secretFiles
	return c, l.skipped, nil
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

// document returns the top mapping of a config, or nil after a fault. The
// result is within the limits, so it can be walked without care for alias loops.
func (r *report) document(data []byte) *yaml.Node {
	if len(data) > maxFileSize {
		r.at(0, "", "is larger than the limit of 1 MiB",
			"check that this is the config; give long content as {file: PATH}")
		return nil
	}
	text := text.Plain(data)
	if i := strings.IndexFunc(text, notText); i >= 0 {
		r.at(1+strings.Count(text[:i], "\n"), "", "has a control character, or bytes that are not UTF-8",
			"save the file as plain text in UTF-8")
		return nil
	}
	reader := yamldoc.Reader{Limits: yamldoc.Limits{Depth: maxDepth, Values: maxValues, Text: maxText}}
	docs, fault := reader.Read(text)
	switch {
	case fault != nil:
		r.at(fault.Line, "", fault.Message, fault.Fix)
	case len(docs) == 0:
		r.at(0, "", "holds no settings", "write `version: 1`, or delete the file and run `prole-image init`")
	case len(docs) > 1:
		r.at(docs[1].Line, "", "has a second YAML document", "remove the --- above this line")
	case docs[0].Kind != yaml.MappingNode:
		r.at(docs[0].Line, "", "is not a set of `key: value` lines",
			"check that this is the config; `prole-image init` writes one")
	case r.knownVersion(docs[0]):
		return docs[0]
	}
	return nil
}

func notText(c rune) bool {
	return c == utf8.RuneError || unicode.IsControl(c) && c != '\n' && c != '\t'
}

// knownVersion stops at a later format, whose keys would all look like mistakes.
func (r *report) knownVersion(root *yaml.Node) bool {
	for pair := range slices.Chunk(root.Content, 2) {
		var version int
		if pair[0].Value == "version" && pair[1].Decode(&version) == nil && version > formatVersion {
			message := fmt.Sprintf("is %d, and this release reads version %d", version, formatVersion)
			r.at(pair[0].Line, "version", message, "install a newer prole-image")
			return false
		}
	}
	return true
}

type entry struct {
	name  string
	line  int
	value *yaml.Node
}

// entries lists a mapping's keys, with those that << merges in, each once.
func (r *report) entries(n *yaml.Node, key string) []entry {
	var own, merged []entry
	seen := map[string]int{}
	for i := 0; i < len(n.Content); i += 2 {
		line, k, v := n.Content[i].Line, yamldoc.Resolve(n.Content[i]), yamldoc.Resolve(n.Content[i+1])
		switch {
		case k.Kind != yaml.ScalarNode:
			r.at(line, key, "has a key that is not a plain word", "put quotes around a value that begins with { or [")
		case k.ShortTag() == "!!merge":
			for _, m := range items(v) {
				if m := yamldoc.Resolve(m); m.Kind == yaml.MappingNode {
					merged = append(merged, r.entries(m, key)...)
				} else {
					r.at(line, child(key, "<<"), "can merge only a mapping",
						"name an anchor that is set on `key: value` lines")
				}
			}
		case seen[k.Value] > 0:
			r.at(line, child(key, k.Value), fmt.Sprintf("is already set on line %d", seen[k.Value]),
				"join the two, or remove one")
		default:
			seen[k.Value] = line
			own = append(own, entry{k.Value, line, v})
		}
	}
	for _, e := range merged {
		if seen[e.name] == 0 {
			seen[e.name] = e.line
			own = append(own, e)
		}
	}
	return own
}

// items takes a single value as a list of one.
func items(n *yaml.Node) []*yaml.Node {
	if n.Kind == yaml.SequenceNode {
		return n.Content
	}
	return []*yaml.Node{n}
}
