package ext4

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

var (
	testNow = time.Date(2024, 5, 6, 7, 8, 9, 0, time.UTC)
)

const (
	mib = 1 << 20

	debian12 = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,flex_bg,sparse_super," +
		"large_file,dir_nlink,extra_isize,metadata_csum"
)

// flavour is a way to make a filesystem. Groups are small so that a few MiB hold several.
type flavour struct {
	name, features, options string
}

var flavours = []flavour{
	{"raspios", debian12, "-b 4096 -g 1024"},
	{"debian13", debian12 + ",64bit,huge_file,metadata_csum_seed,orphan_file", "-b 4096 -g 1024"},
	{"1k", debian12 + ",64bit", "-b 1024 -g 1024 -E resize=131072"},
	{"crc16", debian12 + ",^metadata_csum,uninit_bg,^flex_bg", "-b 2048 -g 1024 -E resize=131072"},
	{"crc16-64bit", debian12 + ",^metadata_csum,uninit_bg,64bit,^resize_inode,sparse_super2", "-b 4096 -g 1024"},
	{"bare", "none,extent", "-b 1024 -g 4096 -I 128"},
	{"small-inodes", debian12 + ",^has_journal,^extra_isize,^flex_bg", "-b 1024 -g 2048 -I 128 -E resize=131072"},
	{"meta_bg", debian12 + ",64bit,^resize_inode,meta_bg", "-b 1024 -g 1024"},
	{"indirect", debian12 + ",^extent,^metadata_csum", "-b 1024"},
}

// node is what the model knows of a file.
type node struct {
	mode  fs.FileMode
	owner Stat
	data  string // content, or a symlink's target
}

// model maps each name, with no symlink among its parents, to its file.
type model map[string]node

func (m model) put(name string, n node) {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if _, ok := m[dir]; !ok {
			m[dir] = node{mode: fs.ModeDir | 0o755}
		}
	}
	m[name] = n
}

func noise(seed uint64, size int) string {
	b := make([]byte, size)
	var key [32]byte
	le.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(b)
	return string(b)
}

// image is a filesystem in a file, and what it should hold.
type image struct {
	t     testing.TB
	file  *os.File
	size  int64
	model model
}

func tool(t testing.TB, stdin, name string, args ...string) (string, error) {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, name), args...)
	cmd.Stdin = strings.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func mustRun(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := tool(t, "", name, args...)
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return out
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// mkfs makes an empty filesystem on a disk full of old data, if dirty.
func mkfs(t testing.TB, f flavour, size int64, dirty bool) *image {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "fs.img"))
	must(t, err)
	t.Cleanup(func() { file.Close() })
	im := &image{t, file, 0, model{"lost+found": {mode: fs.ModeDir | 0o700}}}
	im.extend(size, dirty)
	args := strings.Fields("-q -F -t ext4 -L root -I 256 -i 8192 -O " + f.features + " " + f.options)
	if i := len(args) - 2; args[i] == "-E" {
		args[i+1] += ",nodiscard,lazy_itable_init"
	} else {
		args = append(args, "-E", "nodiscard,lazy_itable_init")
	}
	mustRun(t, "mke2fs", append(args, file.Name())...)
	return im
}

func (im *image) extend(size int64, dirty bool) {
	must(im.t, im.file.Truncate(size))
	if dirty {
		_, err := im.file.WriteAt(bytes.Repeat([]byte{0xA5}, int(size-im.size)), im.size)
		must(im.t, err)
	}
	im.size = size
}

func (im *image) debugfs(script string) string {
	im.t.Helper()
	out, err := tool(im.t, script, "debugfs", "-w", "-f", "-", im.file.Name())
	must(im.t, err)
	return out
}

// populate has e2fsprogs write what a vendor's image holds: merged /usr, an indexed
// directory, hard links, holes, and an attribute block that two files share.
func (im *image) populate(f flavour) *image {
	im.t.Helper()
	dir := im.t.TempDir()
	var script strings.Builder
	for _, name := range []string{"etc", "usr", "usr/lib", "usr/bin"} {
		fmt.Fprintf(&script, "mkdir %s\n", name)
		im.model[name] = node{mode: fs.ModeDir | 0o755}
	}
	for _, l := range [][2]string{
		{"lib", "usr/lib"}, {"etc/bin", "/usr/../../usr/" + strings.Repeat("./", 40) + "bin"},
	} {
		fmt.Fprintf(&script, "symlink %s %s\n", l[0], l[1])
		im.model[l[0]] = node{mode: fs.ModeSymlink | 0o777, data: l[1]}
	}
	sources := map[string]string{}
	write := func(name, data string) {
		if sources[data] == "" {
			sources[data] = filepath.Join(dir, fmt.Sprint(len(sources)))
			must(im.t, os.WriteFile(sources[data], []byte(data), 0o644))
			must(im.t, os.Chmod(sources[data], 0o644))
		}
		fmt.Fprintf(&script, "cd /%s\nwrite %s %s\ncd /\n", path.Dir(name), sources[data], path.Base(name))
		im.model[name] = node{mode: 0o644, data: data}
	}
	for i := range 100 {
		write(fmt.Sprintf("usr/bin/%d-%s", i, strings.Repeat("é", i)), "")
	}
	write("usr/lib/large", noise(1, 300_000))
	write("usr/lib/holes", strings.Repeat(string(make([]byte, 20_000))+"island", 8)+string(make([]byte, 9000)))
	write("etc/linked", "one inode")
	script.WriteString("ln etc/linked usr/lib/linked\nsif etc/linked links_count 2\n")
	im.model["usr/lib/linked"] = im.model["etc/linked"]
	write("etc/attr1", "first")
	write("etc/attr2", "second")
	hasXattrs := strings.Contains(f.features, "ext_attr")
	if hasXattrs {
		fmt.Fprintf(&script, "ea_set etc/attr1 user.note %s\n", strings.Repeat("x", 300))
	}
	im.debugfs(script.String())
	if hasXattrs {
		_, after, _ := strings.Cut(im.debugfs("stat etc/attr1"), "File ACL: ")
		im.debugfs("sif etc/attr2 file_acl " + strings.Fields(after)[0])
	}
	if strings.Contains(f.features, "^extent") {
		im.debugfs("feature extent")
	}
	im.reindex() // which also fixes the shared block's count
	return im
}

func (im *image) reindex() {
	im.t.Helper()
	out, err := tool(im.t, "", "e2fsck", "-fyD", im.file.Name())
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != 1) {
		im.t.Fatalf("e2fsck: %v\n%s", err, out)
	}
}

func (im *image) edit() *Editor {
	im.t.Helper()
	e, err := Edit(im.file, 0, im.size, testNow)
	must(im.t, err)
	return e
}

func (im *image) write(e *Editor, name, data string) {
	im.t.Helper()
	must(im.t, e.WriteFile(name, strings.NewReader(data), int64(len(data)), Attr{Mode: 0o644}))
	im.model.put(name, node{mode: 0o644, data: data})
}

func (im *image) remove(e *Editor, name string) {
	im.t.Helper()
	must(im.t, e.Remove(name))
	delete(im.model, name)
}

func (im *image) bytes() []byte {
	data, err := os.ReadFile(im.file.Name())
	must(im.t, err)
	return data
}

// fsck fails on any complaint, also one that e2fsck leaves out of its exit status.
func (im *image) fsck() {
	im.t.Helper()
	out := mustRun(im.t, "e2fsck", "-fn", im.file.Name())
	if strings.Contains(out, "? no") || strings.Contains(out, "IGNORED") {
		im.t.Fatalf("e2fsck complains:\n%s", out)
	}
}

// check flushes e, and checks the image with e2fsck and by reading it afresh.
func (im *image) check(e *Editor) {
	im.t.Helper()
	must(im.t, e.Flush())
	im.fsck()
	f, err := Open(im.file, 0, im.size)
	must(im.t, err)
	im.compare("Open", f, func(i fs.FileInfo, _ node) (fs.FileMode, Stat) {
		uid, gid := i.Sys().(*Stat).Owner()
		return i.Mode(), Stat{uid, gid}
	})
}

// compare holds a tree against the model. access gives a file's mode and owner as far as the tree keeps them.
func (im *image) compare(reader string, tree fs.FS, access func(got fs.FileInfo, want node) (fs.FileMode, Stat)) {
	im.t.Helper()
	seen := 0
	must(im.t, fs.WalkDir(tree, ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		want, ok := im.model[name]
		info, err := d.Info()
		if err != nil {
			return err
		}
		var got node
		got.mode, got.owner = access(info, want)
		if d.Type() == fs.ModeSymlink {
			got.data, err = fs.ReadLink(tree, name)
		} else if !d.IsDir() {
			var data []byte
			data, err = fs.ReadFile(tree, name)
			got.data = string(data)
		}
		seen++
		if err == nil && (!ok || got != want) {
			err = fmt.Errorf("%s: %s is %v %v with %d bytes; the model (has it: %t) says %v %v with %d",
				reader, name, got.mode, got.owner, len(got.data), ok, want.mode, want.owner, len(want.data))
		}
		return err
	}))
	if seen != len(im.model) {
		im.t.Fatalf("%s sees %d files, the model has %d", reader, seen, len(im.model))
	}
}
