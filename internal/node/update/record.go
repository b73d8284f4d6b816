//go:build linux

// Package update updates the OS packages. Run does the work, in a unit of its own. Updates is the side of the node's
// program: it asks for that work, for an operator or in the config's window. The two meet in a request and a record.
package update

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const (
	// requestFile is written by Updates alone. A request that has changed nothing does not outlive the boot.
	requestFile = paths.RunDir + "/update-request.json"
	// The record is written by Run alone. Its copy in memory lets a node with a full boot disk say so.
	recordFile, recordCopy = paths.BootDiskDir + "/update.json", paths.RunDir + "/update.json"
)

type request struct {
	protocol.Update
	// Window is the date of the one in which the node has asked by itself.
	Window string `json:"window,omitempty"`
}

// record is of the last request that Run has taken up.
type record struct {
	request
	protocol.UpdateResult
	// Installing is true from before dpkg begins until it has ended, so that the next boot finishes its work.
	Installing bool `json:"installing,omitempty"`
	// Damage is the failure of the last install that has begun, until another succeeds.
	Damage *protocol.Problem `json:"damage,omitempty"`
	// Boot is the one in which the work has ended, and Ended the time.
	Boot  string    `json:"boot,omitempty"`
	Ended time.Time `json:"ended,omitzero"`
	// Refreshed is when the lists of packages were last fetched.
	Refreshed time.Time `json:"refreshed,omitzero"`
	// Changed and Lists are the dates of dpkg's and apt's files at the end. While those last, so does the result.
	Changed time.Time `json:"changed,omitzero"`
	Lists   time.Time `json:"lists,omitzero"`
}

// read gives zero values for files that are missing or damaged.
func read(h host.Host) (asked request, last record) {
	_ = json.Unmarshal([]byte(h.Read(requestFile)), &asked)
	if json.Unmarshal([]byte(h.Read(recordCopy)), &last) != nil {
		_ = json.Unmarshal([]byte(h.Read(recordFile)), &last)
	}
	return asked, last
}

func write[T request | record](h host.Host, value T, files ...string) error {
	data, err := json.Marshal(value)
	for _, file := range files {
		err = errors.Join(err, h.Write(file, data, 0o644))
	}
	return err
}
