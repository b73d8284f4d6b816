package fat

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

var now = time.Date(2030, 5, 6, 7, 8, 10, 0, time.UTC)

var formats = map[string]string{
	"FAT12":                  "-F 12 -s 2 2000",
	"FAT16, one table":       "-F 16 -s 1 -f 1 4000",
	"FAT16":                  "-F 16 16384",
	"FAT32, 512 B clusters":  "-F 32 -s 1 34000",
	"FAT32, 2 KiB clusters":  "-F 32 -s 4 133120",
	"FAT16, 4096 B a sector": "-F 16 -S 4096 -s 1 20000",
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func tool(t testing.TB, name string, args ...string) {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, name), args...)
	cmd.Env = append(os.Environ(), "MTOOLS_SKIP_CHECK=1", "LC_ALL=C.UTF-8", "SOURCE_DATE_EPOCH=1700000000")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
}

// format makes a filesystem with the real tools. The last of options is its size.
func format(t testing.TB, options string, files map[string]string) (*FS, string) {
	t.Helper()
	image, src := filepath.Join(t.TempDir(), "fat"), t.TempDir()
	args := strings.Fields(options)
	tool(t, "mkfs.vfat", slices.Insert(args, len(args)-1, "--invariant", "-n", "system-boot", "-C", image)...)
	for name, content := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(src, name)), 0o755))
		check(t, os.WriteFile(filepath.Join(src, name), []byte(content), 0o644))
	}
	if top, _ := filepath.Glob(src + "/*"); len(top) > 0 {
		tool(t, "mcopy", slices.Concat([]string{"-s", "-i", image}, top, []string{"::"})...)
	}
	file, err := os.OpenFile(image, os.O_RDWR, 0)
	check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	info, _ := file.Stat()
	f, err := Open(file, 0, info.Size())
	check(t, err)
	return f, image
}

// checkImage has fsck.vfat check the image and mcopy read it.
func checkImage(t *testing.T, image string, want map[string]string) {
	t.Helper()
	tool(t, "fsck.vfat", "-n", image)
	dir := t.TempDir()
	tool(t, "mcopy", "-s", "-i", image, "::*", dir)
	got := map[string]string{}
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			content, _ := os.ReadFile(filepath.Join(dir, name))
			got[name] = string(content)
		}
		return err
	}))
	if !maps.Equal(got, want) {
		t.Errorf("mcopy read other files or content:\n%q\nwant\n%q", slices.Sorted(maps.Keys(got)),
			slices.Sorted(maps.Keys(want)))
	}
}

func write(f *FS, name, content string) error {
	return f.WriteFile(name, strings.NewReader(content), int64(len(content)), now)
}

func TestRandomEditsAgreeWithTheRealTools(t *testing.T) {
	for name, options := range formats {
		t.Run(name, func(t *testing.T) {
			want := map[string]string{
				"empty": "", "current/cmdline.txt": "ro", "Ünï.txt": "foreign", "system-boot": "like the label",
			}
			for i := range 20 {
				want[fmt.Sprintf("current/a long name %d.dtb", i)] = "dtb"
			}
			f, image := format(t, options, want)
			if f.Label() != "system-boot" || f.UUID() != "1234-ABCD" {
				t.Errorf("label %q, UUID %q", f.Label(), f.UUID())
			}
			names := slices.Sorted(maps.Keys(want))
			for _, dir := range []string{"new", "new/.deeper dir", "gone"} {
				check(t, f.Mkdir(dir, now))
			}
			check(t, f.Remove("gone"))
			for _, dir := range []string{"", "current/", "new/.deeper dir/"} {
				for _, base := range []string{".hidden", "a.yaml", "a.yaml2", "a b", "ab", "UPPER.TXT", "thirteen.char",
					strings.Repeat("long", 60)} {
					names = append(names, dir+base)
				}
			}
			random := rand.New(rand.NewPCG(1, 2))
			for range 120 {
				name := names[random.IntN(len(names))]
				if random.IntN(4) == 0 && name != "Ünï.txt" {
					check(t, f.Remove(name))
					delete(want, name)
					continue
				}
				want[name] = strings.Repeat(fmt.Sprintf("%08x", random.Uint32()),
					[]int{0, 1, 64, 256, 3001}[random.IntN(5)])
				check(t, write(f, name, want[name]))
			}
			checkImage(t, image, want)
			for name, content := range want {
				if got, err := fs.ReadFile(f, strings.ToUpper(name)); err != nil || string(got) != content {
					t.Errorf("read %s: %d bytes, %v", name, len(got), err)
				}
			}
		})
	}
}

func TestFillsToTheLastClusterAndNoFurther(t *testing.T) {
	f, image := format(t, "-F 16 -s 1 9001", map[string]string{"kept": "kept"})
	want := map[string]string{"kept": "kept", "big": strings.Repeat("seven!\n", 1<<21)[:f.Free()]}
	if err := write(f, "big", want["big"]+"x"); !errors.Is(err, ErrNoSpace) {
		t.Errorf("one byte too many: %v", err)
	}
	if err := f.WriteFile("cut", strings.NewReader(want["big"][:5<<20]), 6<<20, now); err == nil {
		t.Error("a short source was accepted")
	}
	check(t, write(f, "big", want["big"]))
	check(t, write(f, "big", want["big"]))
	if err := write(f, "kept", strings.Repeat("x", 513)); !errors.Is(err, ErrNoSpace) {
		t.Errorf("a longer file: %v", err)
	}
	checkImage(t, image, want)
}

func TestRefusals(t *testing.T) {
	want := map[string]string{"dir/file": "x"}
	f, image := format(t, "-F 12 -r 16 -a 500", want)
	for what, err := range map[string]error{
		"a colon":              write(f, "a:b", "x"),
		"not ASCII":            write(f, "é", "x"),
		"over a directory":     write(f, "dir", "x"),
		"below a file":         write(f, "dir/file/x", "x"),
		"no parent":            write(f, "none/x", "x"),
		"a full root":          write(f, strings.Repeat("x", 200), "x"),
		"mkdir over a file":    f.Mkdir("dir/file", now),
		"remove a full folder": f.Remove("dir"),
	} {
		if err == nil {
			t.Errorf("%s: no error", what)
		}
	}
	checkImage(t, image, want)
}

func TestTimesTracesAndUsedRanges(t *testing.T) {
	f, image := format(t, formats["FAT32, 512 B clusters"],
		map[string]string{"user-data": strings.Repeat("password", 200)})
	check(t, f.Mkdir("dir", now))
	check(t, write(f, "dir/file", "content"))
	check(t, write(f, "user-data", "short"))
	for _, name := range []string{"dir", "dir/file", "user-data"} {
		if info, err := f.Lstat(name); err != nil || !info.ModTime().Equal(now) {
			t.Errorf("%s: %v, %v", name, info, err)
		}
	}
	raw, _ := os.ReadFile(image)
	if bytes.Contains(raw, []byte("password")) {
		t.Error("replaced content is still in the image")
	}
	// With junk in all that Used leaves out, nothing may be lost.
	mapped := bytes.Repeat([]byte{0xa5}, len(raw))
	total := int64(0)
	for _, r := range f.Used() {
		total += int64(copy(mapped[r.Offset:], raw[r.Offset:r.Offset+r.Length]))
	}
	if total+f.Free() != int64(len(raw)) {
		t.Errorf("%d used and %d free of %d", total, f.Free(), len(raw))
	}
	check(t, os.WriteFile(image, mapped, 0o644))
	checkImage(t, image, map[string]string{"dir/file": "content", "user-data": "short"})
}

type memory []byte

func (m memory) ReadAt(p []byte, at int64) (int, error)  { return copy(p, m[at:]), nil }
func (m memory) WriteAt(p []byte, at int64) (int, error) { return copy(m[at:], p), nil }

// FuzzDamage overwrites part of a filesystem's metadata. Errors are fine; a panic or a hang is not.
func FuzzDamage(f *testing.F) {
	_, image := format(f, "-F 12 -s 1 -r 16 -a 64", map[string]string{"a directory/file": strings.Repeat("x", 2000)})
	intact, _ := os.ReadFile(image)
	f.Add(uint16(515), []byte{2, 0x30, 0}) // chains that loop
	f.Add(uint16(13), []byte{0})
	f.Add(uint16(19), []byte{1, 0})
	f.Fuzz(func(t *testing.T, at uint16, damage []byte) {
		raw := memory(slices.Clone(intact))
		copy(raw[at%2560:], damage)
		fsys, err := Open(raw, 0, int64(len(raw)))
		if err != nil {
			return
		}
		_, _ = fs.ReadFile(fsys, "a directory/file")
		_ = write(fsys, "a directory/file", "y")
		_ = fsys.Mkdir("a directory/new", now)
		_ = write(fsys, "new file", "y")
		_ = fsys.Remove("a directory/file")
		if used := fsys.Used(); used[len(used)-1].Offset+used[len(used)-1].Length > int64(len(raw)) {
			t.Errorf("used ranges end past the device: %v", used)
		}
	})
}
