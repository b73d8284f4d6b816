//go:build linux

package storage

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	recordFile = paths.BootDiskDir + "/card.json"
	// unsavedRecordFile stands in for recordFile while the boot disk takes no writes.
	unsavedRecordFile = paths.RunDir + "/card.json"
	stateVersion      = 1
)

type BootRecord struct {
	Version   int    `json:"version"`
	ClusterID string `json:"clusterID,omitempty"`
	// DataUUID is the data filesystem's. It is empty on a new node, and where OnRoot is set.
	DataUUID string `json:"dataUUID,omitempty"`
	OnRoot   bool   `json:"onRoot,omitempty"`
	// Format is set from before a format begins until it has ended.
	Format *Format `json:"format,omitempty"`
}

// Format records which disk is being formatted, and the UUID that it will get.
type Format struct {
	Model  string `json:"model"`
	Serial string `json:"serial"`
	Size   int64  `json:"size"`
	UUID   string `json:"uuid"`
}

// marker is the content of paths.DataMarker.
type marker struct {
	Version int `json:"version"`
	// Key is the fingerprint of the cluster key.
	Key string `json:"key"`
	// UUID lets the guard tell which filesystem is mounted without probing it.
	UUID string `json:"uuid,omitempty"`
}

// BootRecord returns the boot disk's record, which is empty on a freshly flashed one.
func (m *Manager) BootRecord() (BootRecord, error) { return m.host.readRecord() }

func (m *machine) readRecord() (BootRecord, error) {
	saved, err := readState[BootRecord](m, unsavedRecordFile)
	if errors.Is(err, fs.ErrNotExist) {
		saved, err = readState[BootRecord](m, recordFile)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return BootRecord{}, nil
	}
	return saved, err
}

// MountedUUID returns the UUID in the marker of the data disk that is in place, which is
// empty where that is root. With no such disk the error is fs.ErrNotExist.
func (m *Manager) MountedUUID() (string, error) {
	mark, err := readState[marker](m.host, paths.DataMarker)
	return mark.UUID, err
}

// RememberCluster notes on the boot disk that this node is a member of the cluster id.
func (m *Manager) RememberCluster(id string) error {
	return m.host.updateRecord(func(c *BootRecord) { c.ClusterID = id })
}

// rememberData settles which filesystem is the node, and so ends any right to format.
// An empty uuid stands for root.
func (m *machine) rememberData(uuid string) error {
	return m.updateRecord(func(c *BootRecord) { c.DataUUID, c.OnRoot, c.Format = uuid, uuid == "", nil })
}

func (m *machine) updateRecord(change func(*BootRecord)) error {
	m.recordMu.Lock()
	defer m.recordMu.Unlock()
	saved, err := m.readRecord()
	if err != nil {
		return err
	}
	saved.Version = stateVersion
	change(&saved)
	err = writeState(m, recordFile, saved)
	// Where the data is on the boot disk, the node is lost with what the boot disk forgets.
	if unwritable(err) && !saved.OnRoot {
		m.Log.Debug("the boot disk takes no writes, so its record lasts for this boot", "error", err)
		return writeState(m, unsavedRecordFile, saved)
	}
	if err != nil || m.absent(unsavedRecordFile) {
		return err
	}
	return os.Remove(m.path(unsavedRecordFile))
}

// unwritable reports whether a write failed because its disk is read-only, full or failing.
func unwritable(err error) bool {
	return errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EIO)
}

// markerUnder is the marker's path on a data disk that is at dir.
func markerUnder(dir string) string {
	return dir + strings.TrimPrefix(paths.DataMarker, paths.DataMount)
}

func (m *machine) writeMarker(dir, uuid string) error {
	return writeState(m, markerUnder(dir), marker{Version: stateVersion, Key: m.key, UUID: uuid})
}

// readMarker reads the marker at path, on the named device, and refuses another
// cluster's. The error for a disk that has none is fs.ErrNotExist.
func (m *machine) readMarker(path, device string) (marker, error) {
	mark, err := readState[marker](m, path)
	switch {
	case err == nil && mark.Key != m.key:
		return mark, reason.DataDiskForeign.Errorf("%s was set up under another cluster key.", device)
	case err == nil, errors.Is(err, fs.ErrNotExist), reason.Is(err, reason.StateFromNewerNode):
		return mark, err
	case errors.Is(err, syscall.EIO):
		// Linux 6.12 to 6.14 show no other sign that ext4 has stopped.
		return mark, reason.DataDiskReadOnly.Errorf("The filesystem on %s has stopped after an error.", device)
	}
	return mark, reason.DataDiskDamaged.Errorf("On %s: %v.", device, err)
}

func readState[T BootRecord | marker](m *machine, path string) (state T, err error) {
	data, err := os.ReadFile(m.path(path))
	if err != nil {
		return state, err
	}
	// The version is read alone, since a newer release may give the other fields new shapes.
	var head struct {
		Version int `json:"version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return state, fmt.Errorf("read %s: %w", path, err)
	}
	if head.Version > stateVersion {
		return state, reason.StateFromNewerNode.Errorf("%s has version %d, and this release reads version %d.",
			path, head.Version, stateVersion)
	}
	if head.Version < 1 {
		return state, fmt.Errorf("read %s: it has no version", path)
	}
	if err := json.Unmarshal(data, &state); err != nil {
		return state, fmt.Errorf("read %s: %w", path, err)
	}
	return state, nil
}

func writeState[T BootRecord | marker](m *machine, path string, state T) error {
	data, err := json.Marshal(state)
	if err != nil {
		return err
	}
	_, err = atomicfile.Write(m.path(path), append(data, '\n'), 0o644)
	return err
}

// label is the filesystem label of this cluster's data disks. It tells whose a
// disk is without mounting it, and fills the 16 bytes that ext4 allows.
func (m *machine) label() string {
	sum := sha256.Sum256([]byte(m.key))
	return fmt.Sprintf("prole-%x", sum[:5])
}
