package disk

import (
	"bytes"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// A table is refused with a next step, or its partitions lie apart and within the image.
func FuzzTable(f *testing.F) {
	const size, headSize = 2 * mib, 4 * sector
	for _, label := range []string{"dos", "gpt\ntable-length: 8"} {
		image := filepath.Join(f.TempDir(), "disk")
		check(f, os.WriteFile(image, make([]byte, size), 0o600))
		tool(f, "label: "+label+"\nsize=100\nsize=100\n", "sfdisk", image)
		data, err := os.ReadFile(image)
		check(f, err)
		f.Add(data[:headSize])
	}
	data := make([]byte, size)
	f.Fuzz(func(t *testing.T, head []byte) {
		clear(data[copy(data[:headSize], head):headSize])
		// With right checksums, a change to a GPT reaches past their check.
		header := data[sector:][:92]
		le.PutUint32(header[88:], crc32.ChecksumIEEE(data[2*sector:][:128*min(le.Uint32(header[80:]), 4096)]))
		le.PutUint32(header[16:], 0)
		le.PutUint32(header[16:], crc32.ChecksumIEEE(header))

		image := &readOnly{SectionReader: io.NewSectionReader(bytes.NewReader(data), 0, size)}
		_, volumes, err := readTable(image, size)
		if err != nil && hint.Next(err) == "" {
			t.Errorf("no next step for: %v", err)
		}
		end := int64(sector)
		for _, v := range volumes {
			if v.Offset < end || v.Size <= 0 || v.Size > size-v.Offset {
				t.Errorf("after byte %d comes %+v", end, v.Partition)
			}
			end = v.Offset + v.Size
		}
	})
}
