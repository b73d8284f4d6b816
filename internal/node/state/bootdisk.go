//go:build linux

package state

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// BootDisk keeps the writes to it that have failed. They are only a warning: worn SD
// cards turn read-only, and all that a member needs is on its data disk.
type BootDisk struct {
	host   host.Host
	failed map[string]error
}

// Note records the outcome of a write. what completes "cannot".
func (b *BootDisk) Note(what string, err error) {
	if err == nil {
		delete(b.failed, what)
		return
	}
	if b.failed[what] == nil {
		b.host.Log.Warn("cannot "+what, "error", err)
	}
	b.failed[what] = err
}

// Warning tells of a boot disk that takes no writes, even if none has been needed yet.
func (b *BootDisk) Warning() error {
	var stat unix.Statfs_t
	err := unix.Statfs(b.host.Path(paths.Manifest), &stat)
	switch {
	case err == nil && stat.Flags&unix.ST_RDONLY != 0:
		return reason.BootDiskUnwritable.Errorf("It is mounted read-only.")
	case err == nil && (stat.Blocks > 0 && stat.Bavail == 0 || stat.Files > 0 && stat.Ffree == 0):
		return reason.BootDiskUnwritable.Errorf("It is full.")
	case len(b.failed) > 0:
		return reason.BootDiskUnwritable.Errorf("The node cannot %s.", slices.Sorted(maps.Keys(b.failed))[0])
	}
	return nil
}

const saveKnown = "save the revision and the revoked operators"

// Revision is the number of the last one that the boot disk has taken.
func (n *Node) Revision() int { return n.known.Revision }

// SetRevision holds from now on, even if the boot disk takes no write.
func (n *Node) SetRevision(number int) {
	n.known.Revision = number
	_ = n.saveKnown() // it is a warning
}

// ForgetRevision has the node take the cluster's again.
func (n *Node) ForgetRevision() { n.known.Revision = 0 }

func (n *Node) saveKnown() error {
	err := n.host.Write(paths.Known, n.known.Marshal(), 0o644)
	n.BootDisk.Note(saveKnown, err)
	return err
}

// Trust is what this machine knows, without the token.
func (n *Node) Trust() protocol.Trust {
	t := n.Member().Trust
	t.RevokedOperators = Revoked(t.RevokedOperators, n.known.RevokedOperators)
	return t
}

// Revoked merges two lists of revoked operators. The holder of the cluster key cannot be one.
func Revoked(a, b []string) []string {
	names := slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
	return slices.DeleteFunc(names, func(name string) bool { return name == trust.Owner })
}

// TrustDigest is the same on two servers that have nothing to tell each other.
func (n *Node) TrustDigest() string {
	t := n.Trust()
	facts := fmt.Append(nil, n.Credential().KeyFingerprint(), t.RevokedOperators, t.Handover != nil, t.Rotations)
	return fmt.Sprintf("%.8x", sha256.Sum256(facts))
}

// Revoke ends operators on this machine. The boot disk has them too, for when the data disk is missing.
func (n *Node) Revoke(names ...string) error {
	all := Revoked(n.Trust().RevokedOperators, names)
	if len(all) == 0 && n.BootDisk.failed[saveKnown] == nil {
		return nil
	}
	// It holds from now on, and is written wherever it can be, even if one place fails.
	n.known.RevokedOperators = all
	err := n.saveKnown()
	onDataDisk := n.member != nil && n.ready
	switch {
	case !onDataDisk && len(names) > 0:
		return err // the operator must hear that it will not outlast a reboot
	case !onDataDisk, slices.Equal(all, n.member.Trust.RevokedOperators):
		return nil
	}
	return n.Amend(func(m *Member) { m.Trust.RevokedOperators = all })
}

// TakeHandover moves a member to a new cluster key.
func (n *Node) TakeHandover(h *trust.Handover) error {
	cred, _, err := h.Node(n.cred)
	if err != nil {
		return err
	}
	m := *n.member
	m.Chain, m.Trust.Handover = string(cred.Chain()), h
	if n.IsServer() {
		identity, err := trust.ParseIdentity([]byte(m.Identity))
		if err == nil {
			identity, err = h.Identity(identity)
		}
		if err != nil {
			return err
		}
		m.Identity = string(identity.PEM())
	}
	if err := n.Save(m); err != nil {
		return err
	}
	n.host.Log.Warn("has the cluster key", "fingerprint", cred.KeyFingerprint()[:16])
	return n.UpdateBootDisk()
}

// UpdateBootDisk gives it the cluster key and the revocations that the data disk knows of.
func (n *Node) UpdateBootDisk() error {
	if h := n.Member().Trust.Handover; h != nil && n.cred.Follows(n.image) {
		_, image, err := h.Node(n.cred)
		if err != nil {
			return err
		}
		err = n.host.Write(paths.Credential, image.PEM(), 0o600)
		n.BootDisk.Note("save the new image credential", err)
		if err == nil {
			n.image = image
		}
	}
	return n.Revoke()
}
