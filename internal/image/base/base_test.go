package base

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

// image is mostly zeros, with data across block boundaries, with two equal and
// highly compressible MiB that are not zeros, and with a length that is no multiple of 4 KiB.
func image(seed byte) []byte {
	data := make([]byte, 7<<20+512)
	random := rand.NewChaCha8([32]byte{seed})
	for _, at := range []int{0, 1<<20 - 9000, 100_001, 7<<20 - 30_000} {
		_, _ = random.Read(data[at : at+20_000])
	}
	data[4<<20+5], data[5<<20+5] = 1, 1
	return data
}

func write(t testing.TB, path string, data []byte) string {
	t.Helper()
	if err := os.WriteFile(path, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

// pack runs a shell script that makes the file "out" from "disk.img", and returns its path.
func pack(t testing.TB, data []byte, script string) string {
	t.Helper()
	for _, tool := range []string{"xz", "gzip", "zstd", "pzstd", "zip", "qemu-img", "tar"} {
		if strings.Contains(" "+script, " "+tool+" ") {
			labtest.Tool(t, tool)
		}
	}
	dir := t.TempDir()
	write(t, filepath.Join(dir, "disk.img"), data)
	cmd := exec.Command(labtest.Tool(t, "sh"), "-ec", script)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return filepath.Join(dir, "out")
}

func newCache(t testing.TB) *download.Cache {
	t.Helper()
	cache, err := download.OpenCache(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cache.Close() })
	return cache
}

// output returns a file that is not empty, as CopyTo must not count on that.
func output(t testing.TB) *os.File {
	t.Helper()
	path := write(t, filepath.Join(t.TempDir(), "out.img"), bytes.Repeat([]byte{7}, 90_000))
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

type bar struct {
	total, added int64
	started      int
	onAdd        func()
}

func (b *bar) start(_ string, total int64) download.Bar {
	b.total = total
	b.started++
	return b
}

func (b *bar) Add(n int64) {
	b.added += n
	if b.onAdd != nil {
		b.onAdd()
	}
}

func (b *bar) Done() {}

func copyTo(ctx context.Context, dst *os.File, path string, cache *download.Cache, progress *bar) error {
	b, err := Open(path, cache)
	if err != nil {
		return err
	}
	defer b.Close()
	b.Progress = progress.start
	return b.CopyTo(ctx, dst)
}

func mustCopy(t *testing.T, path string, cache *download.Cache, want []byte) (*os.File, *bar) {
	t.Helper()
	dst, progress := output(t), &bar{}
	if err := copyTo(t.Context(), dst, path, cache, progress); err != nil {
		t.Fatal(err)
	}
	if got, _ := os.ReadFile(dst.Name()); !bytes.Equal(got, want) {
		t.Fatalf("the copy, of %d bytes, is not the image, of %d", len(got), len(want))
	}
	return dst, progress
}

const xzBlocks = "xz -0 -T2 --block-size=1MiB <disk.img >out"

var containers = map[string]string{
	"raw":        "cp disk.img out",
	"xz":         "xz -0 -T1 <disk.img >out",
	"xz blocks":  xzBlocks,
	"xz filters": "xz --x86 --lzma2=preset=0 --check=sha256 --block-size=333333 <disk.img >out",
	"xz streams": "(head -c 70001 disk.img | xz -0 ; head -c 8 /dev/zero; xz </dev/null; " +
		"tail -c +70002 disk.img | xz -0 -C crc32) >out",
	"gzip":  "(head -c 70001 disk.img | gzip -1 ; tail -c +70002 disk.img | gzip -1) >out",
	"zstd":  "zstd -q disk.img -o out",
	"pzstd": "pzstd -q disk.img -o out",
	"zip": "mkdir __MACOSX; echo x >__MACOSX/._disk.img; echo x >README; " +
		"zip -qr1 - README __MACOSX disk.img >out",
	"qcow2":      "qemu-img convert -O qcow2 -o compat=0.10 disk.img out",
	"qcow2 zlib": "qemu-img convert -c -O qcow2 disk.img out",
	"qcow2 zstd": "qemu-img convert -c -O qcow2 -o compression_type=zstd,cluster_size=256k disk.img out",
}

func TestEveryContainerGivesTheSameImage(t *testing.T) {
	want := image(1)
	for name, script := range containers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, cache := pack(t, want, script), newCache(t)
			packed, _ := os.ReadFile(path)
			if _, first := mustCopy(t, path, cache, want); name != "raw" &&
				(first.started != 1 || first.added != first.total) {
				t.Errorf("the bar saw %+v", first)
			}
			if _, second := mustCopy(t, path, cache, want); second.started != 0 {
				t.Error("it was unpacked again")
			}
			if after, _ := os.ReadFile(path); !bytes.Equal(after, packed) {
				t.Error("the base was changed")
			}
		})
	}
}

// withXZ makes script the only xz on the path, or for "" leaves none.
func withXZ(t *testing.T, script string) {
	dir := t.TempDir()
	if script != "" {
		if err := os.WriteFile(filepath.Join(dir, "xz"), []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir)
}

func TestXZNeedsNoWorkingProgram(t *testing.T) {
	want := image(1)
	path := pack(t, want, xzBlocks)
	t.Setenv("XZ_DEFAULTS", "--format=lzma")
	mustCopy(t, path, nil, want)
	for _, script := range []string{"", "exit 1"} {
		withXZ(t, script)
		mustCopy(t, path, nil, want)
	}
}

func TestDamageIsAnErrorAndIsNotCached(t *testing.T) {
	want := image(1)
	for _, name := range []string{
		"xz", "xz blocks", "xz, no program", "gzip", "zstd", "zip", "qcow2", "qcow2 zlib", "qcow2 zstd",
	} {
		t.Run(name, func(t *testing.T) {
			script, ok := containers[name]
			if !ok {
				script = xzBlocks
			}
			path, cache := pack(t, want, script), newCache(t)
			if !ok {
				withXZ(t, "")
			}
			good, _ := os.ReadFile(path)
			cases := [][]byte{good[:20], good[:len(good)/2], good[:len(good)/8*4], good[:len(good)-600]}
			if !strings.HasPrefix(name, "qcow2") { // which has no checksums
				flipped := bytes.Clone(good)
				flipped[len(good)/3] ^= 1
				cases = append(cases, flipped, good[:len(good)-4])
			}
			for i, bad := range cases {
				dst := output(t)
				err := copyTo(t.Context(), dst, write(t, path, bad), cache, &bar{})
				if err == nil || !strings.Contains(err.Error(), "cut short or damaged") ||
					!strings.Contains(err.Error(), path) {
					t.Errorf("case %d: got %v", i, err)
				}
			}
			if items, _ := cache.List(); len(items) > 0 {
				t.Errorf("the cache holds %+v", items)
			}
		})
	}
}

func TestWhatIsNotABaseIsNamed(t *testing.T) {
	for script, want := range map[string]string{
		"tar cf out disk.img":                             "is an archive (tar)",
		"tar cf - disk.img | xz -0 >out":                  "holds an archive (tar)",
		"tar cf - disk.img | gzip -1 >out":                "holds an archive (tar)",
		"xz -0 <disk.img | zip -q - - >out":               "holds an archive (xz)",
		"echo '<!DOCTYPE html><p>404' >out":               "is a web page",
		": >out":                                          "is only 0 bytes",
		"xz </dev/null >out":                              "holds only 0 bytes",
		"mkdir out":                                       "not a regular file",
		"cp disk.img b.img; zip -q - *.img >out":          "holds 2 disk images",
		"zip -q -P word - disk.img >out":                  "encrypted",
		"xz --lzma2=preset=0,dict=96M <disk.img >out":     "limit of 64 MiB",
		"zstd -q --long=28 <disk.img >out":                "limit of 64 MiB",
		"qemu-img create -f qcow2 out 129G":               "limit of 128 GiB",
		"qemu-img create -f vmdk out 1M":                  "is a vmdk disk",
		"qemu-img create -f qcow2 a 1M; gzip <a >out":     "holds a qcow2 disk",
		"qemu-img create -f qcow2 -b disk.img -F raw out": "backing file",
		"qemu-img create -f qcow2 -o data_file=d out 1M":  "external",
		"qemu-img create -f qcow2 --object secret,id=s,data=x " +
			"-o encrypt.format=aes,encrypt.key-secret=s out 1M": "encrypted",
	} {
		err := copyTo(t.Context(), output(t), pack(t, image(1)[:64<<10], script), nil, &bar{})
		if err == nil || !strings.Contains(err.Error(), want) || hint.Next(err) == "" {
			t.Errorf("%s: got %v; hint %q", script, err, hint.Next(err))
		}
	}
}

func TestXZOverTheLimitIsRefusedFromItsIndex(t *testing.T) {
	var packed bytes.Buffer
	for range 2 {
		_, _ = packed.ReadFrom(xzBlock{packed: 8, size: 65 << 30}.stream(bytes.NewReader(zeros[:8])))
	}
	err := copyTo(t.Context(), output(t), write(t, filepath.Join(t.TempDir(), "a"), packed.Bytes()), nil, &bar{})
	if !errors.Is(err, errTooLarge) {
		t.Errorf("got %v", err)
	}
}

func TestChangedFileIsNeverServedStale(t *testing.T) {
	const stored = "zip -qX0 - disk.img >out"
	path, cache := pack(t, image(1), stored), newCache(t)
	mustCopy(t, path, cache, image(1))
	before, _ := os.Stat(path)
	changed, _ := os.ReadFile(pack(t, image(2), stored))
	write(t, path, changed)
	if err := errors.Join(os.Chtimes(path, before.ModTime(), before.ModTime()), cache.Close()); err != nil {
		t.Fatal(err)
	}
	if int64(len(changed)) != before.Size() {
		t.Fatal("the two files should differ in content alone")
	}
	mustCopy(t, path, cache, image(2))
	if items, _ := cache.List(); len(items) != 1 {
		t.Errorf("the old version is kept: %+v", items)
	}
}

func TestRawWithoutACacheLeavesNoFile(t *testing.T) {
	want := image(1)
	path, temp := pack(t, want, containers["zstd"]), t.TempDir()
	t.Setenv("TMPDIR", temp)
	b, err := Open(path, nil)
	if err != nil {
		t.Fatal(err)
	}
	view, err := b.Raw(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if got, err := io.ReadAll(view); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the view differs from the image: %v", err)
	}
	err = b.Close()
	if left, _ := os.ReadDir(temp); err != nil || len(left) > 0 {
		t.Errorf("Close gave %v and left %v", err, left)
	}
}

func TestCancellingLeavesNothingInTheCache(t *testing.T) {
	for _, name := range []string{"raw", "xz blocks", "gzip", "qcow2 zlib"} {
		ctx, cancel := context.WithCancel(t.Context())
		if name == "raw" {
			cancel()
		}
		cache := newCache(t)
		err := copyTo(ctx, output(t), pack(t, image(1), containers[name]), cache, &bar{onAdd: cancel})
		if items, _ := cache.List(); !errors.Is(err, context.Canceled) || len(items) > 0 {
			t.Errorf("%s: got %v, and the cache holds %+v", name, err, items)
		}
		cancel()
	}
}
