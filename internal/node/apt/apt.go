//go:build linux

// Package apt changes the system's packages with nobody to ask. It keeps edited configuration files.
package apt

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// downloads is apart from apt's own cache, so that emptying it takes nothing of the owner's.
const downloads = "/var/cache/prole-update"

// System is a machine's apt and dpkg.
type System struct {
	host.Host
	// Pinned are packages that stay at a version, as NAME=VERSION.
	Pinned []string
}

// Lock waits until no other part of the node uses apt. apt's own locks last for one command only.
func (s System) Lock(ctx context.Context) (unlock func(), _ error) {
	if err := os.MkdirAll(s.Path(paths.RunDir), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(s.Path(paths.RunDir + "/apt.lock"))
	_, err := lock.TryLockContext(ctx, time.Second)
	return func() { _ = lock.Close() }, err
}

func (s System) get(ctx context.Context, args ...string) ([]byte, error) {
	// Without a terminal of its own, dpkg's errors reach standard error.
	always := strings.Fields("--yes --quiet -o DPkg::Lock::Timeout=300 -o DPkg::Use-Pty=false " +
		"-o DPkg::Options::=--force-confold")
	return s.Run(ctx, "apt-get", append(always, args...)...)
}

// Finish configures what an interrupted dpkg has left. It fails if a package must first be unpacked again.
func (s System) Finish(ctx context.Context) error {
	_, err := s.Run(ctx, "dpkg", "--force-confold", "--configure", "--pending")
	return err
}

// Refresh fetches the lists of packages, and fails unless every source answers. A release may grow
// old or get another number. A source that now holds another release, as "stable" does one day, is refused.
func (s System) Refresh(ctx context.Context) error {
	_, err := s.get(ctx, strings.Fields("-o APT::Update::Error-Mode=any -o Acquire::Retries=2 "+
		"-o Acquire::AllowReleaseInfoChange::Suite=true -o Acquire::AllowReleaseInfoChange::Version=true update")...)
	return err
}

// upgrade admits new packages, since each kernel is one.
func (s System) upgrade(ctx context.Context, options ...string) ([]byte, error) {
	return s.get(ctx, slices.Concat(options, []string{
		"-o", "Dir::Cache::archives=" + s.Path(downloads),
		"--with-new-pkgs", "--no-install-recommends", "--fix-broken", "--no-remove", "upgrade", "--",
	}, s.Pinned)...)
}

// Download fetches all that Upgrade needs, so that it can be finished after a power cut with no network.
func (s System) Download(ctx context.Context) error {
	if err := os.MkdirAll(s.Path(downloads+"/partial"), 0o755); err != nil {
		return err
	}
	// The directory is ours alone. With dpkg's lock, apt would refuse to go on after an interrupted dpkg.
	if _, err := s.upgrade(ctx, "--download-only", "-o", "Debug::NoLocking=true"); err != nil {
		return err
	}
	return s.Sync(ctx, downloads, lists)
}

// DropDownloads frees their room.
func (s System) DropDownloads() error { return os.RemoveAll(s.Path(downloads)) }

// Upgrade installs every update that needs no removal, and unpacks again what an interrupted dpkg has left torn.
func (s System) Upgrade(ctx context.Context) error {
	_, err := s.upgrade(ctx)
	return err
}

// Sync writes out the filesystems of these directories. Syncing them all could wait for ever on a network share.
func (s System) Sync(ctx context.Context, dirs ...string) error {
	args := []string{"--file-system"}
	for _, dir := range dirs {
		if s.Exists(dir) {
			args = append(args, s.Path(dir))
		}
	}
	_, err := s.Run(ctx, "sync", args...)
	return err
}

// glob returns the files that match a pattern of ours.
func (s System) glob(pattern string) (found []os.FileInfo) {
	dir, name := filepath.Split(pattern)
	entries, _ := os.ReadDir(s.Path(dir)) // a missing directory has none
	for _, entry := range entries {
		if matches, _ := filepath.Match(name, entry.Name()); matches {
			if info, err := entry.Info(); err == nil {
				found = append(found, info)
			}
		}
	}
	return found
}
