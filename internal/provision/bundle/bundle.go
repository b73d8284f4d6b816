// Package bundle is the file that `prole-image bundle` writes and `prole-firstboot install` reads:
// all of a build but its base. It holds the image's secrets.
package bundle

import (
	"fmt"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/tarball"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	version    = 1
	headerName = "bundle.json"
)

// Program is the entry that holds the node binary, which the user unpacks to install the rest.
var Program = path.Base(paths.NodeBinary)

// header is a provision.Spec, in which each source is the name of an entry.
type header struct {
	Version int             `json:"version"`
	Config  config.Portable `json:"config"`
	Node    []byte          `json:"node"`
	Payload []file          `json:"payload"`
}

type file struct {
	Path   string `json:"path"`
	Entry  string `json:"entry"`
	Mode   uint32 `json:"mode"`
	Secret bool   `json:"secret,omitempty"`
	Why    string `json:"why"`
}

func Write(w io.Writer, s provision.Spec) error {
	var sources []config.File
	sourceName := func(i int) string { return fmt.Sprint("files/", i) }
	s.Config = manifest.ForRole(s.Config.ForBoard(s.Board.Name), s.Node.Role)
	cfg, err := s.Config.Portable(func(f config.File) (string, error) {
		sources = append(sources, f)
		return sourceName(len(sources) - 1), nil
	})
	if err != nil {
		return err
	}
	s.Node.Version, s.Node.Board = manifest.Version, s.Board.Name
	s.Node.K3s.K3sSettings = config.K3sSettings{} // the plan takes them from the config
	node, err := s.Node.Marshal()
	if err != nil {
		return err
	}
	h := header{Version: version, Config: cfg, Node: node}
	// A running machine has its own clock, and loses nothing to a bundle.
	leftOut := func(c plan.Change) bool { return c.Op != plan.OpWrite || c.Path == paths.ClockEpoch }
	payload := slices.DeleteFunc(slices.Clone(s.Payload), leftOut)
	for _, c := range payload {
		entry := "root" + c.Path
		if c.Path == paths.NodeBinary {
			entry = Program
		}
		h.Payload = append(h.Payload, file{c.Path, entry, uint32(c.Mode), c.Secret, c.Why})
	}
	p := tarball.NewWriter(w, headerName, h)
	for i, c := range payload {
		if c.Source == "" {
			p.Bytes(h.Payload[i].Entry, c.Data, c.Mode)
		} else {
			p.Local(h.Payload[i].Entry, c.Source)
		}
	}
	for i, f := range sources {
		if f.Source == "" {
			p.Bytes(sourceName(i), []byte(f.Content), 0o600)
		} else {
			p.Local(sourceName(i), f.Source)
		}
	}
	return p.Close()
}

// Read unpacks a bundle into dir, where the spec's sources then are.
func Read(r io.Reader, dir string) (s provision.Spec, err error) {
	h, _, err := tarball.Read[header](r, headerName, dir)
	if err != nil {
		return s, err
	}
	if h.Version != version {
		return s, fmt.Errorf("it has version %d, and this release reads version %d", h.Version, version)
	}
	locate := func(entry string) string { return filepath.Join(dir, path.Clean("/"+entry)) }
	s.Config, err = h.Config.Open(locate)
	if err != nil {
		return s, err
	}
	node, err := manifest.Parse(h.Node)
	if err != nil {
		return s, err
	}
	for _, f := range h.Payload {
		c := plan.Write(f.Path, nil, f.Why)
		c.Source, c.Mode, c.Secret = locate(f.Entry), fs.FileMode(f.Mode), f.Secret
		s.Payload = append(s.Payload, c)
	}
	s.Target, s.Node = provision.Running, *node
	s.Board, err = boards.Lookup(node.Board)
	return s, err
}
