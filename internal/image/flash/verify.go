package flash

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	suspectFake = "the card probably holds less than it claims (fake capacity), or is worn out; " +
		"use another, and test this one with f3"
	suspectLink = "the card is probably worn, or the reader, its cable or its power is bad; " +
		"flash again with another reader, then with another card"
)

// checkCapacity tests the far end of a disk, which the image does not reach and
// the running system will. A fake card drops what is written there, or puts it
// lower down by ignoring the high bits of the address.
func checkCapacity(d *device) error {
	at := roundDown(d.size, block) - block
	mark, found := aligned(block), aligned(block)
	_, _ = rand.Read(mark) // documented never to fail
	if err := d.write(mark, at); err != nil {
		return err
	}
	if err := errors.Join(d.sync(), d.forget()); err != nil {
		return err
	}
	for actual := int64(edge); actual <= at; actual *= 2 {
		if err := d.read(found, at%actual); err != nil {
			return err
		}
		if bytes.Equal(found, mark) {
			return hint.With(fmt.Errorf("what was written at offset %d turned up at offset %d", at, at%actual),
				suspectFake)
		}
	}
	if err := d.read(found, at); err != nil {
		return err
	}
	return compare(found, mark, at)
}

// verify reads back all that a write may have changed. It comes after the last write,
// since on a fake card a late write lands on an earlier one.
func (j *job) verify(ctx context.Context) error {
	if !j.verifies {
		return nil
	}
	j.report(Verifying, 0)
	if err := j.device.forget(); err != nil {
		return err
	}
	for _, p := range j.tables {
		found := j.buf[:len(p.data)]
		if err := j.device.read(found, p.at); err != nil {
			return err
		}
		if err := compare(found, p.data, p.at); err != nil {
			return err
		}
	}
	done := int64(len(j.image.head))
	for _, p := range j.body {
		if err := ctx.Err(); err != nil {
			return err
		}
		for _, part := range p.parts(func(i int) bool { return j.suspects.has(p.digests[i]) }) {
			if err := j.verifyPiece(part); err != nil {
				return err
			}
		}
		done += p.length()
		j.report(Verifying, done)
	}
	return nil
}

func (j *job) verifyPiece(p piece) error {
	found := j.buf[:p.length()]
	if err := j.device.read(found, p.start); err != nil || slices.Equal(digestsOf(found), p.digests) {
		return err
	}
	return j.lookCloser(found, p)
}

// lookCloser compares a piece with the image itself, to find the byte that is
// wrong. There may be none, where the name or the backup GPT was written over the piece.
func (j *job) lookCloser(found []byte, p piece) error {
	want := make([]byte, len(found))
	if err := j.image.read(want, p.start); err != nil {
		return err
	}
	if !slices.Equal(digestsOf(want), p.digests) {
		return j.image.changed()
	}
	for _, table := range j.tables {
		if s := table.span().within(p.span); s.length() > 0 {
			copy(want[s.start-p.start:s.end-p.start], table.data[s.start-table.at:])
		}
	}
	return compare(found, want, p.start)
}

// compare names the first wrong byte of whole sectors, and guesses the cause from the rest of its sector.
func compare(found, want []byte, at int64) error {
	if bytes.Equal(found, want) {
		return nil
	}
	first := 0
	for found[first] == want[first] {
		first++
	}
	start := first - first%sector
	wrong := 0
	for i := first; i < start+sector; i++ {
		if found[i] != want[i] {
			wrong++
		}
	}
	what, suspect := fmt.Sprintf("%d of the sector's %d bytes are wrong", wrong, sector), suspectLink
	switch {
	case wrong > 1 && bytes.Count(found[start:start+sector], found[start:start+1]) == sector:
		what, suspect = fmt.Sprintf("the sector reads as all 0x%02x", found[start]), suspectFake
	case wrong > sector/2:
		what, suspect = "the sector holds other data", suspectFake
	}
	return hint.With(fmt.Errorf("verification failed at offset %d: %s", at+int64(first), what), "%s", suspect)
}
