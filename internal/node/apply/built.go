//go:build linux

package apply

import (
	"os"
	"path/filepath"

	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/provision/cloudinit"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// built describes what only a build gives a node. A file that cannot be read has no sum, and so differs.
func built(h host.Host, own *manifest.Manifest) (*protocol.Built, error) {
	b := &protocol.Built{InPlace: own.InPlace != nil, Base: own.Base, Images: map[string]string{}}
	if own.Tailscale != nil {
		b.Tailscale = own.Tailscale.Version
		b.Tailscaled, _ = filesum.OfEnds(h.Path(paths.Tailscaled))
	}
	archives, _ := os.ReadDir(h.Path(paths.StagedImages))
	for _, archive := range archives {
		b.Images[archive.Name()], _ = filesum.OfEnds(filepath.Join(h.Path(paths.StagedImages), archive.Name()))
	}
	found, userData, err := cloudinit.Seeded(livefs.Tree(h.Root))
	if b.CloudInit = found; len(userData) > 0 {
		b.UserData = revision.Sum(userData)
	}
	return b, err
}
