package output

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// BenchmarkCommit publishes a 2.6 GiB image with 1 GiB of executables in use.
// "sync" is the floor: the same file made durable, with no block map.
func BenchmarkCommit(b *testing.B) {
	self, err := os.Executable()
	must(b, err)
	data, err := os.ReadFile(self)
	must(b, err)
	used := sparse.Range{Length: 1 << 30}
	for _, name := range append([]string{"sync"}, names...) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(used.Length)
			for b.Loop() {
				b.StopTimer()
				path := filepath.Join(b.TempDir(), name)
				o, err := Create(path)
				must(b, err)
				for at := int64(0); at < used.Length; at += int64(len(data)) {
					_, err := o.File().Write(data)
					must(b, err)
				}
				must(b, o.File().Truncate(2660*mib))
				b.StartTimer()
				if name == "sync" {
					must(b, o.File().Sync())
				} else {
					must(b, o.Commit(b.Context(), []sparse.Range{used}, nil))
				}
				b.StopTimer()
				o.Discard()
				must(b, os.RemoveAll(path))
				b.StartTimer()
			}
		})
	}
}
