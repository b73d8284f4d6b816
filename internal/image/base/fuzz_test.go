package base

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestACutAtAnyByteIsNoticed(t *testing.T) {
	data, dst := bytes.Repeat([]byte("disk"), 40_000), output(t)
	for _, script := range []string{
		"xz -0 --block-size=60000 <disk.img >out", "gzip <disk.img >out", "zstd -q <disk.img >out",
	} {
		path := pack(t, data, script)
		info, _ := os.Stat(path)
		for size := info.Size() - 1; size >= 0; size-- {
			if err := os.Truncate(path, size); err != nil {
				t.Fatal(err)
			}
			if err := copyTo(t.Context(), dst, path, nil, &bar{}); hint.Next(err) == "" {
				t.Errorf("%s, cut to %d of %d bytes: got %v", script, size, info.Size(), err)
			}
		}
	}
}

func TestAWildQcow2HeaderNeverCrashes(t *testing.T) {
	const headerSize = 112
	script := "qemu-img convert -O qcow2 -o cluster_size=512 disk.img out; qemu-img snapshot -c old out"
	intact, err := os.ReadFile(pack(t, bytes.Repeat([]byte("disk"), 1024), script))
	if err != nil {
		t.Fatal(err)
	}
	path, dst := filepath.Join(t.TempDir(), "base"), output(t)
	if err := copyTo(t.Context(), dst, write(t, path, intact), nil, &bar{}); err != nil {
		t.Fatalf("an image with a snapshot: %v", err)
	}
	for at := 8; at < headerSize; at += 8 {
		for _, wild := range []uint64{math.MaxInt64, 1 << 63, 0xff << 56, math.MaxUint64} {
			data := bytes.Clone(intact)
			binary.BigEndian.PutUint64(data[at:], wild)
			if err := copyTo(t.Context(), dst, write(t, path, data), nil, &bar{}); err != nil && hint.Next(err) == "" {
				t.Errorf("%#x at byte %d: no next step for: %v", wild, at, err)
			}
		}
	}
}

func FuzzUnpack(f *testing.F) {
	for _, name := range []string{"xz", "xz filters", "zstd", "zip"} {
		seed, _ := os.ReadFile(pack(f, bytes.Repeat([]byte("disk"), 1024), containers[name]))
		f.Add(seed)
	}
	seed, _ := os.ReadFile(pack(f, bytes.Repeat([]byte("disk"), 1024),
		"qemu-img convert -c -O qcow2 -o cluster_size=512 disk.img out"))
	f.Add(seed)
	path, dst := filepath.Join(f.TempDir(), "base"), output(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := copyTo(t.Context(), dst, write(t, path, data), nil, &bar{}); err != nil && hint.Next(err) == "" {
			t.Errorf("no next step for: %v", err)
		}
	})
}
