package ext4

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
)

// plain has no checksums, so that tests can change its bytes.
var plain = flavour{"plain", debian12 + ",^metadata_csum,^has_journal", "-b 1024 -g 1024 -E resize=131072"}

func TestReadsAsIOFSDemands(t *testing.T) {
	t.Parallel()
	im := mkfs(t, flavours[1], 12*mib, false)
	e := im.edit()
	im.write(e, "a/b/file", noise(1, 9000))
	im.write(e, "empty", "")
	must(t, e.Symlink("a/link", "b/file"))
	must(t, fstest.TestFS(e.FS, "a/b/file", "a/link", "empty"))

	dump := mustRun(t, "dumpe2fs", "-h", im.file.Name())
	if e.Label() != "root" || len(e.UUID()) != 36 || !strings.Contains(dump, e.UUID()) || e.Size() != 12*mib {
		t.Errorf("label %q, UUID %s, size %d; dumpe2fs says\n%s", e.Label(), e.UUID(), e.Size(), dump)
	}
}

func TestPathErrors(t *testing.T) {
	t.Parallel()
	im := mkfs(t, plain, 4*mib, false).populate(plain)
	e := im.edit()
	must(t, e.Symlink("loop", "/loop"))
	must(t, e.Symlink("dangling", "nowhere"))
	must(t, e.Symlink("escape", "../../../etc/linked"))
	for name, want := range map[string]error{
		"escape":       nil,
		"loop":         syscall.ELOOP,
		"dangling":     fs.ErrNotExist,
		"lib/missing":  fs.ErrNotExist,
		"etc/linked/x": syscall.ENOTDIR,
		"etc/bin":      syscall.EISDIR,
		"/etc/linked":  fs.ErrInvalid,
	} {
		if _, err := e.ReadFile(name); !errors.Is(err, want) || err != nil && !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v, want %v", name, err, want)
		}
	}
}

func TestHolesAndUnwrittenExtentsReadAsZeros(t *testing.T) {
	t.Parallel()
	im := mkfs(t, plain, 4*mib, true).populate(plain)
	im.debugfs("fallocate usr/lib/holes 2 12")
	if !strings.Contains(im.debugfs("stat usr/lib/holes"), "[u]") {
		t.Fatal("the fixture has no unwritten extent")
	}
	e := im.edit()
	m, err := withInode(e.FS, "open", "lib/holes", true, e.blockMap)
	must(t, err)
	want := im.model["usr/lib/holes"].data
	f := io.NewSectionReader(mapped{e.FS, m, "holes"}, 0, int64(len(want)))
	for at := 0; at < len(want); at += 3001 {
		got := bytes.Repeat([]byte{1}, 25_000)
		n, err := f.ReadAt(got, int64(at))
		if string(got[:n]) != want[at:min(len(want), at+len(got))] || (err == nil) != (n == len(got)) {
			t.Fatalf("at %d: %d bytes, %v", at, n, err)
		}
	}
}

func TestOpenRefuses(t *testing.T) {
	t.Parallel()
	for _, data := range [][]byte{nil, make([]byte, 1500), make([]byte, 8192)} {
		if _, err := Open(bytes.NewReader(data), 0, 8192); !errors.Is(err, ErrNotExt4) {
			t.Errorf("%d zeros: %v", len(data), err)
		}
	}
	im := mkfs(t, plain, 4*mib, false)
	if _, err := Open(im.file, 0, 3*mib); !errors.Is(err, errCorrupt) {
		t.Errorf("a short partition: %v", err)
	}
	if _, err := Open(bytes.NewReader(im.bytes()[:2060]), 0, im.size); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a cut image: %v", err)
	}
}

// An edit would give damaged metadata a fresh checksum, and so hide the damage from fsck.
func TestChecksumsAreVerified(t *testing.T) {
	t.Parallel()
	f := flavours[2]
	im := mkfs(t, f, 4*mib, false).populate(f)
	e := im.edit()
	inode := func(name string) (*inode, *blockMap) {
		in, err := e.resolve(name, true, nil)
		must(t, err)
		m, err := e.blockMap(in)
		must(t, err)
		return in, m
	}
	holes, tree := inode("usr/lib/holes")
	_, lib := inode("usr/lib")
	_, bin := inode("usr/bin")
	attr, _ := inode("etc/attr1")
	g, err := e.group(e.groupOf(holes.n))
	must(t, err)
	for what, at := range map[string]int64{
		"superblock":      superOffset + 0x78,
		"descriptor":      e.descOffset(0) + 0x14,
		"inode bitmap":    g.get(bgInodeBitmap)*e.blockSize + e.groupInodes/8 - 1,
		"inode":           holes.at + 8,
		"extent node":     tree.nodes[0].start*e.blockSize + 500,
		"directory block": lib.extents[0].start*e.blockSize + 500,
		"index root":      bin.extents[0].start*e.blockSize + rootArray + slotSize,
		"attribute block": attr.get(inXattrBlock)*e.blockSize + 900,
	} {
		dev := memory(im.bytes())
		dev[at] ^= 0x10
		e, err := Edit(dev, 0, im.size, testNow)
		if err == nil {
			err = errors.Join(e.Remove("usr/lib/holes"), e.Remove("etc/attr1"), e.Symlink("usr/bin/new", "x"))
		}
		if !errors.Is(err, errCorrupt) {
			t.Errorf("a changed %s: %v", what, err)
		}
	}
}
