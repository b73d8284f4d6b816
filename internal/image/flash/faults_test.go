//go:build linux

package flash

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/fixture"
)

// faults is a medium that misbehaves. onWrite and onRead return where the call
// really goes; a write to -1 is dropped.
type faults struct {
	Medium
	onWrite func(p []byte, at int64) (int64, error)
	onRead  func(at int64) int64
	onSync  func()
}

func inject(t *Target, f faults) {
	t.Wrap(func(m Medium) Medium { f.Medium = m; return f })
}

func (f faults) WriteAt(p []byte, at int64) (int, error) {
	at, err := f.onWrite(p, at)
	if err != nil || at < 0 {
		return len(p), err
	}
	return f.Medium.WriteAt(p, at)
}

func (f faults) ReadAt(p []byte, at int64) (int, error) {
	if f.onRead != nil {
		at = f.onRead(at)
	}
	return f.Medium.ReadAt(p, at)
}

func (f faults) Sync() error {
	if f.onSync != nil {
		f.onSync()
	}
	return f.Medium.Sync()
}

// payloadAt returns where in the image the payload's random bytes are.
func payloadAt(t *testing.T, raw string) int64 {
	t.Helper()
	at := bytes.Index(content(t, raw), []byte(payload[2*mib:][:64]))
	if at < 0 {
		t.Fatal("the image lacks the payload")
	}
	return int64(at)
}

// The byte changes below the loop device, whose page cache is made to hold the right one.
func TestOperateFlashVerifyCatchesACorruptedWrite(t *testing.T) {
	raw := newImage(t, fixture.DebianX86)
	for name, at := range map[string]int64{
		"a file": payloadAt(t, raw) + 17, "the boot code": 100, "the backup GPT": cardSize - 9,
	} {
		t.Run(name, func(t *testing.T) {
			image, card := openImage(t, packed(t, raw, "a.img.zst")), flashtest.Noise(t, cardSize)
			loop := flashtest.Loop(t, card)
			cached, err := os.Open(loop)
			must(t, err)
			defer cached.Close()
			errs := Write(t.Context(), image, openAll(t, image, loop),
				Options{Progress: func(_ int, stage Stage, done int64) {
					if right := make([]byte, 1); stage == Verifying && done == 0 {
						if _, err := cached.ReadAt(right, at); err != nil {
							t.Error(err)
						}
						writeAt(t, card, []byte{right[0] ^ 4}, at)
					}
				}})
			wantError(t, errs[0], fmt.Sprintf("verification failed at offset %d:", at), "reader")
			wantNoTable(t, card)
		})
	}
}

func TestOperateFlashCatchesFakeCapacity(t *testing.T) {
	raw := newImage(t, fixture.RaspiOSTrixie)
	lost := payloadAt(t, raw)
	// The image fits into what the first two really hold, so reading it back would show nothing.
	const claimed, actual = 4 * cardSize, cardSize
	for name, tc := range map[string]struct {
		faults
		want string
	}{
		"the address wraps": {faults{
			onWrite: func(_ []byte, at int64) (int64, error) { return at % actual, nil },
			onRead:  func(at int64) int64 { return at % actual },
		}, fmt.Sprint("turned up at offset ", actual-block)},
		"the far end is dropped": {faults{onWrite: func(_ []byte, at int64) (int64, error) {
			if at >= actual {
				return -1, nil
			}
			return at, nil
		}}, "all 0x00"},
		"a write in the middle is dropped": {faults{onWrite: func(p []byte, at int64) (int64, error) {
			if at <= lost && lost < at+int64(len(p)) {
				return -1, nil
			}
			return at, nil
		}}, "holds other data"},
	} {
		t.Run(name, func(t *testing.T) {
			image, card := openImage(t, raw), flashtest.Noise(t, actual)
			must(t, os.Truncate(card, claimed))
			targets := openAll(t, image, card)
			inject(targets[0], tc.faults)
			wantError(t, Write(t.Context(), image, targets, Options{})[0], "offset", "fake capacity", tc.want)
			wantNoTable(t, card)
		})
	}
}

// counter counts the bytes that are read from an image.
type counter struct {
	io.ReaderAt
	read atomic.Int64
}

func (c *counter) ReadAt(p []byte, at int64) (int, error) {
	c.read.Add(int64(len(p)))
	return c.ReaderAt.ReadAt(p, at)
}

func TestOperateFlashSeveralFromOneReadDespiteBadCards(t *testing.T) {
	raw := newImage(t, fixture.DebianX86)
	var cards []string
	for i := range int64(5) {
		cards = append(cards, flashtest.Noise(t, cardSize+i*mib))
	}
	image := openImage(t, raw)
	var once int64
	for _, spans := range image.body {
		once += spans[len(spans)-1].end - spans[0].start
	}
	reads := &counter{ReaderAt: image.data}
	image.data = io.NewSectionReader(reads, 0, image.data.Size())
	image.samples(t.Context())
	once += reads.read.Swap(0)
	targets := openAll(t, image, cards...)

	var errs []error
	stages := make([][]Stage, len(cards))
	// In the bubble, the wait for the card that hangs takes no time.
	synctest.Test(t, func(t *testing.T) {
		unplugged := make(chan struct{})
		defer close(unplugged)
		failAfter := func(writes int, fail func()) faults {
			return faults{onWrite: func(_ []byte, at int64) (int64, error) {
				writes--
				if writes >= 0 {
					return at, nil
				}
				fail()
				return at, syscall.EIO
			}}
		}
		inject(targets[0], failAfter(0, func() {}))
		inject(targets[2], failAfter(5, func() {}))
		inject(targets[3], failAfter(4, func() { <-unplugged }))
		errs = Write(t.Context(), image, targets, Options{Progress: func(i int, stage Stage, _ int64) {
			stages[i] = slices.Compact(append(stages[i], stage))
		}})
	})
	for i, want := range []string{
		"write at offset 0: input/output error", "", "input/output error", "no answer for 3 minutes", "",
	} {
		wantStages := []Stage{Writing, Failed}
		if want == "" {
			must(t, errs[i])
			wantFlashed(t, cards[i])
			wantStages = []Stage{Writing, Verifying, Done}
		} else {
			wantError(t, errs[i], cards[i], want)
			wantNoTable(t, cards[i])
		}
		if !slices.Equal(stages[i], wantStages) {
			t.Errorf("card %d went through %v", i, stages[i])
		}
	}
	if got := reads.read.Load(); got != once {
		t.Errorf("%d bytes of the image were read, and the samples and one pass take %d", got, once)
	}
}
