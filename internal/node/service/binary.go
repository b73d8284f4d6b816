//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/uplink"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// downloadPause spares the download site while the cause of a failure lasts.
	downloadPause   = 30 * time.Second
	downloadTimeout = 3 * time.Hour
	// copyTimeout is for k3s's binary, images or datastore, from or to the slowest of SD cards.
	copyTimeout = time.Hour
)

// Binary keeps a k3s that runs, and that has the cluster's version, on both disks.
type Binary struct {
	*K3s
	version string
	// settledFor is the cluster's version, once this node has come as near to it as it can.
	settledFor string
	// staged is the checksum of what Prepare has copied, until Provide keeps it.
	staged string

	// download is nil unless one is under way. waiting is the reason to report meanwhile.
	download *loop.Job
	waiting  error
	failed   error
	failedAt time.Time
}

// Version is empty until Prepare or Provide has found one.
func (b *Binary) Version() string { return b.version }

// Prepare does, while the node waits for its link or for the others, what of Provide and Config.Write needs neither.
// Those report a failure.
func (b *Binary) Prepare(ctx context.Context) error {
	return b.Loop.Once("prepare k3s", func() error {
		_ = b.Config.copyImages(ctx)
		binary := b.Files.Binary()
		if binary.KeptSum() != "" || binary.Ran() != "" {
			_ = b.sync(ctx, false)
			return nil
		}
		var version, sum string
		err := b.Loop.Await(ctx, "copying k3s", copyTimeout, func(ctx context.Context) (err error) {
			if version, err = binary.Version(ctx); err == nil {
				sum, err = binary.Stage()
			}
			return err
		})
		if err == nil {
			b.version, b.staged = version, sum
		}
		return nil
	})
}

// Provide may only begin a download. The steps before it go on meanwhile.
func (b *Binary) Provide(ctx context.Context) error { return b.provide(ctx, false) }

func (b *Binary) provide(ctx context.Context, verify bool) error {
	if sum := b.staged; sum != "" {
		b.staged = ""
		if err := b.Files.Binary().Keep(sum); err != nil {
			return err
		}
	}
	if b.download != nil {
		done, err := b.download.Result()
		if !done {
			return b.waiting
		}
		b.download, b.failed, b.failedAt = nil, err, b.Host.Monotonic()
		if err == nil {
			verify, b.settledFor = true, b.State.Member().K3sVersion
		}
	}
	switch err := b.sync(ctx, verify); {
	case err == nil:
		if err := b.matchVersion(ctx); err != nil {
			return err
		}
		_ = b.Files.Binary().Remember(b.version) // the next pass tries again, and a bad disk is reported already
		return nil
	case errors.Is(err, k3s.ErrOlder):
		return b.fetch(ctx, reason.K3sVersion.Errorf("The node's data needs %s, and its copy of that is damaged. "+
			"Cause: %v.", b.Files.Binary().Ran(), b.failed))
	case !errors.Is(err, k3s.ErrNoBinary):
		return err
	case b.State.Manifest.K3s.AtBoot:
		return b.fetch(ctx, reason.K3sMissing.Errorf("Cause: %v.", b.failed))
	default:
		return reason.K3sMissing.Errorf("Cause: %v.", err)
	}
}

func (b *Binary) sync(ctx context.Context, verify bool) error {
	binary, flashed, version := b.Files.Binary(), b.State.Manifest.K3s.SHA256, b.version
	var unrunnable bool
	err := b.Loop.Await(ctx, "copying k3s", copyTimeout, func(ctx context.Context) error {
		kept := binary.KeptSum()
		// All images of a project give their files one time, so another k3s on a fresh one may look untouched.
		restored, err := binary.Sync(ctx, flashed, verify || version == "" && kept != flashed)
		if restored && err == nil {
			b.Host.Log.Info("restored k3s from the data disk")
		}
		if restored || binary.KeptSum() != kept {
			version = ""
		}
		if err == nil && version == "" {
			version, err = binary.Version(ctx)
			unrunnable = err != nil
		}
		return err
	})
	b.version = version
	if unrunnable && !verify {
		return b.sync(ctx, true)
	}
	return err
}

// matchVersion gives a node that is about to join the cluster's k3s, in place of its image's.
func (b *Binary) matchVersion(ctx context.Context) error {
	member := b.State.Member()
	if member.Registered || member.K3sVersion == b.settledFor || b.Files.HasDatastore() {
		return nil
	}
	own, ownErr := k3srelease.ParseVersion(b.version)
	wanted, wantedErr := k3srelease.ParseVersion(member.K3sVersion)
	switch comparable := ownErr == nil && wantedErr == nil; {
	case !comparable || own == wanted:
		return nil
	// Kubernetes supports a kubelet that is somewhat older than its servers, and none that is newer.
	case b.failed != nil && !b.State.IsServer() && own.Compare(wanted) < 0 && wanted.Minor-own.Minor <= 1:
		b.Host.Log.Warn("joining with the image's older k3s", "version", own, "cluster", wanted, "error", b.failed)
		b.settledFor = member.K3sVersion
		return nil
	}
	return b.fetch(ctx,
		reason.K3sVersion.Errorf("The image has %s and the cluster %s. Cause: %v.", own, wanted, b.failed))
}

// fetch begins a download if one is due. It returns failure once one has failed.
func (b *Binary) fetch(ctx context.Context, failure error) error {
	b.waiting = failure
	if b.failed == nil {
		b.waiting = reason.K3sStarting.Errorf("It is being downloaded.")
	}
	if b.failed == nil || b.Host.Due(b.failedAt, downloadPause) {
		job := k3sDownload{b.Host, b.Files.Binary(), b.State.Manifest, b.State.Member(), b.Uplink.Peers()}
		// The record has the cluster's version as the node joined, which an upgrade leaves behind.
		if job.member.Registered || b.Files.HasDatastore() {
			job.member.K3sVersion = cmp.Or(job.binary.Ran(), job.member.K3sVersion)
		}
		b.download = b.Loop.Start(ctx, downloadTimeout, job.run)
	}
	return b.waiting
}

// k3sDownload installs the cluster's version of k3s, from a server or else from
// the internet. The first server has no cluster yet, and takes the config's.
type k3sDownload struct {
	host     host.Host
	binary   k3s.Binary
	manifest *manifest.Manifest
	member   state.Member
	peers    uplink.Peers
}

func (d k3sDownload) run(ctx context.Context) error {
	want, arch := d.manifest.K3s, d.manifest.Arch
	client := &download.Client{Mirror: want.Mirror, HTTP: d.host.HTTP}
	version, err := k3srelease.ParseVersion(d.member.K3sVersion)
	if err != nil {
		version, err = k3srelease.Resolve(ctx, client, cmp.Or(want.Version, "stable"))
		if err != nil {
			return err
		}
	} else if d.member.URL != "" {
		err := d.fromServer(ctx, protocol.Binary{Version: version.String(), Arch: arch})
		if err == nil {
			d.host.Log.Info("took the cluster's k3s from a server", "version", version)
			return nil
		}
		d.host.Log.Info("cannot take k3s from a server", "error", err)
	}
	var asset k3srelease.Asset
	if version.String() == want.Version && want.SHA256 != "" {
		asset, err = k3srelease.NewAsset(version, arch, k3srelease.Binary, want.SHA256)
	} else {
		asset, err = k3srelease.Lookup(ctx, client, version, arch, k3srelease.Binary)
	}
	if err != nil {
		return err
	}
	d.host.Log.Info("downloading k3s", "version", version)
	return d.binary.Replace(ctx, func(path string) error { return asset.Save(ctx, client, path) })
}

func (d k3sDownload) fromServer(ctx context.Context, want protocol.Binary) error {
	return uplink.Fetch(ctx, d.peers, protocol.FetchK3s, want, func(content io.Reader) error {
		return d.binary.Replace(ctx, func(path string) error { return atomicfile.Copy(path, content, 0o755) })
	})
}
