package flash

import (
	"slices"
	"testing"
)

// A GPT that is taken fits a larger disk, whose end the backup then is.
func FuzzGPT(f *testing.F) {
	const imageSize, diskSize = 2 << 20, 8 << 20
	header := make([]byte, gptLeastHeader)
	for field, value := range map[int]uint32{
		gptHeaderSize: gptLeastHeader, gptOtherLBA: imageSize/sector - 1, gptLastUsable: imageSize/sector - 34,
		gptEntriesLBA: 2, gptEntryCount: 128, gptEntrySize: 128,
	} {
		le.PutUint32(header[field:], value)
	}
	f.Add(header)
	f.Fuzz(func(t *testing.T, header []byte) {
		head := slices.Concat(make([]byte, sector), header, make([]byte, 32<<10))
		head[mbrEntries+mbrEntryType] = protectiveType
		g, err := readGPT(head, imageSize)
		if err != nil {
			return
		}
		backup := g.fit(head, diskSize)
		if fitted, err := readGPT(head, diskSize); err != nil ||
			fitted.backup != (span{diskSize - int64(len(backup)), diskSize}) {
			t.Errorf("with a backup of %d bytes, the fitted GPT is %+v: %v", len(backup), fitted, err)
		}
	})
}
