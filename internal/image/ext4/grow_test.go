package ext4

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/imagefs"
)

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// sparseWrites drops writes of zeros, so that a test can store a large file at no cost.
type sparseWrites struct{ imagefs.Device }

func (d sparseWrites) WriteAt(p []byte, at int64) (int, error) {
	if len(p) == chunkSize && bytes.Count(p, []byte{0}) == len(p) {
		return len(p), nil
	}
	return d.Device.WriteAt(p, at)
}

// These have the vendors' own options and full-sized groups, and grow into reserved descriptor blocks.
func TestGrowVendorFilesystems(t *testing.T) {
	for _, c := range []struct {
		flavour
		shrink bool
		to     int64
	}{
		{flavour{"raspios", debian12, "-b 4096 -i 1048576"}, false, 16500 * mib},
		{flavour{
			"ubuntu-cloud", debian12 + ",64bit,huge_file", "-b 4096 -i 1048576 -m 0 -E resize=536870912",
		}, false, 8300*mib + 1536},
		{flavour{"dietpi", debian12 + ",^has_journal", "-b 4096 -i 65536"}, true, 512*mib + 4096},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			im := mkfs(t, c.flavour, 200*mib, false).populate(c.flavour)
			if c.shrink {
				mustRun(t, "resize2fs", "-M", im.file.Name())
			}
			im.extend(c.to, false)
			e, err := Edit(sparseWrites{im.file}, 0, im.size, testNow)
			must(t, err)
			must(t, e.Grow(im.size))
			if lost := im.size - e.Size(); lost > 4096 {
				t.Errorf("%d bytes are left out", lost)
			}
			im.check(e)

			// One file that is longer than an extent can be.
			must(t, e.WriteFile("large", io.LimitReader(zeros{}, 300*mib), 300*mib, Attr{}))
			must(t, e.Flush())
			im.fsck()

			im.extend(2*c.to, false)
			mustRun(t, "resize2fs", "-f", im.file.Name())
			im.fsck()
		})
	}
}

func TestGrowToTheLimit(t *testing.T) {
	t.Parallel()
	im := mkfs(t, flavour{features: debian12, options: "-b 1024 -g 256 -E resize=24000"}, 3*mib, false)
	before := im.bytes()
	e := im.edit()
	limit := e.maxBlocks() * e.blockSize
	for size, want := range map[int64]string{
		2 * mib: "cannot shrink", 5 * mib: "too short", limit + 1024: "resize2fs",
	} {
		if err := e.Grow(size); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("to %d: got %v, want %q", size, err, want)
		}
	}
	must(t, e.Grow(im.size))
	must(t, e.Flush())
	if !bytes.Equal(before, im.bytes()) {
		t.Error("growth that did not happen changed the image")
	}
	im.extend(limit, true)
	must(t, e.Grow(limit))
	im.check(e)
	if e.Size() != limit || e.reservedGDT != 0 {
		t.Errorf("%d of %d bytes, with %d blocks still reserved", e.Size(), limit, e.reservedGDT)
	}
}
