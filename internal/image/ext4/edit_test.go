package ext4

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// memory is a device that panics on a write past its end.
type memory []byte

func (m memory) ReadAt(p []byte, at int64) (int, error) { return bytes.NewReader(m).ReadAt(p, at) }

func (m memory) WriteAt(p []byte, at int64) (int, error) {
	return copy(m[at:at+int64(len(p)):len(m)], p), nil
}

func TestEditRefuses(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]string{
		"feature quota":          "feature quota",
		"feature inline_data":    "feature inline_data",
		"feature FEATURE_I30":    "feature FEATURE_I30",
		"feature FEATURE_R29":    "feature FEATURE_R29",
		"feature FEATURE_C28":    "feature FEATURE_C28",
		"feature -extent":        "ext2 or ext3",
		"feature needs_recovery": "needs recovery",
		"ssv state 3":            "errors",
		"ssv state 0":            "not cleanly unmounted",
		"ssv last_orphan 12":     "not cleanly unmounted",
	} {
		im := mkfs(t, plain, 2*mib, false)
		im.debugfs(script)
		if _, err := Edit(im.file, 0, im.size, testNow); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("after %q: got %v, want %q", script, err, want)
		}
	}
}

func TestEqualEditsGiveEqualBytesAtAnyOffset(t *testing.T) {
	t.Parallel()
	f := flavours[1]
	base := mkfs(t, f, 12*mib, false).populate(f).bytes()
	var first []byte
	for _, offset := range []int{0, 1536} {
		margin := bytes.Repeat([]byte{7}, offset)
		dev := memory(slices.Concat(margin, base, make([]byte, 6*mib), margin))
		e, err := Edit(dev, int64(offset), 12*mib, testNow)
		must(t, err)
		must(t, errors.Join(e.Grow(18*mib), e.Remove("lib/large")))
		for i := range 60 {
			must(t, e.WriteFile(fmt.Sprintf("usr/bin/%0200d", i), strings.NewReader("data"), 4, Attr{Mode: 0o755}))
		}
		must(t, e.Flush())
		if first == nil {
			first = dev
		} else if !bytes.Equal(dev, slices.Concat(margin, first, margin)) {
			t.Error("the images differ")
		}
	}
}

func TestRemovedDataLeavesNoTrace(t *testing.T) {
	t.Parallel()
	im := mkfs(t, plain, 4*mib, false).populate(plain)
	e := im.edit()
	bytesBefore, inodesBefore := e.Free()
	im.write(e, "etc/secret-name", strings.Repeat("secret", 9000))
	im.write(e, "etc/replaced", "secret")
	im.write(e, "etc/replaced", "")
	must(t, e.Symlink("etc/link", "secret"))
	for _, name := range []string{
		"etc/secret-name", "etc/replaced", "etc/link", "etc/missing", "no/such/parent", "etc/linked/below",
	} {
		im.remove(e, name)
	}
	if bytes, inodes := e.Free(); bytes != bytesBefore || inodes != inodesBefore {
		t.Errorf("free are %d bytes and %d inodes, want %d and %d", bytes, inodes, bytesBefore, inodesBefore)
	}
	for _, name := range []string{"etc/attr1", "etc/linked", "etc/attr2"} {
		im.remove(e, name)
		im.check(e)
	}
	for _, trace := range []string{"secret", strings.Repeat("x", 300)} {
		if bytes.Contains(im.bytes(), []byte(trace)) {
			t.Errorf("%.10q is still in the image", trace)
		}
	}
}

func TestFailedEditsLoseNothing(t *testing.T) {
	t.Parallel()
	im := mkfs(t, plain, 4*mib, false).populate(plain)
	e := im.edit()
	write := func(name string, have int, size int64) error {
		return e.WriteFile(name, bytes.NewReader(make([]byte, have)), size, Attr{})
	}
	for i, c := range []struct{ got, want error }{
		{write("lib/large", 0, 5*mib), ErrNoSpace},
		{write("lib/large", 5000, 9000), io.ErrUnexpectedEOF},
		{write("usr", 1, 1), syscall.ENOTEMPTY},
		{write(".", 1, 1), syscall.EISDIR},
		{write("etc/linked/x", 1, 1), syscall.ENOTDIR},
		{write(strings.Repeat("n", 256), 1, 1), syscall.ENAMETOOLONG},
		{write("a\x00b", 1, 1), fs.ErrInvalid},
		{write("etc/../x", 1, 1), fs.ErrInvalid},
		{e.Symlink("x", strings.Repeat("t", 1024)), syscall.ENAMETOOLONG},
		{e.Remove("usr"), syscall.ENOTEMPTY},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("case %d: got %v, want %v", i, c.got, c.want)
		}
	}
	im.check(e)

	// With the filesystem full, a file can still be replaced by one of its size.
	free, _ := e.Free()
	im.write(e, "filler", noise(2, int(free)-8192))
	im.write(e, "usr/lib/large", noise(3, 290_000))
	// Whichever runs out, be it room for a directory to grow, blocks or inodes, the rest stays intact.
	for _, pattern := range []string{"usr/bin/%0250d", "etc/%0250d", "usr/lib/%d"} {
		for i := 0; ; i++ {
			name := fmt.Sprintf(pattern, i)
			if err := write(name, 0, 0); errors.Is(err, ErrNoSpace) {
				break
			} else {
				must(t, err)
			}
			im.model[name] = node{}
		}
		im.check(e)
	}
}

func TestDanglingParentAndTimes(t *testing.T) {
	t.Parallel()
	im := mkfs(t, plain, 2*mib, false)
	e := im.edit()
	must(t, e.Symlink("run", "/var/run"))
	late := time.Date(2107, 1, 2, 3, 4, 5, 678, time.UTC)
	must(t, e.WriteFile("run/epoch", strings.NewReader(""), 0, Attr{ModTime: late}))
	must(t, e.Flush())
	for name, want := range map[string]time.Time{"var/run/epoch": late, "var/run": testNow} {
		info, err := fs.Stat(e, name)
		must(t, err)
		if !info.ModTime().Equal(want) {
			t.Errorf("%s has the time %v, want %v", name, info.ModTime(), want)
		}
	}
	if out := im.debugfs("stat var/run/epoch"); !strings.Contains(out, " 2107\n") {
		t.Errorf("debugfs reads another year:\n%s", out)
	}
}

func TestFragmentedSpaceGivesADeepTree(t *testing.T) {
	t.Parallel()
	im := mkfs(t, flavour{features: debian12 + ",^has_journal", options: "-b 1024 -i 1024"}, 2*mib, true)
	e := im.edit()
	name := func(i int) string { return fmt.Sprintf("d%d/%d", i/50, i) }
	for i := range 900 {
		im.write(e, name(i), "x")
	}
	for i := 0; i < 900; i += 2 {
		im.remove(e, name(i))
	}
	free, _ := e.Free()
	im.write(e, "large", noise(1, int(free)-20*1024))
	im.check(e)
	if out := im.debugfs("ex -n large"); !strings.Contains(out, " 0/ 2 ") {
		t.Errorf("want a tree of depth 2:\n%s", out)
	}
	im.remove(e, "large")
	im.check(e)
}

func TestIndexedDirectoryGainsALevel(t *testing.T) {
	t.Parallel()
	f := flavour{features: debian12, options: "-b 1024 -i 4096"}
	im := mkfs(t, f, 4*mib, false).populate(f)
	e := im.edit()
	for i := range 280 {
		im.write(e, fmt.Sprintf("usr/bin/%0250d", i), "")
	}
	im.check(e)
	if out := im.debugfs("htree usr/bin"); !strings.Contains(out, "Indirect levels: 1") {
		t.Errorf("want an index of two levels:\n%.400s", out)
	}
}
