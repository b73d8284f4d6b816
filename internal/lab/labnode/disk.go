//go:build linux

package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/prole-image/prole-image/firstboot/storage"
	"github.com/prole-image/prole-image/internal/atomicfile"
	"github.com/prole-image/prole-image/internal/paths"
	"github.com/prole-image/prole-image/internal/reason"
)

// disk plays the storage of the node whose root it names. The disk is missing
// for as long as the file /disk-pulled exists.
type disk string

func (d disk) path(name string) string { return filepath.Join(string(d), name) }

func (d disk) Mount(context.Context) (storage.Data, error) {
	return storage.Data{Device: "directory"}, d.Guard()
}

func (d disk) Guard() error {
	if _, err := os.Stat(d.path("disk-pulled")); err == nil {
		return &reason.Blocked{Code: reason.DataDiskMissing}
	}
	return nil
}

func (d disk) Card() (storage.Card, error) {
	id, _ := os.ReadFile(d.path(paths.CardDir + "/cluster")) // absent on a fresh card
	return storage.Card{ClusterID: string(id)}, nil
}

func (d disk) RememberCluster(id string) error {
	_, err := atomicfile.Write(d.path(paths.CardDir+"/cluster"), []byte(id), 0o644)
	return err
}

func (disk) Health() error                                 { return nil }
func (disk) Release(context.Context) error                 { return nil }
func (disk) SwapOffCard(context.Context) error             { return nil }
func (disk) Disks(context.Context) ([]storage.Disk, error) { return nil, nil }
func (disk) Claim(context.Context, string, string) error   { return errors.ErrUnsupported }
