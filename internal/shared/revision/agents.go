package revision

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// agentsConfig returns c's config without the servers' settings, and whether it had any.
func (c Content) agentsConfig() (_ config.Portable, differs bool, _ error) {
	cfg, err := c.Config.Open(func(source string) string { return source })
	if err != nil {
		return nil, false, err
	}
	same := func(source string) (string, error) { return source, nil }
	whole, err := cfg.Portable(same)
	part, partErr := manifest.ForAgents(*cfg).Portable(same)
	return part, !bytes.Equal(whole, part), errors.Join(err, partErr)
}

// SignByRole returns the files of r for servers and for agents. They are equal if it has nothing for servers alone.
func (r Revision) SignByRole(operator *trust.Credential) (servers, agents []byte, err error) {
	part, differs, err := r.agentsConfig()
	if err != nil {
		return nil, nil, err
	}
	if !differs && r.Addons == "" {
		servers, err = r.Sign(operator)
		return servers, servers, err
	}
	theirs := r
	theirs.Config, theirs.Addons, theirs.AgentsOnly = part, "", true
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
	if _, differs, err := r.agentsConfig(); err != nil || differs {
		return "", errors.Join(err, errors.New("the revision holds the servers' settings, and has no form for agents"))
	}
	return d, nil
}

// DropServers deletes, whatever their age, the revisions with servers' settings and their add-ons, except keep.
func (s Store) DropServers(keep Digest) (err error) {
	entries, _ := os.ReadDir(string(s)) // absent where `apply` was never run
	remove := func(d Digest) {
		if failed := os.Remove(s.Path(d)); !errors.Is(failed, os.ErrNotExist) {
			err = errors.Join(err, failed)
		}
	}
	for _, e := range entries {
		d := Digest(e.Name())
		if d == keep || !s.isRevision(d) {
			continue
		}
		r, _ := s.Read(d) // a damaged one is of no use, and goes too
		if r.Addons != "" {
			remove(r.Addons)
		}
		if theirs, _ := s.ForAgents(d); theirs != d {
			remove(d)
		}
	}
	return err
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
