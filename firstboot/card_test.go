//go:build linux

package firstboot

import (
	"path"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/manifest"
)

func TestAnAdoptedServerNeedsNoWriteToItsBootDisk(t *testing.T) {
	n := testNode(t, new(time.Now()))
	n.manifest.InPlace = &manifest.InPlace{Adopted: &manifest.Adopted{}}
	// Below a file, as on a read-only filesystem, every write and every removal fails.
	for _, dir := range []string{path.Dir(adoptionMark), "/etc/rancher"} {
		sure(atomicfile.Write(n.path(dir), nil, 0o644))
	}
	if err := n.enrol(t.Context()); err != nil || n.cardWarning() == nil {
		t.Errorf("enrol gives %v, and the warning %v", err, n.cardWarning())
	}
	if err := n.settleRotation(t.Context()); err != nil {
		t.Errorf("the probe fails with no rotation open: %v", err)
	}
}
