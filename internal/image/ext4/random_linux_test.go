package ext4

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/sparse"
)

// TestRandomEdits edits and grows each flavour at random, against a model.
// PROLE_ROUNDS sets the number of seeds.
func TestRandomEdits(t *testing.T) {
	rounds := 1
	if s := os.Getenv("PROLE_ROUNDS"); s != "" {
		var err error
		rounds, err = strconv.Atoi(s)
		must(t, err)
	}
	for i, f := range flavours {
		for round := range rounds {
			t.Run(fmt.Sprintf("%s/seed%d", f.name, round), func(t *testing.T) {
				t.Parallel()
				r := rand.New(rand.NewPCG(uint64(i), uint64(round)))
				im := mkfs(t, f, 13*mib+r.Int64N(4096)*512, true).populate(f)
				im.debugfs(fmt.Sprintf("ssv def_hash_version %s\nssv flags %d",
					[]string{"half_md4", "tea", "legacy"}[(i+round)%3], 1+r.IntN(2)))
				im.reindex()
				for range 2 {
					e := im.edit()
					for range 80 {
						im.randomEdit(e, r)
					}
					im.extend(im.size+r.Int64N(14*mib), true)
					must(t, e.Grow(im.size))
					for range 20 {
						im.randomEdit(e, r)
					}
					im.check(e)
				}
				// From here on, the tools see a disk that got only the used ranges.
				im.spoilUnused()
				im.fsck()
				im.checkBackup()
				im.checkByDebugfs()
				t.Run("kernel", func(t *testing.T) {
					labtest.Root(t)
					(&image{t, im.file, im.size, im.model}).checkByKernel()
				})
			})
		}
	}
}

// aliases are the fixture's symlinks to directories, which random edits go through and leave alone.
var aliases = map[string]string{"usr/lib": "lib", "usr/bin": "etc/bin"}

func (im *image) randomName(r *rand.Rand) string {
	names := slices.Sorted(maps.Keys(im.model))
	fixed := []string{"lib", "etc", "etc/bin", "usr", "usr/lib", "usr/bin", "lost+found"}
	name := names[r.IntN(len(names))]
	if r.IntN(10) == 0 {
		name = []string{
			"etc/attr1", "etc/attr2", "etc/linked", "usr/lib/linked", "usr/lib/large", "usr/lib/holes",
		}[r.IntN(6)]
	}
	if r.IntN(5) < 2 && !slices.Contains(fixed, name) {
		return name
	}
	if !im.model[name].mode.IsDir() {
		name = []string{path.Dir(name), "usr/bin", "usr/lib"}[r.IntN(3)]
	}
	for range 1 + r.IntN(5)/4 {
		name = path.Join(name, fmt.Sprintf("%s%x", strings.Repeat("ü", r.IntN(100)), r.Uint32()))
	}
	return name
}

func (im *image) randomEdit(e *Editor, r *rand.Rand) {
	name := im.randomName(r)
	via := name
	if alias, ok := aliases[path.Dir(name)]; ok && r.IntN(2) == 0 {
		via = path.Join(alias, path.Base(name))
	}
	special := []fs.FileMode{0, fs.ModeSetuid, fs.ModeSetgid, fs.ModeSticky}
	mode := 0o700 | fs.FileMode(r.IntN(0o100)) | special[r.IntN(4)]
	a := Attr{Mode: mode, UID: r.IntN(200_000), GID: r.IntN(200_000)}
	n := node{mode: a.Mode, owner: Stat{a.UID, a.GID}}
	var do func() error
	op := r.IntN(10)
	switch op {
	case 0, 1:
		do = func() error { return e.Remove(via) }
	case 2:
		n.mode |= fs.ModeDir
		do = func() error { return e.Mkdir(via, a) }
	case 3:
		n = node{mode: fs.ModeSymlink | 0o777, data: strings.Repeat("t", []int{1, 59, 60, 61, 1000}[r.IntN(5)])}
		do = func() error { return e.Symlink(via, n.data) }
	default:
		n.data = noise(r.Uint64(), r.IntN(1<<r.IntN(22)))
		do = func() error { return e.WriteFile(via, strings.NewReader(n.data), int64(len(n.data)), a) }
	}
	err := do()
	for errors.Is(err, ErrNoSpace) {
		im.extend(im.size+mib, true)
		must(im.t, e.Grow(im.size))
		err = do()
	}
	hasEntries := slices.ContainsFunc(slices.Collect(maps.Keys(im.model)), func(other string) bool {
		return path.Dir(other) == name
	})
	if hasEntries && !n.mode.IsDir() {
		if !errors.Is(err, syscall.ENOTEMPTY) {
			im.t.Fatalf("replacing the directory %s: %v", name, err)
		}
		return
	}
	must(im.t, err)
	if op < 2 {
		delete(im.model, name)
	} else {
		im.model.put(name, n)
	}
}

func (im *image) spoilUnused() {
	used, err := im.edit().Used()
	must(im.t, err)
	var at int64
	for _, r := range append(used, sparse.Range{Offset: im.size}) {
		_, err := im.file.WriteAt(bytes.Repeat([]byte{0x5A}, int(r.Offset-at)), at)
		must(im.t, err)
		at = r.Offset + r.Length
	}
}

// checkBackup has dumpe2fs find the grown layout from the first backup superblock.
func (im *image) checkBackup() {
	e := im.edit()
	layout := func(args ...string) string {
		_, groups, _ := strings.Cut(mustRun(im.t, "dumpe2fs", append(args, "-g", im.file.Name())...), "group:")
		return groups
	}
	got := layout("-o", fmt.Sprint("superblock=", e.span(1).start), "-o", fmt.Sprint("blocksize=", e.blockSize))
	if want := layout(); got != want || want == "" {
		im.t.Fatalf("the backup describes\n%s\nand the superblock\n%s", got, want)
	}
}

func (im *image) checkByDebugfs() {
	dir := im.t.TempDir()
	mustRun(im.t, "debugfs", "-R", "rdump / "+dir, im.file.Name())
	// A dump keeps no special bits, and owners only for root.
	im.compare("debugfs", os.DirFS(dir), func(got fs.FileInfo, want node) (fs.FileMode, Stat) {
		const kept = fs.ModeType | fs.ModePerm
		return got.Mode()&kept | want.mode&^kept, want.owner
	})
}

// mounted calls do while the kernel has the image mounted.
func (im *image) mounted(do func(dir string)) {
	dir := im.t.TempDir()
	mustRun(im.t, "mount", "-t", "ext4", "-o", "loop,noinit_itable", im.file.Name(), dir)
	defer mustRun(im.t, "umount", dir)
	do(dir)
}

// checkByKernel reads everything through a mount, lets the kernel write, and edits its work again.
func (im *image) checkByKernel() {
	im.mounted(func(dir string) {
		im.compare("the kernel", os.DirFS(dir), func(got fs.FileInfo, _ node) (fs.FileMode, Stat) {
			stat := got.Sys().(*syscall.Stat_t)
			return got.Mode(), Stat{int(stat.Uid), int(stat.Gid)}
		})
		for i := range 40 {
			name := fmt.Sprintf("usr/bin/%0200d", i)
			must(im.t, os.WriteFile(filepath.Join(dir, name), []byte(name), 0o600))
			im.model[name] = node{mode: 0o600, data: name}
		}
	})
	e := im.edit()
	im.write(e, "usr/bin/after-the-kernel", "again")
	im.check(e)
}
