//go:build linux

package system

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	// runningFile has the boot's ID for as long as the node's program runs. A later boot finds it only after a crash.
	runningFile = paths.NodeDir + "/running"
	uncleanFile = paths.NodeDir + "/unclean-boots"
	// uncleanFor is how far into a boot it is reported that the one before did not end well.
	uncleanFor = 24 * time.Hour
)

// Boots notices, by a file on the data disk, that the last boot has not ended in a shutdown.
type Boots struct {
	Host host.Host

	noted bool
	found []protocol.Finding
}

type uncleanBoots struct {
	// BootID is that of the boot after the latest.
	BootID string `json:"bootID"`
	Count  int    `json:"count"`
}

// Note needs the data disk. It writes once after each start of the program, and a failure is only a finding.
func (b *Boots) Note(context.Context) error {
	if b.noted {
		if len(b.found) > 0 && b.Host.Uptime() > uncleanFor {
			b.found = nil
		}
		return nil
	}
	h, id := b.Host, b.Host.BootID()
	var record uncleanBoots
	_ = json.Unmarshal([]byte(h.Read(uncleanFile)), &record) // a damaged record is no record
	last, err := h.ReadWhole(runningFile)
	if last != "" && last != id && record.BootID != id {
		record = uncleanBoots{id, record.Count + 1}
		data, _ := json.Marshal(record) // a string and a number
		err = h.Write(uncleanFile, data, 0o600)
	}
	if err == nil {
		err = h.Write(runningFile, []byte(id), 0o600)
	}
	b.noted, b.found = err == nil, nil
	switch {
	case record.Count > 0 && record.BootID == id && h.Uptime() <= uncleanFor:
		b.found = append(b.found, protocol.Wrong(reason.UncleanBoot,
			"Its last boot has not ended in a shutdown. Such boots so far: %d.", record.Count))
	case err != nil:
		b.found = append(b.found, protocol.Unknown(reason.UncleanBoot, "The data disk does not take the record."))
	}
	return nil
}

// End records that the program stops on purpose, or that its data is about to be copied for another boot.
func (b *Boots) End() {
	if !b.noted {
		return
	}
	b.noted = false
	if err := os.Remove(b.Host.Path(runningFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		b.Host.Log.Warn("cannot record a clean stop", "error", err)
	}
}

// Findings reads no file.
func (b *Boots) Findings() []protocol.Finding { return b.found }
