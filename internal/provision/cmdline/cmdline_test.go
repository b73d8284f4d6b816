package cmdline

import (
	"bytes"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const flags = "cgroup_memory=1 cgroup_enable=memory"

func utf16(order unicode.Endianness, bom unicode.BOMPolicy, s string) string {
	out, _ := unicode.UTF16(order, bom).NewEncoder().String(s)
	return out
}

var addCases = []struct{ name, in, args, want string }{
	{"at the end", "root=/a rootwait resize\n", flags, "root=/a rootwait resize " + flags},
	{"ahead of quiet and init", "root=/a quiet init=/b", flags, "root=/a " + flags + " quiet init=/b"},
	{"ahead of Imager's tail", "root=/a systemd.run=/b", flags, "root=/a " + flags + " systemd.run=/b"},
	{"what follows -- is init's", "root=/a -- " + flags, flags, "root=/a " + flags + " -- " + flags},
	{"half there", "cgroup_enable=memory cgroup_enable=cpuset", flags,
		"cgroup_enable=memory cgroup_enable=cpuset cgroup_memory=1"},
	{"other spelling", `cgroup-memory=1 cgroup_enable="memory"`, flags, `cgroup-memory=1 cgroup_enable="memory"`},
	{"inside quotes is not there", `a="x  cgroup_memory=1 quiet"`, "cgroup_memory=1",
		`a="x  cgroup_memory=1 quiet" cgroup_memory=1`},
	{"a longer token is not it", "cgroup_memory=10", "cgroup_memory=1", "cgroup_memory=10 cgroup_memory=1"},
	{"disabled later", flags + " quiet cgroup_disable=io,memory", flags,
		flags + " quiet cgroup_disable=io,memory cgroup_enable=memory"},
	{"disabled earlier", "cgroup_disable=memory " + flags, flags, "cgroup_disable=memory " + flags},
	{"the user has the last word", "console=a console=b quiet", "console=a", "console=a console=b console=a quiet"},
	{"the user's order holds", "console=b", "console=a console=b", "console=b console=a console=b"},
	{"a repeat with a meaning", "ro", "hugepagesz=2M hugepages=4 hugepagesz=1G hugepages=4",
		"ro hugepagesz=2M hugepages=4 hugepagesz=1G hugepages=4"},
	{"stranded", "root=/a\n" + flags + " x=1\n", flags, "root=/a " + flags + " x=1"},
	{"comments and blank lines", "\n# root=/old\nroot=/a\n\n", flags, "root=/a " + flags},
	{"BOM and CRLF", "\ufeffroot=/a\u00a0ro\t\r\n", flags, "root=/a ro " + flags},
	{"UTF-16", utf16(unicode.LittleEndian, unicode.UseBOM, "root=/a\r\n"), flags, "root=/a " + flags},
	{"UTF-16 without a mark", utf16(unicode.BigEndian, unicode.IgnoreBOM, "root=/a\r\n"), flags, "root=/a " + flags},
	{"empty", "", flags + " " + flags, flags},
}

func TestAdd(t *testing.T) {
	for _, c := range addCases {
		got, err := Add([]byte(c.in), []string{c.args})
		if err != nil || string(got) != c.want+"\n" {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}

func TestAddRefuses(t *testing.T) {
	for _, c := range []struct {
		in, arg, want string
		status        int
	}{
		{"ro", "a\nb", "line break", 2},
		{"ro", `a="b`, "never closed", 2},
		{"ro", "--", "not a kernel parameter", 2},
		{"ro", "systemd.firstboot=no", "first-boot", 2},
		{"ro", "resize_it", "first-boot", 2},
		{"ro", flags + " cgroup_disable=memory", "contradicts", 2},
		{"ro", "a=" + strings.Repeat("x", 1800), "1792", 1},
		{"ro\na=\"b", "x", "line 2", 1},
		{"root=/a\nroot=/b", "x", "line 2 is a second command line", 1},
		{"\x7fELF\x00\x01", "x", "not a text file", 1},
	} {
		_, err := Add([]byte(c.in), []string{c.arg})
		if err == nil || !strings.Contains(err.Error(), c.want) || hint.Next(err) == "" ||
			hint.ExitCode(err) != c.status {
			t.Errorf("Add(%q, %.20q) = %v; want %q with a hint and status %d", c.in, c.arg, err, c.want, c.status)
		}
	}
}

func FuzzAdd(f *testing.F) {
	for _, c := range addCases {
		f.Add([]byte(c.in), c.args)
	}
	f.Fuzz(func(t *testing.T, content []byte, arg string) {
		args := []string{arg}
		once, err := Add(content, args)
		if err != nil {
			return
		}
		if bytes.ContainsAny(once[:len(once)-1], "\r\n\x00") {
			t.Fatalf("not one line: %q", once)
		}
		if twice, err := Add(once, args); err != nil || !bytes.Equal(once, twice) {
			t.Fatalf("%q became %q, %v", once, twice, err)
		}
		before, _ := Tokens(content)
		after, _ := Tokens(once)
		_, missing, _ := Replace(content, nil, args)
		at, _ := place(before, must(Split(args)))
		if !slices.Equal(after, slices.Insert(before, at, missing...)) {
			t.Fatalf("%q became %q", content, once)
		}
	})
}

func must(tokens []string, _ error) []string { return tokens }
