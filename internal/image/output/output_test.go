package output

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

const (
	mib        = 1 << 20
	sampleSize = 19*mib + 512
)

var names = []string{"x.img", "x.img.zst", "x.img.xz"}

// sampleUsed is unsorted, unaligned and overlapping, and covers a long hole.
var sampleUsed = []sparse.Range{
	{Offset: sampleSize - 700, Length: 700}, {Offset: 3*mib + 17, Length: 10 * mib}, {Length: 300_000},
	{Offset: 100, Length: 5}, {Offset: 299_000, Length: 9000}, {Offset: 15 * mib}, {Offset: 17 * mib, Length: 1},
}

// bar is a progress bar that may act when it moves.
type bar struct {
	done, total int64
	moved       func()
}

func (b *bar) start(_ string, total int64) download.Bar {
	b.total = total
	return b
}

func (b *bar) Add(n int64) {
	b.done += n
	if b.moved != nil {
		b.moved()
	}
}

func (*bar) Done() {}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, dir, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, name), args...)
	cmd.Dir = dir
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, &stderr)
	}
	return string(out)
}

// start creates an output and fills it with noise, text and holes, which it returns.
func start(t *testing.T, path string, seed byte) (*Output, []byte) {
	t.Helper()
	o, err := Create(path)
	must(t, err)
	t.Cleanup(o.Discard)
	must(t, o.File().Truncate(sampleSize))
	noise := make([]byte, 150_000)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(noise)
	image := make([]byte, sampleSize)
	for at, data := range map[int64][]byte{
		0: noise, 200_000: noise[:9000], 9*mib - 5: noise,
		4*mib - 9000: bytes.Repeat([]byte("some text "), 900), 15 * mib: []byte("not in use"),
		sampleSize - 600: noise[:600],
	} {
		copy(image[at:], data)
		_, err := o.File().WriteAt(data, at)
		must(t, err)
	}
	return o, image
}

// contents returns everything in dir, hidden or not.
func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	files := map[string]string{}
	for _, e := range entries {
		data, _ := os.ReadFile(filepath.Join(dir, e.Name()))
		files[e.Name()] = string(data)
	}
	return files
}

func TestOutsideToolsAccept(t *testing.T) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			o, image := start(t, filepath.Join(dir, name), 1)
			var b bar
			must(t, o.Commit(t.Context(), sampleUsed, b.start))
			if b.done == 0 || b.done != b.total {
				t.Errorf("progress ended at %d of %d", b.done, b.total)
			}
			files := contents(t, dir)
			got, want := files[name], []string{name, name + ".bmap"}
			if program := map[string]string{".xz": "xz", ".zst": "zstd"}[filepath.Ext(name)]; program != "" {
				got, want = run(t, dir, program, "-dc", name), append(want, name+".sha256")
				run(t, dir, "sha256sum", "--strict", "-c", name+".sha256")
			}
			if got != string(image) {
				t.Error("the image differs")
			}
			if got := slices.Sorted(maps.Keys(files)); !slices.Equal(got, want) {
				t.Errorf("files are %q, want %q", got, want)
			}
			if strings.HasSuffix(name, ".xz") {
				if list := run(t, dir, "xz", "-l", "--robot", name); !strings.Contains(list, "file\t1\t10\t") {
					t.Errorf("want one stream of ten blocks:\n%s", list)
				}
			}

			// bmaptool fails if it finds no map, and copies only what the map names.
			run(t, dir, "bmaptool", "copy", name, "card")
			copy(image[15*mib:], make([]byte, 100))
			if contents(t, dir)["card"] != string(image) {
				t.Error("bmaptool's copy differs")
			}
		})
	}
}

func TestMapCoversExactlyTheUsedBlocks(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		size := 1 + r.Int64N(20*mib)
		want, got := make([]int, blocksIn(size)), make([]int, blocksIn(size))
		var used []sparse.Range
		for range 1 + r.IntN(12) {
			at := r.Int64N(size)
			u := sparse.Range{Offset: at, Length: 1 + r.Int64N(min(size-at, 1<<r.IntN(24)))}
			used = append(used, u)
			for i := at / bmapBlock; i*bmapBlock < u.End(); i++ {
				want[i] = 1
			}
		}
		b, err := newBlockMap(size, used)
		must(t, err)
		for _, p := range b.pieces {
			for at := p.Offset; at < p.End(); at += bmapBlock {
				got[at/bmapBlock]++
			}
		}
		if !slices.Equal(got, want) || b.pieces[len(b.pieces)-1].End() > size {
			t.Fatalf("%v of %d bytes are mapped wrongly", used, size)
		}
	}
}

func TestBytesDependOnNeitherCoresNorHoles(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, name := range names {
		var first map[string]string
		for _, cores := range []int{1, 7} {
			runtime.GOMAXPROCS(cores)
			dir := t.TempDir()
			o, image := start(t, filepath.Join(dir, name), 1)
			if first != nil {
				_, err := o.File().WriteAt(image, 0)
				must(t, err)
			}
			must(t, o.Commit(t.Context(), sampleUsed, nil))
			if first == nil {
				first = contents(t, dir)
			} else if !maps.Equal(first, contents(t, dir)) {
				t.Errorf("%s differs", name)
			}
		}
	}
}

func TestFailureKeepsTheOlderOutput(t *testing.T) {
	errRename := errors.New("rename refused")
	for _, name := range names[:2] {
		dir := t.TempDir()
		path := filepath.Join(dir, name)
		o, _ := start(t, path, 1)
		must(t, o.Commit(t.Context(), sampleUsed, nil))
		before := contents(t, dir)
		for want, fail := range map[string]func(*Output) error{
			"context canceled": func(o *Output) error {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				return o.Commit(ctx, sampleUsed, (&bar{moved: cancel}).start)
			},
			"outside an image": func(o *Output) error {
				return o.Commit(t.Context(), []sparse.Range{{Offset: sampleSize, Length: 1}}, nil)
			},
			"no byte in use": func(o *Output) error { return o.Commit(t.Context(), nil, nil) },
			errRename.Error(): func(o *Output) error {
				defer func() { atomicfile.Interrupt = nil }()
				atomicfile.Interrupt = func(to string) error {
					if to == path {
						return errRename
					}
					return nil
				}
				return o.Commit(t.Context(), sampleUsed, nil)
			},
		} {
			o, _ := start(t, path, 2)
			if err := fail(o); err == nil || !strings.Contains(err.Error(), want) ||
				!strings.Contains(err.Error(), path) {
				t.Errorf("got %v, want %q and the path", err, want)
			}
			if !maps.Equal(before, contents(t, dir)) {
				t.Errorf("%s: the directory changed after %q", name, want)
			}
		}
		o, _ = start(t, path, 2)
		must(t, o.Commit(t.Context(), sampleUsed, nil))
		after := contents(t, dir)
		for file, data := range after {
			if old, ok := before[file]; !ok || old == data {
				t.Errorf("%s is left over after a rebuild", file)
			}
		}
	}
}

func TestCreateRefuses(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Mkdir(filepath.Join(dir, "taken.img.bmap"), 0o755))
	for _, path := range []string{"", dir, filepath.Join(dir, "new") + "/", filepath.Join(dir, "taken.img")} {
		if _, err := Create(path); hint.ExitCode(err) != 2 || hint.Next(err) == "" {
			t.Errorf("%q: got %v, want a usage error with a hint", path, err)
		}
	}
	if _, err := Create(filepath.Join(dir, "missing", "x.img")); !errors.Is(err, fs.ErrNotExist) ||
		hint.Next(err) == "" {
		t.Errorf("got %v, want a missing directory with a hint", err)
	}
	if files := contents(t, dir); len(files) != 1 {
		t.Errorf("left %v", files)
	}
}

func TestOnlyDeadBuildsAreSwept(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "x.img")
	live, _ := start(t, path, 1)
	dead, _ := start(t, path, 2)
	other, _ := start(t, path+".xz", 3)
	for _, o := range []*Output{dead, other} {
		must(t, errors.Join(o.raw.Close(), o.scratch.lock.Close())) // as the system does for a killed process
	}
	start(t, path, 4)
	for o, want := range map[*Output]bool{live: true, dead: false, other: true} {
		if _, err := os.Stat(o.scratch.dir); (err == nil) != want {
			t.Errorf("%s: %v, want it kept: %t", o.scratch.dir, err, want)
		}
	}
	must(t, live.Commit(t.Context(), sampleUsed, nil))
}
