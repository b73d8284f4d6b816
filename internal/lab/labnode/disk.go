//go:build linux

package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// disk plays the storage of the node whose root it names. The disk is missing
// for as long as the file /disk-pulled exists. While /disk-foreign exists the
// disk needs a claim, and that file's text says what the claim would erase.
type disk string

const (
	diskName    = "sda"
	foreignFile = "disk-foreign"
)

func (d disk) path(name string) string { return filepath.Join(string(d), name) }

func (d disk) Mount(context.Context) (string, error) {
	return "directory", d.Guard()
}

func (d disk) Guard() error {
	if _, err := os.Stat(d.path("disk-pulled")); err == nil {
		return &reason.Blocked{Code: reason.DataDiskMissing}
	}
	if contents, err := os.ReadFile(d.path(foreignFile)); err == nil {
		return reason.DataDiskChoice.Errorf("The disks are %s (%s).", diskName, contents)
	}
	return nil
}

// statfs has one filesystem, half empty unless the file /disk-free has two percentages: of blocks, and of inodes.
func (d disk) statfs(_ string, fs *unix.Statfs_t) error {
	*fs = unix.Statfs_t{Blocks: 100, Bavail: 50, Files: 100, Ffree: 50, Fsid: unix.Fsid{Val: [2]int32{1}}}
	if text, err := os.ReadFile(d.path("disk-free")); err == nil {
		_, err = fmt.Sscan(string(text), &fs.Bavail, &fs.Ffree)
		return err
	}
	return nil
}

func (d disk) BootRecord() (storage.BootRecord, error) {
	id, _ := os.ReadFile(d.path(paths.BootDiskDir + "/cluster")) // absent on a fresh card
	return storage.BootRecord{ClusterID: string(id)}, nil
}

func (d disk) RememberCluster(id string) error {
	_, err := atomicfile.Write(d.path(paths.BootDiskDir+"/cluster"), []byte(id), 0o644)
	return err
}

func (d disk) describe() protocol.Disk {
	shown := protocol.Disk{Name: diskName, Path: "/dev/" + diskName, Model: "Lab directory", Size: 8 << 30}
	if contents, err := os.ReadFile(d.path(foreignFile)); err == nil {
		shown.Contents, shown.Fingerprint = string(contents), fmt.Sprintf("%x", sha256.Sum256(contents))
	} else {
		shown.Contents, shown.Refusal = "this node's data", "this node's data is mounted from it"
	}
	return shown
}

func (d disk) Disks(context.Context) ([]protocol.Disk, error) {
	if reason.Is(d.Guard(), reason.DataDiskMissing) {
		return nil, nil
	}
	return []protocol.Disk{d.describe()}, nil
}

func (d disk) Claim(_ context.Context, name, fingerprint string) error {
	if now := d.describe(); name != now.Name || fingerprint != now.Fingerprint || now.Refusal != "" {
		return fmt.Errorf("claim %s: it is no longer what was shown, so nothing was erased", name)
	}
	return os.Remove(d.path(foreignFile))
}

func (disk) Health() error                           { return nil }
func (disk) Release(context.Context) error           { return nil }
func (disk) MountBoot(context.Context, string) error { return nil }
func (disk) SwapOffCard(context.Context) error       { return nil }
func (disk) FindRequired(context.Context) error      { return nil }
func (disk) CheckDir(string) error                   { return nil }

func (disk) MovePaths(context.Context, func() error) error { return nil }

func (disk) Targets(context.Context) ([]protocol.Disk, error) {
	return []protocol.Disk{{Name: "sdb", Path: "/dev/sdb", Model: "Lab target", Size: 8 << 30}}, nil
}

// Install fails at the copy, once the node has made ready for it.
func (disk) Install(_ context.Context, _, _ string, _ manifest.Boot, quiesce func() error) error {
	return errors.Join(quiesce(), errors.New("a lab node has no system to install"))
}

func (d disk) Replacements(ctx context.Context) ([]protocol.Disk, error) { return d.Targets(ctx) }

// Replace fails at the copy, once the node has made ready for it.
func (disk) Replace(_ context.Context, _, _ string, quiesce func() error) (protocol.Moved, error) {
	return protocol.Moved{}, errors.Join(quiesce(), errors.New("a lab node has no second disk"))
}
