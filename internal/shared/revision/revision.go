// Package revision is what `apply` gives to nodes: a config that an operator has
// signed, and the files that it names by their digests.
package revision

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const version = 1

type Revision struct {
	Version   int    `json:"version"`
	Number    int    `json:"number"`
	ClusterID string `json:"clusterID"`
	Content
}

// Content is the same for two revisions that would change the same.
type Content struct {
	// Config has a digest for the source of each extra file. Files lists those, except that an agents' form
	// leaves out the files of entries under nodes.
	Config config.Portable `json:"config"`
	Files  []Digest        `json:"files,omitempty"`
	// Binaries are the node binary, by architecture.
	Binaries map[string]Digest `json:"binaries,omitempty"`
	// Addons is the bundle, which only servers are given.
	Addons Digest `json:"addons,omitempty"`
	// Agents is the same revision without what only servers need, if there is such. AgentsOnly is true in that one.
	Agents     Digest `json:"agents,omitempty"`
	AgentsOnly bool   `json:"agentsOnly,omitempty"`
}

func (c Content) Digest() Digest {
	text, _ := json.Marshal(c) // bytes and strings
	return Sum(text)
}

// Needs lists the files that a node must have. A server keeps all, for the nodes that are off.
func (c Content) Needs(arch string, server bool) []Digest {
	needs := append(slices.Clone(c.Files), c.Binaries[arch])
	if server {
		needs = append(slices.AppendSeq(needs, maps.Values(c.Binaries)), c.Addons)
	}
	slices.Sort(needs)
	return slices.DeleteFunc(slices.Compact(needs), func(d Digest) bool { return d == "" })
}

type signed struct {
	Revision  []byte          `json:"revision"`
	Signature trust.Signature `json:"signature"`
}

func (r Revision) Sign(operator *trust.Credential) ([]byte, error) {
	r.Version = version
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	return json.Marshal(signed{text, operator.Sign(trust.ForRevision, text)})
}

func (s Store) read(d Digest) (r Revision, file signed, err error) {
	data, err := os.ReadFile(s.Path(d))
	if err == nil && Sum(data) != d {
		err = errors.New("its file is damaged")
	}
	if err == nil {
		err = errors.Join(json.Unmarshal(data, &file), json.Unmarshal(file.Revision, &r))
	}
	if err == nil && r.Version != version {
		err = fmt.Errorf("it has version %d, and this node reads version %d", r.Version, version)
	}
	if err != nil {
		return r, file, fmt.Errorf("read revision %.12s: %w", d, err)
	}
	return r, file, nil
}

// Read returns a revision whose signature was checked when the node first took it.
func (s Store) Read(d Digest) (Revision, error) {
	r, _, err := s.read(d)
	return r, err
}

// Verify returns a revision for the cluster of a member, and the operator who has signed it.
func (s Store) Verify(d Digest, member *trust.Credential) (Revision, trust.Holder, error) {
	r, file, err := s.read(d)
	if err != nil {
		return r, trust.Holder{}, err
	}
	signer, err := member.Signer(trust.ForRevision, file.Revision, file.Signature)
	if err == nil && r.ClusterID != member.ClusterID {
		err = errors.New("it is for another cluster")
	}
	if err != nil {
		return Revision{}, trust.Holder{}, fmt.Errorf("check revision %d: %w", r.Number, err)
	}
	return r, signer, nil
}

// Digest names a file by the SHA-256 of its content.
type Digest string

func Sum(data []byte) Digest { return Digest(fmt.Sprintf("%x", sha256.Sum256(data))) }

var digestShape = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Store is a directory of files that are named by their digests.
type Store string

// Path is where a file is. No text leads out of the directory.
func (s Store) Path(d Digest) string {
	if !digestShape.MatchString(string(d)) {
		d = "no-digest"
	}
	return filepath.Join(string(s), string(d))
}

func (s Store) Lacks(digests ...Digest) []Digest {
	return slices.DeleteFunc(slices.Clone(digests), func(d Digest) bool {
		_, err := os.Stat(s.Path(d))
		return err == nil
	})
}

// Put keeps what r yields, if that has the digest.
func (s Store) Put(d Digest, r io.Reader) error {
	if err := atomicfile.MkdirAll(string(s), 0o700); err != nil {
		return err
	}
	f, err := atomicfile.Create(s.Path(d), 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if got, err := filesum.Read(io.TeeReader(r, f)); err != nil {
		return err
	} else if Digest(got) != d {
		return fmt.Errorf("the file %.12s has arrived damaged", d)
	}
	return f.Commit()
}

// Prune deletes every file but the revisions for which needs returns true, and the files that it returns for those.
func (s Store) Prune(needs func(Digest, Revision) (files []Digest, keep bool)) (err error) {
	entries, _ := os.ReadDir(string(s)) // absent where `apply` was never run
	var kept []Digest
	for _, e := range entries {
		d := Digest(e.Name())
		if !s.isRevision(d) {
			continue
		}
		r, unread := s.Read(d)
		if unread != nil {
			continue
		}
		if files, keep := needs(d, r); keep {
			kept = append(append(kept, d), files...)
		}
	}
	for _, e := range entries {
		info, gone := e.Info()
		arriving := gone == nil && !digestShape.MatchString(e.Name()) && time.Since(info.ModTime()) < 24*time.Hour
		if gone == nil && !arriving && !slices.Contains(kept, Digest(e.Name())) {
			err = errors.Join(err, os.Remove(filepath.Join(string(s), e.Name())))
		}
	}
	return err
}

// Open returns the config, in which the source of each extra file is its digest.
func (c Content) Open() (*config.Config, error) {
	return c.Config.Open(func(digest string) string { return digest })
}

// Permits fails unless an agent may have the file d. Those of an entry are for the member that has
// its name, or the hardware that it matches.
func (c Content) Permits(d Digest, name string, hardware []string) error {
	c, _, err := c.withoutServers()
	if err != nil {
		return err
	}
	cfg, err := c.Open()
	if err != nil {
		return err
	}
	isIt := func(f config.File) bool { return Digest(f.Source) == d }
	matched, refusal := config.FindNode(cfg.Nodes, name, hardware...), ErrNotItsOwn
	for _, entry := range cfg.Nodes {
		switch {
		case !slices.ContainsFunc(entry.Files, isIt):
		case entry.Name == name, entry.Key() == matched.Key():
			return nil
		default:
			refusal = fmt.Errorf("%w: it is of an entry under nodes for other hardware than %s has joined with; "+
				"if that entry is its own, give it `name: %[2]s`", ErrNotItsOwn, name)
		}
	}
	if slices.Contains(c.Needs("", true), d) {
		return nil
	}
	return refusal
}

var ErrNotItsOwn = errors.New("that file is not this node's to have")

// withoutServers returns c without the servers' settings and their files, and whether it had any.
func (c Content) withoutServers() (part Content, differs bool, _ error) {
	cfg, err := c.Open()
	if err != nil {
		return c, false, err
	}
	same := func(f config.File) (string, error) { return f.Source, nil }
	whole, err := cfg.Portable(same)
	if err != nil {
		return c, false, err
	}
	cfg, part = manifest.ForAgents(*cfg), Content{Binaries: c.Binaries, AgentsOnly: true}
	for f := range cfg.ForMachine(config.Node{}).AllFiles() {
		if f.Source != "" {
			part.Files = append(part.Files, Digest(f.Source))
		}
	}
	part.Config, err = cfg.Portable(same)
	return part, !bytes.Equal(whole, part.Config), err
}

// SignByRole returns the files of r for servers and for agents. They are equal if it has nothing for servers alone,
// and no entry has a file.
func (r Revision) SignByRole(operator *trust.Credential) (servers, agents []byte, err error) {
	part, differs, err := r.withoutServers()
	if err != nil {
		return nil, nil, err
	}
	if !differs && r.Addons == "" && len(part.Files) == len(r.Files) {
		servers, err = r.Sign(operator)
		return servers, servers, err
	}
	theirs := r
	theirs.Content = part
	agents, err = theirs.Sign(operator)
	if err != nil {
		return nil, nil, err
	}
	// Among the files, it is kept by every server, of whatever release.
	r.Agents = Sum(agents)
	r.Files = append(slices.Clone(r.Files), r.Agents)
	servers, err = r.Sign(operator)
	return servers, agents, err
}

// ForAgents names the revision that agents take in place of d.
func (s Store) ForAgents(d Digest) (Digest, error) {
	r, err := s.Read(d)
	if err != nil || r.Agents != "" {
		return r.Agents, err
	}
	if _, differs, err := r.withoutServers(); err != nil || differs {
		return "", errors.Join(err, errors.New("the revision holds the servers' settings, and has no form for agents"))
	}
	return d, nil
}

// isRevision looks only at a file's start, since most are programs.
func (s Store) isRevision(d Digest) bool {
	const start = `{"revision":"`
	f, err := os.Open(s.Path(d))
	if err != nil {
		return false
	}
	defer f.Close()
	head, _ := io.ReadAll(io.LimitReader(f, int64(len(start))))
	return string(head) == start
}
