//go:build linux

package flash

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/fixture"
)

func TestOperateFlashOverRandomBytesOnALoopDevice(t *testing.T) {
	for _, layout := range []fixture.Layout{fixture.RaspiOSTrixie, fixture.DebianX86} {
		raw := newImage(t, layout)
		for _, name := range []string{"out.img", "out.img.zst", "out.img.xz"} {
			t.Run(string(layout)+" "+name, func(t *testing.T) {
				card := flashtest.Noise(t, cardSize+sector)
				flashOnto(t, packed(t, raw, name), flashtest.Loop(t, card))
				wantFlashed(t, card)
			})
		}
	}
}

func TestEveryLayoutOnAFileOfAnySize(t *testing.T) {
	for i, layout := range fixture.Layouts {
		t.Run(string(layout), func(t *testing.T) {
			raw := newImage(t, layout)
			// With one sector more, the backup GPT overlaps its old place.
			size := openImage(t, raw).Size + []int64{0, sector, 3 * mib}[i%3]
			card := flashtest.Noise(t, size)
			flashOnto(t, raw, card)
			wantFlashed(t, card)
			if info, err := os.Stat(card); err != nil || info.Size() != size {
				t.Errorf("the file is no longer of its size: %v", err)
			}
		})
	}
}

func TestImagesThatOtherToolsPacked(t *testing.T) {
	raw := newImage(t, fixture.DebianPi)
	for tool, suffix := range map[string]string{"xz": ".xz", "zstd": ".zst", "gzip": ".gz"} {
		t.Run(tool, func(t *testing.T) {
			flashtest.Run(t, tool, "-1", "-k", raw)
			card := flashtest.Noise(t, cardSize)
			flashOnto(t, raw+suffix, card)
			wantFlashed(t, card)
		})
	}
}

func TestTheBuildersFormatsNeedNoTemporaryFile(t *testing.T) {
	raw := newImage(t, fixture.DebianPi)
	images := []string{packed(t, raw, "a.img.zst"), packed(t, raw, "a.img.xz")}
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "lost"))
	for _, path := range images {
		if got, want := openImage(t, path).body, openImage(t, raw).body; !slices.EqualFunc(got, want, slices.Equal) {
			t.Errorf("%s has other blocks in use than the raw image", path)
		}
	}
}

// Each block of the card ends as the image's, or as it was. Free ones are the latter, and used zeros the former.
func TestOperateFlashWritesOnlyTheBlocksInUse(t *testing.T) {
	raw, card := newImage(t, fixture.RaspiOSTrixie), flashtest.Noise(t, cardSize)
	before, image := content(t, card), content(t, raw)
	flashOnto(t, raw, card)
	after := content(t, card)
	var written, zeros, free int64
	for at := 0; at+block <= len(image); at += block {
		switch got := after[at : at+block]; {
		case bytes.Equal(got, before[at:at+block]):
		case !bytes.Equal(got, image[at:at+block]):
			t.Fatalf("the block at %d is neither the old one nor the image's", at)
		case bytes.Count(got, []byte{0}) == block:
			zeros += block
			fallthrough
		default:
			written += block
		}
	}
	var blocks int64
	root := partitions(t, raw)[1]
	_, count, _ := strings.Cut(flashtest.Run(t, "dumpe2fs", "-h", fmt.Sprintf("%s?offset=%d", raw, root.Offset)),
		"Free blocks:")
	_, err := fmt.Sscan(count, &blocks)
	must(t, err)
	free = blocks*block + 30*mib // the FAT is all but empty
	if written > int64(len(image))-free || zeros < 4*mib {
		t.Errorf("of %d bytes, %d are free; %d were written, %d of them zeros", len(image), free, written, zeros)
	}
}

func TestAJournalThatNeedsRecoveryIsWrittenWithAllItsPartition(t *testing.T) {
	raw := newImage(t, fixture.RaspiOSTrixie)
	root := partitions(t, raw)[1]
	flashtest.Run(t, "debugfs", "-w", "-R", "feature needs_recovery", fmt.Sprintf("%s?offset=%d", raw, root.Offset))
	card := flashtest.Noise(t, cardSize)
	flashOnto(t, raw, card)
	if !bytes.Equal(content(t, card)[root.Offset:][:root.Size], content(t, raw)[root.Offset:][:root.Size]) {
		t.Error("blocks that the journal may claim were skipped")
	}
}

func TestARaggedLastSectorIsPadded(t *testing.T) {
	raw := newImage(t, fixture.RaspiOSTrixie)
	end := openImage(t, raw).Size
	writeAt(t, raw, []byte("end"), end)
	card := flashtest.Noise(t, cardSize+7)
	flashOnto(t, raw, card)
	if got := content(t, card)[end:][:sector]; string(bytes.TrimRight(got, "\x00")) != "end" {
		t.Errorf("the last sector is %q", got)
	}
}

func TestOperateFlashClearsStaleTables(t *testing.T) {
	card := flashtest.Noise(t, cardSize)
	flashOnto(t, newImage(t, fixture.DebianX86), card)
	if n := bytes.Count(content(t, card), []byte("EFI PART")); n != 2 {
		t.Errorf("a larger card has %d GPT headers", n)
	}
	flashOnto(t, newImage(t, fixture.RaspiOSTrixie), card)
	if found := flashtest.Run(t, "wipefs", "--no-act", "--noheadings", "--output", "TYPE", card); found != "dos" {
		t.Errorf("an MBR image over a GPT leaves the signatures %q", found)
	}
	wantFlashed(t, card)
}

func TestOperateFlashWritesTheTableLast(t *testing.T) {
	image, card := openImage(t, newImage(t, fixture.DebianX86)), flashtest.Noise(t, cardSize)
	flashOnto(t, image.Path, card) // so there is an old table to be rid of
	writeAt(t, card, []byte("an older build"), payloadAt(t, image.Path))
	targets := openAll(t, image, card)
	var events []string
	inject(targets[0], faults{
		onWrite: func(p []byte, at int64) (int64, error) {
			switch {
			case at == 0 && bytes.Count(p, []byte{0}) == len(p):
				events = append(events, "erase")
			case at == 0:
				events = append(events, "table")
			case bytes.Contains(p, []byte("EFI PART")):
				events = append(events, "backup")
			default:
				events = append(events, "data")
			}
			return at, nil
		},
		onSync: func() { events = append(events, "sync") },
	})
	must(t, Write(t.Context(), image, targets, Options{SkipVerify: true})[0])
	const want = "erase data sync data sync backup sync data sync table sync"
	if got := strings.Join(slices.Compact(events), " "); got != want {
		t.Errorf("the order is\n%s, want\n%s", got, want)
	}
}

func TestAnInterruptedCardHasNoTable(t *testing.T) {
	image, card := openImage(t, newImage(t, fixture.DebianX86)), flashtest.Noise(t, cardSize)
	flashOnto(t, image.Path, card)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	errs := Write(ctx, image, openAll(t, image, card), Options{Progress: func(_ int, _ Stage, done int64) {
		if done > 4*mib {
			cancel()
		}
	}})
	if !errors.Is(errs[0], context.Canceled) {
		t.Errorf("got %v", errs[0])
	}
	wantNoTable(t, card)
}

func TestBadImagesAreRefused(t *testing.T) {
	raw, dir := newImage(t, fixture.DebianX86), t.TempDir()
	whole, zst, xz := content(t, raw), content(t, packed(t, raw, "a.zst")), content(t, packed(t, raw, "a.xz"))
	for want, data := range map[string][]byte{
		"only 11 bytes":         []byte("version: 1\n"),
		"has no partitions":     make([]byte, mib),
		"partition":             whole[:len(whole)/2],
		"backup GPT is missing": whole[:len(whole)-sector],
		"zstd data is cut":      zst[:len(zst)/2],
		"xz data is cut":        xz[:len(xz)/2],
	} {
		path := filepath.Join(dir, "image")
		must(t, os.WriteFile(path, data, 0o600))
		_, err := OpenImage(t.Context(), path, nil)
		wantError(t, err, want)
	}
	_, err := OpenImage(t.Context(), filepath.Join(dir, "lost.img"), nil)
	wantError(t, err, "no such file")
	_, err = OpenImage(t.Context(), dir, nil)
	wantError(t, err, "the image first")
}

func TestADamagedImageLeavesNoTable(t *testing.T) {
	raw := newImage(t, fixture.RaspiOSTrixie)
	for _, name := range []string{"a.img.zst", "a.img.xz"} {
		path, card := packed(t, raw, name), flashtest.Noise(t, cardSize)
		// Most of the file is the payload, which is stored as it is: only a checksum can tell.
		data := content(t, path)
		writeAt(t, path, []byte{^data[len(data)/2]}, int64(len(data)/2))
		image := openImage(t, path)
		wantError(t, Write(t.Context(), image, openAll(t, image, card), Options{SkipVerify: true})[0], "damaged")
		wantNoTable(t, card)
	}
}

func TestAnImageThatChangesMeanwhileLeavesNoTable(t *testing.T) {
	image, card := openImage(t, newImage(t, fixture.RaspiOSTrixie)), flashtest.Noise(t, cardSize)
	writeAt(t, image.Path, []byte("more"), image.Size)
	wantError(t, Write(t.Context(), image, openAll(t, image, card), Options{})[0], "changed while it was being read")
	wantNoTable(t, card)
}

func TestACardNeedsRoomOnlyForThePartitions(t *testing.T) {
	for _, layout := range []fixture.Layout{fixture.RaspiOSTrixie, fixture.DebianX86} {
		raw := newImage(t, layout)
		var least int64
		for _, p := range partitions(t, raw) {
			least = max(least, p.Offset+p.Size)
		}
		writeAt(t, raw, []byte("in no partition"), least+20*mib-15)
		if layout == fixture.DebianX86 {
			flashtest.Run(t, "sgdisk", "--move-second-header", raw)
			least += 33 * sector
		}
		_, refusals := OpenTargets(t.Context(), openImage(t, raw), []string{flashtest.Noise(t, least-sector)}, false)
		wantError(t, errors.Join(refusals...), "too small", fmt.Sprint("needs ", least))
		for _, path := range []string{raw, packed(t, raw, "a.img.zst")} {
			// The image is read once for all of them.
			cards := []string{flashtest.Noise(t, least), flashtest.Noise(t, least+3*mib+sector)}
			image := openImage(t, path)
			must(t, errors.Join(Write(t.Context(), image, openAll(t, image, cards...), Options{})...))
			for _, card := range cards {
				wantFlashed(t, card)
				if out := flashtest.Run(t, "sfdisk", "--verify", card); !strings.Contains(out, "No errors detected") {
					t.Errorf("sfdisk says of %s:\n%s", layout, out)
				}
			}
		}
	}
}
