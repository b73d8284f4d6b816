// Package state is what makes a machine a particular node. It lives on the data disk.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// version is the format that this release writes. Every later release reads it.
const version = 1

// The scratch directories of a backup that is taken, one that arrives, and one that has been accepted.
const (
	BackupDir  = "backup"
	UploadDir  = "upload"
	RestoreDir = "restore"
	// ScheduledDir is apart from BackupDir, so that a share that hangs does not hold up `prole-image backup`.
	ScheduledDir = "scheduled-backup"
)

// ShutdownSnapshot is the backup that a server keeps from the last shutdown of its cluster. It is made in ShutdownDir.
const ShutdownSnapshot, ShutdownDir = "shutdown.tar.gz", "shutdown"

// Member is a node's place in its cluster. It is one file, so a power cut
// leaves a machine either enrolled or not.
type Member struct {
	Version int `json:"version"`
	// Chain is the node's certificate, which states its name, role and cluster, in PEM.
	Chain string `json:"chain"`
	// URL is the server that k3s joins. It is empty on the first server.
	URL    string `json:"url,omitempty"`
	CAHash string `json:"caHash,omitempty"`
	// K3sVersion is the cluster's, which the node takes before it first registers.
	K3sVersion   string    `json:"k3sVersion,omitempty"`
	TokenExpires time.Time `json:"tokenExpires,omitzero"`
	// Registered is true once the cluster has had this node's Node.
	Registered bool `json:"registered,omitempty"`
	// Servers are where the servers last were.
	Servers []netip.Addr `json:"servers,omitempty"`
	// Leaving is when the node began to set this membership aside.
	Leaving time.Time `json:"leaving,omitzero"`
	// Applied is the last revision that the node has taken, and Undone the last that it has taken back.
	Applied protocol.RevisionRef `json:"applied,omitzero"`
	Undone  *protocol.Undone     `json:"undone,omitempty"`
	// Replan is true until the node binary that Applied brought has made its own plan of it.
	Replan bool `json:"replan,omitempty"`
	// Trust is what the node has learnt. It never holds the token, which is in k3s's files.
	Trust protocol.Trust `json:"trust,omitzero"`

	// The rest is set only on servers.

	// Identity is the cluster identity with its private key, in PEM.
	Identity string            `json:"identity,omitempty"`
	Settings protocol.Settings `json:"settings,omitzero"`
	// Initialising is the decision to start a cluster, or to move it into etcd, until k3s has made the datastore.
	Initialising bool `json:"founding,omitempty"`
	// Revoked is the last generation of images that had been ended when this server started the cluster.
	Revoked int `json:"revoked,omitempty"`
	// Address is the one by which etcd knows this server.
	Address netip.Addr `json:"address,omitzero"`
	// Slots are the names and keys of those that were filled when this server last served.
	// The keys may be told the server token, and are forgotten when that changes.
	Slots election.Slots `json:"slots,omitempty"`
	// Restored is set in a cluster that has been restored.
	Restored *protocol.Restored `json:"restored,omitempty"`
	// Restoring is true from when a backup is accepted until its datastore is in place.
	Restoring bool `json:"restoring,omitempty"`
	// Recovering is set from the operator's request until k3s has reset etcd, or has failed to.
	Recovering *protocol.Recovery `json:"recovering,omitempty"`
	// Rejoining is from the recovery that Restored is of.
	Rejoining []string `json:"rejoining,omitempty"`
}

// ForgetServerKeys keeps the names. It makes a new slice, since a snapshot shares the old one.
func (m *Member) ForgetServerKeys() {
	var named election.Slots
	for _, name := range m.Slots.Names() {
		named = append(named, election.Slot{Name: name})
	}
	m.Slots = named
}

type Store struct{ dir string }

func At(root string) Store { return Store{filepath.Join(root, paths.NodeDir)} }

// Key returns the node key, which it makes if there is none.
func (s Store) Key() (trust.Key, error) {
	key, err := s.readKey()
	if !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	key, err = trust.NewKey()
	if err != nil {
		return key, err
	}
	return key, s.write("node.key", key.PEM())
}

func (s Store) readKey() (trust.Key, error) {
	path := filepath.Join(s.dir, "node.key")
	data, err := os.ReadFile(path)
	if err != nil {
		return trust.Key{}, err
	}
	key, err := trust.ParseKey(data)
	if err != nil {
		return key, fmt.Errorf("read %s: %w", path, err)
	}
	return key, nil
}

// Load returns the membership and the node's credential, checked against the
// image's cluster key. Both are nil on a machine that has not enrolled.
func (s Store) Load(image *trust.Credential) (*Member, *trust.Credential, error) {
	path := filepath.Join(s.dir, "member.json")
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	var m Member
	if err := json.Unmarshal(data, &m); err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", path, err)
	}
	if m.Version > version {
		return nil, nil, reason.StateFromNewerNode.Errorf("%s has version %d.", path, m.Version)
	}
	key, err := s.readKey()
	if err != nil {
		return nil, nil, err
	}
	cred, err := trust.ParseCredential(append(key.PEM(), m.Chain...))
	// The boot disk may be from before a change of the cluster key, or from after one that the node has missed.
	if err == nil && cred.FirstKey() != image.FirstKey() {
		err = trust.ErrForeign
	}
	if err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", path, err)
	}
	return &m, cred, nil
}

func (s Store) Save(m Member) error {
	m.Version = version
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return s.write("member.json", append(data, '\n'))
}

// SetAside ends the membership, and keeps its record in dir. The node key stays.
func (s Store) SetAside(dir string) error {
	return atomicfile.Move(filepath.Join(s.dir, "member.json"), filepath.Join(dir, "member.json"))
}

func (s Store) Revisions() revision.Store { return revision.Store(filepath.Join(s.dir, "revisions")) }

// Time returns the last time that was recorded, or the zero time.
func (s Store) Time() time.Time { return s.readTime("clock") }

func (s Store) readTime(name string) time.Time {
	var t time.Time
	data, _ := os.ReadFile(filepath.Join(s.dir, name))
	_ = t.UnmarshalText(data) // a missing or damaged record is no record
	return t
}

// SaveTime records a time that the clock must never again fall behind.
func (s Store) SaveTime(t time.Time) error { return s.writeTime("clock", t) }

func (s Store) writeTime(name string, t time.Time) error {
	return s.write(name, []byte(t.UTC().Format(time.RFC3339)))
}

func (s Store) write(name string, data []byte) error {
	_, err := atomicfile.Write(filepath.Join(s.dir, name), data, 0o600)
	return err
}
