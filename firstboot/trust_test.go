//go:build linux

package firstboot

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func TestACardThatMissesARevocationOnlyWarns(t *testing.T) {
	n := testNode(t, new(time.Now()))
	n.done, n.guarded = map[string]bool{}, true
	n.member = &state.Member{}
	n.member.Trust.RevokedOperators = []string{"guest"}
	// Nothing can be renamed over a directory, not even by root.
	if err := os.MkdirAll(n.path(paths.Known+"/in-the-way"), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := n.applySettings(t.Context()); err != nil || n.cardErrs[choreKnown] == nil {
		t.Errorf("the step gives %v, and the warnings are %v", err, n.cardErrs)
	}
	if !slices.Contains(n.trusted().RevokedOperators, "guest") {
		t.Error("the operator is not revoked")
	}

	if err := os.RemoveAll(n.path(paths.Known)); err != nil {
		t.Fatal(err)
	}
	err := n.applySettings(t.Context())
	if err != nil || len(n.cardErrs) > 0 || !strings.Contains(n.read(paths.Known), "guest") {
		t.Errorf("with a sound card the step gives %v, and the warnings are %v", err, n.cardErrs)
	}
}
