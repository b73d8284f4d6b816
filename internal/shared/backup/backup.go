// Package backup is the content of a backup, before it is encrypted:
// the datastore, and the secrets without which that is of no use.
package backup

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/tarball"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	version    = 1
	headerName = "backup.json"
)

const (
	// Datastore holds one etcd snapshot, or k3s's server/db with its SQLite database.
	Datastore = "datastore"
	// Revisions holds the files of `apply`.
	Revisions = "revisions"
)

type Header struct {
	Version    int       `json:"version"`
	Time       time.Time `json:"time"`
	Node       string    `json:"node"`
	K3sVersion string    `json:"k3sVersion"`
	Etcd       bool      `json:"etcd,omitempty"`
	AgentToken string    `json:"agentToken"`
	// Identity is the cluster identity with its private key, in PEM.
	Identity []byte            `json:"identity"`
	Settings protocol.Settings `json:"settings"`
	// Trust has the server token.
	Trust protocol.Trust `json:"trust"`
}

func Write(w io.Writer, h Header, datastore, revisions string) error {
	h.Version = version
	p := tarball.NewWriter(w, headerName, h)
	p.Local(Datastore, datastore)
	p.Local(Revisions, revisions)
	return p.Close()
}

// Read checks a whole backup. It unpacks it into dir, unless that is "".
func Read(r io.Reader, dir string) (Header, *trust.Identity, error) {
	h, names, err := tarball.Read[Header](r, headerName, dir)
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, Datastore+"/") })
	switch {
	case h.Version > version:
		return h, nil, fmt.Errorf("it has version %d, and this release reads version %d", h.Version, version)
	case err != nil:
		return h, nil, err
	case h.Etcd && len(names) != 1, !h.Etcd && !slices.Contains(names, Datastore+"/state.db"):
		return h, nil, errors.New("it holds no datastore")
	case h.Trust.Token == "":
		return h, nil, errors.New("it holds no server token")
	}
	identity, err := trust.ParseIdentity(h.Identity)
	return h, identity, err
}
