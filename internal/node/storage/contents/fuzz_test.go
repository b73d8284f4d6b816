//go:build linux

package contents

import (
	"bytes"
	"os"
	"slices"
	"testing"
)

// An input is a list of damages, each a place and a new byte: a whole filesystem is too large for the fuzzer to change.
func FuzzDamage(f *testing.F) {
	type volume struct {
		read     func(source, *Summary) error
		data     []byte
		metadata []int
	}
	var volumes []volume
	for i, kind := range []string{"FAT12", "FAT32", "exFAT", "NTFS"} {
		m := newImage(f, kind)
		if m.fsType == "vfat" {
			m.fill("holidays/the first day.jpg")
		}
		data, err := os.ReadFile(m.file)
		m.must(err)
		v := volume{read: readers[m.fsType], data: data}
		for at, b := range data[:4<<20] {
			if at < 128 || b != 0 && (kind != "NTFS" || at < 48<<10) {
				v.metadata = append(v.metadata, at)
			}
		}
		volumes = append(volumes, v)
		f.Add(uint8(i), []byte{13, 0, 0xff})
	}
	f.Fuzz(func(t *testing.T, which uint8, damages []byte) {
		v := volumes[int(which)%len(volumes)]
		for damage := range slices.Chunk(block(damages), 3) {
			at := v.metadata[int(damage.number(0, 2))%len(v.metadata)]
			defer func(was byte) { v.data[at] = was }(v.data[at])
			v.data[at] = byte(damage.number(2, 1))
		}
		var s Summary
		_ = v.read(source{t.Context(), bytes.NewReader(v.data)}, &s)
		if len(s.Names) > maxNames || (s.Files > 0) != (len(s.Names) > 0) || s.Bytes < 0 {
			t.Errorf("the summary is %+v", s)
		}
	})
}

var readers = map[string]func(source, *Summary) error{"vfat": readFAT, "exfat": readExFAT, "ntfs": readNTFS}
