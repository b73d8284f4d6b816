//go:build linux

package state_test

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// obstruct makes writes to a file fail: nothing can be renamed over a directory, not even by root.
func obstruct(m *nodetest.Machine, name string) (remove func() error) {
	m.Put(name+"/in-the-way", "")
	return func() error { return os.RemoveAll(m.Path(name)) }
}

func TestRevocationThatWasNotWrittenIsWrittenLater(t *testing.T) {
	m := nodetest.New(t)
	s, remove := m.State(), obstruct(m, paths.Known)
	for range 2 {
		if err := s.Revoke("former"); err == nil || len(s.Trust().RevokedOperators) != 1 {
			t.Fatalf("with a boot disk that takes no write: %v, and %q are revoked", err, s.Trust().RevokedOperators)
		}
	}
	if err := errors.Join(remove(), s.Revoke("former")); err != nil ||
		!strings.Contains(m.Read(paths.Known), "former") {
		t.Errorf("got %v, and the boot disk has %q", err, m.Read(paths.Known))
	}
}

func TestABootDiskThatMissesARevocationWarnsUntilItHasIt(t *testing.T) {
	m := nodetest.New(t)
	m.Enrol(config.RoleAgent, state.Member{Trust: protocol.Trust{RevokedOperators: []string{"former"}}})
	s, remove := m.State(), obstruct(m, paths.Known)
	if err := s.UpdateBootDisk(); err != nil || !reason.Is(s.BootDisk.Warning(), reason.BootDiskUnwritable) {
		t.Errorf("got %v, and the warning %v", err, s.BootDisk.Warning())
	}
	if !slices.Contains(s.Trust().RevokedOperators, "former") {
		t.Error("the operator is not revoked")
	}
	err := errors.Join(remove(), s.UpdateBootDisk(), s.BootDisk.Warning())
	if err != nil || !strings.Contains(m.Read(paths.Known), "former") {
		t.Errorf("with a healthy boot disk: %v, and it has %q", err, m.Read(paths.Known))
	}
}
