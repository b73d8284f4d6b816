//go:build linux

package main

import (
	"bytes"
	"context"
	"io"
	"os"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// journal is that of the node at a root.
type journal string

// read plays journalctl from the file that this process and its k3s both log to. The kernel's log is /kernel-log.
func (j journal) read(ctx context.Context, q protocol.LogQuery, w io.Writer) error {
	if q.EarlierBoot() {
		return nil // a namespace has none
	}
	if q.Kernel {
		text, _ := os.ReadFile(string(j) + "/kernel-log") // few scenarios write one
		_, err := w.Write(text)
		return err
	}
	log, err := os.Open("/proc/self/fd/2")
	if err != nil {
		return err
	}
	defer log.Close()
	past, err := io.ReadAll(log)
	if err != nil {
		return err
	}
	lines := slices.Collect(bytes.Lines(past))
	_, err = w.Write(bytes.Join(lines[max(0, len(lines)-int(q.Lines)):], nil))
	for q.Follow && err == nil {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
			_, err = io.Copy(w, log)
		}
	}
	return err
}

// launching begins the line that is logged when the node starts a unit.
const launching = "labnode: launching "

// k3sJournal plays journalctl for k3s's unit, since the node last started that.
func k3sJournal() ([]byte, error) {
	log, err := os.ReadFile("/proc/self/fd/2")
	return log[max(0, bytes.LastIndex(log, []byte(launching+"k3s"))):], err
}
