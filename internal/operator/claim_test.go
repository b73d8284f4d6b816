package operator

import (
	"testing"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestClaimAllTakesOnlyADiskThatIsBeyondDoubt(t *testing.T) {
	boot := protocol.Disk{Name: "mmcblk0", Refusal: "it holds the running system"}
	ssd, stick := protocol.Disk{Name: "sda"}, protocol.Disk{Name: "sdb", Caution: "it is a stick"}
	for name, c := range map[string]struct {
		disks []protocol.Disk
		want  string
	}{
		"one disk, beside a stick": {[]protocol.Disk{boot, stick, ssd}, "sda"},
		"a stick alone":            {[]protocol.Disk{boot, stick}, ""},
		"two disks":                {[]protocol.Disk{boot, ssd, {Name: "sdc", Contents: "blank"}}, ""},
		// The first release gives no caution.
		"a node of this cluster": {[]protocol.Disk{boot, {Name: "sda", Contents: "a data disk of this cluster"}}, ""},
	} {
		if got, err := onlyCandidate(c.disks); got.Name != c.want || (err == nil) != (c.want != "") {
			t.Errorf("%s: got %q, %v", name, got.Name, err)
		}
	}
}
