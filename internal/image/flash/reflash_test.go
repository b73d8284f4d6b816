//go:build linux

package flash

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/fixture"
)

// memoryCard counts what it is asked. place, if set, says where a block really is; writes to -1 are dropped.
type memoryCard struct {
	Medium
	data          []byte
	place         func(at int64, writing bool) int64
	unreadable    int64
	read, written int64
}

func (c *memoryCard) each(p []byte, at int64, writing bool, do func(p, stored []byte)) (int, error) {
	for s := range slices.Chunk(p, sector) {
		actual := at
		if c.place != nil {
			actual = c.place(at, writing)
		}
		if actual >= 0 {
			do(s, c.data[actual:][:sector])
		}
		at += sector
	}
	return len(p), nil
}

func (c *memoryCard) hasUnreadable(p []byte, at int64) bool {
	return c.unreadable > 0 && at <= c.unreadable && c.unreadable < at+int64(len(p))
}

func (c *memoryCard) ReadAt(p []byte, at int64) (int, error) {
	c.read += int64(len(p))
	if c.hasUnreadable(p, at) {
		return 0, syscall.EIO
	}
	return c.each(p, at, false, func(p, stored []byte) { copy(p, stored) })
}

func (c *memoryCard) WriteAt(p []byte, at int64) (int, error) {
	c.written += int64(len(p))
	if c.hasUnreadable(p, at) {
		c.unreadable = 0
	}
	return c.each(p, at, true, func(p, stored []byte) { copy(stored, p) })
}

func (c *memoryCard) flash(ctx context.Context, image *Image, o Options) error {
	target := &Target{device: &device{medium: c, size: int64(len(c.data))}}
	target.sample, _ = target.device.sample() // the first MiB is readable
	c.read, c.written = 0, 0
	return Write(ctx, image, []*Target{target}, o)[0]
}

func (*memoryCard) Sync() error   { return nil }
func (*memoryCard) Forget() error { return nil }

// holds reports whether the card reads as the image, in all that is in use.
func (c *memoryCard) holds(image *Image, raw []byte) bool {
	for _, s := range slices.Concat(append(image.body, []span{{0, edge}})...) {
		found := make([]byte, s.length())
		if _, err := c.ReadAt(found, s.start); err != nil || !bytes.Equal(found, raw[s.start:s.end]) {
			return false
		}
	}
	return true
}

const plainSize = 24 * mib

// plainImage has one partition of random bytes, all of which count as in use.
func plainImage(t *testing.T) (*Image, []byte) {
	t.Helper()
	raw, path := make([]byte, plainSize), filepath.Join(t.TempDir(), "plain.img")
	_, _ = rand.NewChaCha8([32]byte{1}).Read(raw[edge:])
	entry := raw[mbrEntries:]
	entry[mbrEntryType] = 0x83
	le.PutUint32(entry[mbrEntryStart:], edge/sector)
	le.PutUint32(entry[mbrEntrySectors:], (plainSize-edge)/sector)
	copy(raw[510:], "\x55\xaa")
	must(t, os.WriteFile(path, raw, 0o600))
	return openImage(t, path), raw
}

func cardWith(old []byte) *memoryCard {
	return &memoryCard{data: slices.Concat(old, make([]byte, 8*mib))}
}

func TestAReflashReadsOnceAndWritesWhatDiffers(t *testing.T) {
	image, raw := plainImage(t)
	card, random := cardWith(raw), rand.New(rand.NewPCG(1, 2))
	for range 20 {
		card.data[edge+random.IntN(plainSize-edge)]++
	}
	must(t, card.flash(t.Context(), image, Options{}))
	// The first MiB is written twice and read twice, and the last is written once.
	if card.written > 3*edge+mib/2 || card.read > plainSize+edge+mib/2 {
		t.Errorf("%d bytes were written and %d read, for an image of %d", card.written, card.read, plainSize)
	}
	if !card.holds(image, raw) {
		t.Error("the card is not the image")
	}
}

func TestACardWithOtherDataIsNotCompared(t *testing.T) {
	image, raw := plainImage(t)
	for _, same := range []int{0, plainSize / 3} {
		card := cardWith(raw)
		clear(card.data[same:])
		must(t, card.flash(t.Context(), image, Options{SkipVerify: true}))
		if card.read > edge+sampleCount*block || !card.holds(image, raw) {
			t.Errorf("with %d bytes the same, %d were read, or the card is not the image", same, card.read)
		}
	}
}

func TestAReflashWritesWhatItCannotRead(t *testing.T) {
	image, raw := plainImage(t)
	card := cardWith(raw)
	card.unreadable = 9*mib + sector
	must(t, card.flash(t.Context(), image, Options{}))
	if !card.holds(image, raw) {
		t.Error("the card is not the image")
	}
}

// Each fault spares the far end, so the test of the capacity passes.
func TestAReflashCatchesAFakeThatHeldThePreviousBuild(t *testing.T) {
	const low, high, length = 5 * mib, 18 * mib, 8 * block
	wraps := func(at int64, _ bool) int64 {
		if high <= at && at < high+length {
			return at - high + low
		}
		return at
	}
	drops := func(at int64, writing bool) int64 {
		if writing && high <= at && at < high+length {
			return -1
		}
		return at
	}
	image, raw := plainImage(t)
	for name, spoil := range map[string]func(*memoryCard){
		"a write lands on a block that was found unchanged": func(c *memoryCard) { c.place = wraps },
		"a write lands on a block that is compared later": func(c *memoryCard) {
			c.place = wraps
			copy(c.data[low:], raw[high:][:length])
		},
		"a write is dropped": func(c *memoryCard) { c.place, c.data[high] = drops, ^raw[high] },
	} {
		card := cardWith(raw)
		spoil(card)
		err := card.flash(t.Context(), image, Options{})
		if err == nil || !strings.Contains(err.Error(), "verification failed") || card.written > plainSize/2 ||
			card.data[510] != 0 {
			t.Errorf("%s: got %v after %d bytes, and the signature %x", name, err, card.written, card.data[510])
		}
	}
}

func TestAnInterruptedReflashHasNoTable(t *testing.T) {
	image, raw := plainImage(t)
	card := cardWith(raw)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := card.flash(ctx, image, Options{Progress: func(_ int, _ Stage, done int64) {
		if done > 4*mib {
			cancel()
		}
	}})
	if !errors.Is(err, context.Canceled) || bytes.Count(card.data[:edge], []byte{0}) != edge {
		t.Errorf("got %v, or the card still has a table", err)
	}
}

func TestOperateReflashBringsNothingOfTheOldBootBack(t *testing.T) {
	raw, card := newImage(t, fixture.RaspiOSTrixie), flashtest.Noise(t, cardSize)
	flashOnto(t, raw, card)
	root := fmt.Sprintf("%s?offset=%d", card, partitions(t, raw)[1].Offset)
	script := filepath.Join(t.TempDir(), "script")
	// The power failed with a transaction in the journal, which would overwrite the payload.
	must(t, os.WriteFile(script, fmt.Appendf(nil, "write %s old-boot\njournal_open\njournal_write -b %s %[1]s\n"+
		"journal_close\n", script, flashtest.Run(t, "debugfs", "-R", "bmap payload 0", root)), 0o600))
	must(t, os.Truncate(script, block))
	flashtest.Run(t, "debugfs", "-w", "-f", script, root)
	if !strings.Contains(flashtest.Run(t, "dumpe2fs", "-h", root), "needs_recovery") {
		t.Fatal("the old boot has left no journal")
	}

	image := openImage(t, raw)
	used := &memoryCard{data: content(t, card)}
	must(t, used.flash(t.Context(), image, Options{}))
	if written := used.written; written > 4*mib || !used.holds(image, content(t, raw)) {
		t.Errorf("%d bytes were written, or the card is not the image", written)
	}
	must(t, os.WriteFile(card, used.data, 0o600))
	wantFlashed(t, card)
	if files := flashtest.Run(t, "debugfs", "-R", "ls", root); strings.Contains(files, "old-boot") {
		t.Errorf("root has %s", files)
	}
}
