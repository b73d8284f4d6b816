//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

const (
	// downloadPause spares the download site while the cause of a failure lasts.
	downloadPause = 30 * time.Second
	// copyTimeout is for a k3s binary over slow Wi-Fi.
	copyTimeout  = 15 * time.Minute
	choreVersion = "take the cluster's k3s"
)

func (n *node) provideBinary(ctx context.Context, verify bool) error {
	kept, flashed := n.k3s.Binary().KeptSum(), n.manifest.K3s.SHA256
	// All images of a project give their files one time, so another k3s on a fresh card may look untouched.
	restored, err := n.k3s.Binary().Sync(ctx, flashed, verify || n.k3sVersion == "" && kept != flashed)
	if errors.Is(err, k3s.ErrNoBinary) {
		if n.manifest.K3s.AtBoot {
			err = n.fetchBinary(ctx)
		}
		if err != nil {
			return reason.K3sMissing.Errorf("Cause: %v.", err)
		}
		_, err = n.k3s.Binary().Sync(ctx, "", true)
	}
	if restored && err == nil {
		n.Log.Info("restored k3s from the data disk")
	}
	if restored || n.k3s.Binary().KeptSum() != kept {
		n.k3sVersion = ""
	}
	if err == nil && n.k3sVersion == "" {
		n.k3sVersion, err = n.k3s.Binary().Version(ctx)
		if err != nil && !verify {
			return n.provideBinary(ctx, true)
		}
	}
	return err
}

// matchVersion gives a node that is about to join the cluster's k3s, in place of its card's.
func (n *node) matchVersion(ctx context.Context) error {
	own, ownErr := k3srelease.ParseVersion(n.k3sVersion)
	wanted, wantedErr := k3srelease.ParseVersion(n.member.K3sVersion)
	if known := ownErr == nil && wantedErr == nil; !known || own == wanted || n.member.Registered || n.k3s.HasDatastore() || n.done[choreVersion] {
		return nil
	}
	err := n.fetchBinary(ctx)
	switch {
	case err == nil:
		return n.provideBinary(ctx, true)
	// Kubernetes supports a kubelet that is somewhat older than its servers, and none that is newer.
	case !n.isServer() && own.Compare(wanted) < 0 && wanted.Minor-own.Minor <= 1:
		n.Log.Warn("joining with the card's older k3s", "version", own.String(), "cluster", wanted.String(), "error", err)
		n.done[choreVersion] = true
		return nil
	}
	return reason.K3sVersion.Errorf("The card has %s and the cluster %s. Cause: %v.", own, wanted, err)
}

// fetchBinary installs the cluster's version of k3s, from a server or else from
// the internet. A founder has no cluster yet, and takes the config's.
func (n *node) fetchBinary(ctx context.Context) (err error) {
	if h := &n.health; h.downloadErr != nil && !n.due(h.downloadAt, downloadPause) {
		return h.downloadErr
	}
	defer func() { n.health.downloadErr, n.health.downloadAt = err, n.Now() }()

	want := n.manifest.K3s
	client := &download.Client{Mirror: want.Mirror, HTTP: n.HTTP}
	version, err := k3srelease.ParseVersion(n.membership().K3sVersion)
	if joiner := n.membership().URL != ""; err == nil && joiner && n.copyFromServer(ctx, version.String()) {
		return nil
	}
	if err != nil {
		if version, err = k3srelease.Resolve(ctx, client, cmp.Or(want.Version, "stable")); err != nil {
			return err
		}
	}
	var asset k3srelease.Asset
	if version.String() == want.Version && want.SHA256 != "" {
		asset, err = k3srelease.NewAsset(version, n.manifest.Arch, k3srelease.Binary, want.SHA256)
	} else {
		asset, err = k3srelease.Lookup(ctx, client, version, n.manifest.Arch, k3srelease.Binary)
	}
	if err != nil {
		return err
	}
	n.Log.Info("downloading k3s", "version", version.String())
	return n.k3s.Binary().Replace(ctx, func(path string) error { return asset.Save(ctx, client, path) })
}

// copyFromServer reports whether a server had this version for this architecture, and it is now installed.
func (n *node) copyFromServer(ctx context.Context, version string) bool {
	for p := range n.servers(ctx) {
		if !n.canServe(p) {
			continue
		}
		err := n.k3s.Binary().Replace(ctx, func(path string) error {
			ctx, cancel := context.WithTimeout(ctx, copyTimeout)
			defer cancel()
			binary, err := protocol.FetchK3s.Open(ctx, n.cred, p, protocol.Binary{Version: version, Arch: n.manifest.Arch})
			if err != nil {
				return err
			}
			defer binary.Close()
			return atomicfile.Copy(path, binary, 0o755)
		})
		if err == nil {
			n.Log.Info("took the cluster's k3s", "version", version, "from", p.Holder.Name)
			return true
		}
		n.Log.Info("cannot take k3s from "+p.Holder.Name, "error", err)
	}
	return false
}

// sendBinary gives a member this server's k3s. The data disk's copy is sent, which an upgrade never leaves half written.
func (n *node) sendBinary(_ context.Context, c trust.Holder, want protocol.Binary, w io.Writer) error {
	v := n.view.Load()
	if have := (protocol.Binary{Version: v.status.K3sVersion, Arch: n.manifest.Arch}); have != want || c.ClusterID != v.cred.ClusterID {
		return fmt.Errorf("it has %s for %s", have.Version, have.Arch)
	}
	binary, err := os.Open(n.k3s.Binary().KeptPath())
	if err != nil {
		return err
	}
	defer binary.Close()
	_, err = io.Copy(w, binary)
	return err
}
