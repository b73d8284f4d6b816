//go:build linux

package firstboot

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prole-image/prole-image/firstboot/k3s"
	"github.com/prole-image/prole-image/internal/atomicfile"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/download"
	"github.com/prole-image/prole-image/internal/k3srelease"
	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/reason"
)

const (
	choreImages = "copy the staged images"
	// launchedWith holds the digest of the config that k3s was started with in this boot.
	launchedWith = paths.RunDir + "/k3s-config"
	// downloadPause spares the download site while the cause of a failure lasts.
	downloadPause = 30 * time.Second
)

// configure puts in place all that k3s is started with.
func (n *node) configure(ctx context.Context) (err error) {
	if n.member.Founding && n.k3s.HasDatastore() {
		spent := *n.member
		spent.Founding = false
		if err := n.save(spent); err != nil {
			return err
		}
	}
	if err := n.mayStart(n.cred.Role); err != nil {
		return err
	}
	if n.usesEtcd() && n.link.Addr.Addr() != n.member.Address {
		return reason.AddressChanged.Errorf("It was %s, and is now %s.", n.member.Address, n.link.Addr.Addr())
	}
	if err := n.provideBinary(ctx, false); err != nil {
		return err
	}
	if err := n.once(choreImages, n.k3s.Unhide); err != nil {
		return err
	}
	keys := k3s.Merge(n.manifest.K3s.Agent, n.own.K3s.Agent)
	if n.isServer() {
		keys = k3s.Merge(n.manifest.K3s.Server, n.own.K3s.Server)
		// What all servers must share is the founder's, whatever this card says.
		for key := range keys {
			if config.IsSharedKey(key) {
				delete(keys, key)
			}
		}
		keys = k3s.Merge(n.member.Settings.K3s, keys)
	}
	n.digest, err = n.k3s.Write(k3s.Config{
		Name: n.name, Role: n.cred.Role, Address: n.link.Addr.Addr(), Interface: n.link.Name,
		URL: n.member.URL, Etcd: n.usesEtcd(), Founding: n.member.Founding,
		Keys: keys, Labels: n.own.Labels, Taints: n.own.Taints, Registries: n.manifest.Registries,
	})
	return err
}

// mayStart keeps k3s from starting where it would silently found a cluster of its own.
func (n *node) mayStart(role config.Role) error {
	switch {
	case n.member == nil:
		return errors.New("this machine has not enrolled yet")
	case n.cred.Role != role:
		return errors.New("this machine's role is " + string(n.cred.Role))
	case role == config.RoleAgent:
		return nil
	case n.k3s.Tokens().Token == "":
		return reason.TokenDrift.Errorf("The token file is missing or empty; /var/lib/rancher/k3s/server/token has the token.")
	case n.k3s.LeftEtcd() && n.member.URL == "":
		return reason.DatastoreLost.Errorf("It was removed from etcd. To bring it back, erase its data disk alone, flash its card, and approve it.")
	case !n.k3s.HasDatastore() && n.member.URL == "" && !n.member.Founding:
		return &reason.Blocked{Code: reason.DatastoreLost}
	}
	return n.k3s.CheckDrift()
}

func (n *node) provideBinary(ctx context.Context, verify bool) error {
	kept, flashed := n.k3s.KeptSum(), n.manifest.K3s.SHA256
	// All images of a project give their files one time, so another k3s on a fresh card may look untouched.
	restored, err := n.k3s.SyncBinary(ctx, flashed, verify || n.k3sVersion == "" && kept != flashed)
	if errors.Is(err, k3s.ErrNoBinary) {
		if err := n.fetchBinary(ctx); err != nil {
			return reason.K3sMissing.Errorf("Cause: %v.", err)
		}
		_, err = n.k3s.SyncBinary(ctx, "", true)
	}
	if restored && err == nil {
		n.Log.Info("restored k3s from the data disk")
	}
	if restored || n.k3s.KeptSum() != kept {
		n.k3sVersion = ""
	}
	if err == nil && n.k3sVersion == "" {
		n.k3sVersion, err = n.k3s.Version(ctx)
		if err != nil && !verify {
			return n.provideBinary(ctx, true)
		}
	}
	return err
}

// fetchBinary downloads k3s for an image that was built without it. An agent
// may not be newer than its server, so the cluster's version comes first.
func (n *node) fetchBinary(ctx context.Context) (err error) {
	want := n.manifest.K3s
	if !want.AtBoot {
		return k3s.ErrNoBinary
	}
	if h := &n.health; h.downloadErr != nil && n.Now().Sub(h.downloadAt) < downloadPause {
		return h.downloadErr
	}
	defer func() { n.health.downloadErr, n.health.downloadAt = err, n.Now() }()

	client := &download.Client{Mirror: want.Mirror}
	version, err := k3srelease.ParseVersion(n.member.K3sVersion)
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
	return asset.Save(ctx, client, n.path(paths.K3sBinary))
}

// start starts k3s, and restarts it only when its config has changed. A k3s
// that someone stopped by hand, as for a restore, is left stopped.
func (n *node) start(ctx context.Context) error {
	if n.read(launchedWith) == n.digest {
		return nil
	}
	if err := n.launch(ctx); err != nil {
		return err
	}
	_, err := atomicfile.Write(n.path(launchedWith), []byte(n.digest), 0o600)
	return err
}

func (n *node) launch(ctx context.Context) error {
	n.health.disconnect()
	n.health.unwellSince = n.Now()
	unit := k3s.Unit(n.cred.Role)
	n.Log.Info("starting " + unit)
	return n.Services.Launch(ctx, unit)
}

// stop stops k3s so that the start step will start it again.
func (n *node) stop(ctx context.Context, units ...string) error {
	if _, err := atomicfile.Write(n.path(launchedWith), nil, 0o600); err != nil {
		return err
	}
	for _, unit := range units {
		if err := n.Services.Stop(ctx, unit); err != nil {
			return err
		}
	}
	return nil
}
