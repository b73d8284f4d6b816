package cmdline

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
)

// script has an @ wherever arguments belong.
const script = `# it's not a linux line
set linux_gfx_mode=keep
menuentry 'GNU/Linux; the "usual"' --class gnu-linux {
	echo 'linux is loading'
	linux	/boot/vmlinuz root=UUID=1 ro@  quiet ${vt_handoff} # why
	if [ x = y ]; then linuxefi /vmlinuz@; else linux16 /vmlinuz a="b c" \
		ro@ -- single; fi
	linux /boot/memtest86+x64.bin
}
menuentry short { linux /vmlinuz ro@ }
`

func TestGRUB(t *testing.T) {
	args := []string{"cgroup_enable=memory", "ds=nocloud;s=$x", `dyndbg="file a.c +p"`}
	stock := strings.ReplaceAll(script, "@", "")
	want := strings.ReplaceAll(script, "@", ` cgroup_enable=memory 'ds=nocloud;s=$x' 'dyndbg=file a.c +p'`)
	for _, in := range []string{stock, want, "\ufeff" + strings.ReplaceAll(stock, "\n", "\r\n")} {
		if got, err := AddGRUB([]byte(in), args); err != nil || string(got) != want {
			t.Errorf("got %v\n%s", err, got)
		}
	}
	if got, _, err := ReplaceGRUB([]byte(want), args, nil); err != nil || string(got) != stock {
		t.Errorf("removal left %v\n%s", err, got)
	}
	if _, got, _ := ReplaceGRUB([]byte(stock), nil, []string{"quiet", "new"}); !slices.Equal(got, []string{"new"}) {
		t.Errorf("missing everywhere: %q", got)
	}
}

func TestGRUBRefuses(t *testing.T) {
	if _, err := AddGRUB([]byte("configfile $prefix/grub.cfg\n"), []string{"a"}); !errors.Is(err, ErrNoLinuxLine) {
		t.Errorf("stub: %v", err)
	}
	if _, err := AddGRUB([]byte("\nlinux /a 'b\n"), []string{"a"}); err == nil ||
		!strings.Contains(err.Error(), "line 2") {
		t.Errorf("open quote: %v", err)
	}
	if _, err := AddGRUB([]byte("linux /a\n"), []string{"a='b'"}); err == nil {
		t.Error("a single quote was accepted")
	}
}

func FuzzAddGRUB(f *testing.F) {
	f.Add([]byte(script), flags)
	f.Add([]byte("linux /a console=a console=b\n"), `console=a b="c;d e"`)
	f.Fuzz(func(t *testing.T, content []byte, arg string) {
		args := []string{arg}
		once, err := AddGRUB(content, args)
		if err != nil {
			return
		}
		if twice, err := AddGRUB(once, args); err != nil || !bytes.Equal(once, twice) {
			t.Fatalf("%q became %q, %v", once, twice, err)
		}
		text, _ := Text(content)
		before, _ := commands(text)
		if after, _ := commands(string(once)); len(after) != len(before) {
			t.Fatalf("%q added a command to %q", arg, content)
		}
	})
}
