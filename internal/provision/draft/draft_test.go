package draft

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/shared/plan"
)

func link(target string) *fstest.MapFile {
	return &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

func sample() *Draft {
	return New(fstest.MapFS{
		"lib":          link("usr/lib"),
		"abs":          link("/usr/../usr/lib"),
		"loop":         link("loop"),
		"usr/lib/old":  {Data: []byte("old")},
		"etc/dir/file": {Data: []byte("file")},
	})
}

func summary(d *Draft) []string {
	var lines []string
	for _, c := range d.Changes() {
		lines = append(lines, fmt.Sprint(c.Op, " ", c.Path))
	}
	return lines
}

func TestNetChanges(t *testing.T) {
	for name, tc := range map[string]struct {
		apply []plan.Change
		want  []string
	}{
		"symlinked parents resolve": {
			[]plan.Change{plan.Write("/lib/a/b", nil, ""), plan.Write("/abs/a/b", nil, "")},
			[]string{"mkdir /usr/lib/a", "write /usr/lib/a/b"},
		},
		"what never reaches the base is dropped": {
			[]plan.Change{plan.Write("/new", nil, ""), plan.Remove("/new", ""), plan.Remove("/no/such", "")},
			nil,
		},
		"a directory gives way to a file": {
			[]plan.Change{plan.Remove("/etc/dir/file", ""), plan.Write("/etc/dir", nil, "")},
			[]string{"remove /etc/dir/file", "remove /etc/dir", "write /etc/dir"},
		},
		"a directory hides what the symlink led to": {
			[]plan.Change{plan.Mkdir("/lib", 0o755, ""), plan.Remove("/lib/old", "")},
			[]string{"mkdir /lib"},
		},
	} {
		d := sample()
		if err := d.Apply(tc.apply...); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		if got := summary(d); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestReadsSeePendingChanges(t *testing.T) {
	d := sample()
	err := d.Apply(plan.Write("/lib/new", []byte("new"), ""), plan.Remove("/lib/old", ""),
		plan.Symlink("/etc/l", "../lib/new", ""))
	if err != nil {
		t.Fatal(err)
	}
	if data, err := d.ReadFile("etc/l"); string(data) != "new" {
		t.Errorf("read through a new symlink: %q, %v", data, err)
	}
	if _, err := d.Stat("usr/lib/old"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("stat of a removed file: %v", err)
	}
	if names, err := fs.Glob(d, "lib/*"); !slices.Equal(names, []string{"lib/new"}) {
		t.Errorf("listing is %q, %v", names, err)
	}
}

func TestImpossibleChangesAreRefused(t *testing.T) {
	for p, want := range map[string]string{
		"/etc/dir": "holds files", "/usr/lib/old/x": "not a directory", "/loop/x": "symbolic links",
	} {
		if err := sample().Apply(plan.Write(p, nil, "")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("write %s: %v, want %q", p, err, want)
		}
	}
}

func TestReadTextAsEditorsSaveIt(t *testing.T) {
	for _, saved := range []string{"a\nb\n", "a\r\nb\r\n", "a\rb\r", "\xef\xbb\xbfa\nb\n",
		"\xff\xfea\x00\n\x00b\x00\n\x00"} {
		if got, err := ReadText(fstest.MapFS{"f": {Data: []byte(saved)}}, "/f"); got != "a\nb\n" {
			t.Errorf("%q reads as %q, %v", saved, got, err)
		}
	}
	if _, err := ReadText(fstest.MapFS{"f": {Data: []byte("a\x00b")}}, "/f"); err == nil {
		t.Error("a binary file was read as text")
	}
}
