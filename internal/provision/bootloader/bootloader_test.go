package bootloader

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const (
	flags    = "cgroup_memory=1 cgroup_enable=memory"
	firmware = "/boot/firmware"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func options(t *testing.T, name string, args ...string) Options {
	board, err := boards.Lookup(name)
	check(t, err)
	return Options{Board: board, FATDir: firmware, Arch: board.Arch, Args: args}
}

// files makes a tree. A name without a leading slash is on the FAT partition.
func files(contents map[string]string) fstest.MapFS {
	tree := fstest.MapFS{}
	for name, content := range contents {
		if name[0] != '/' {
			name = firmware + "/" + name
		}
		tree[name[1:]] = &fstest.MapFile{Data: []byte(content), Mode: 0o644}
	}
	return tree
}

// build plans, and makes the changes in tree.
func build(t *testing.T, tree fstest.MapFS, o Options) Result {
	t.Helper()
	r, err := Plan(tree, o)
	check(t, err)
	apply(tree, r.Changes)
	return r
}

func TestEveryLayout(t *testing.T) {
	const usual = firmware + "/cmdline.txt"
	grub := []string{"/boot/grub/grub.cfg", grubDropIn}
	for layout, want := range map[fixture.Layout]struct {
		edited []string
		kernel string
	}{
		fixture.RaspiOSTrixie:   {[]string{usual}, "kernel8.img"},
		fixture.RaspiOSBookworm: {[]string{usual}, "kernel8.img"},
		fixture.RaspiOSArmhf:    {[]string{usual}, "kernel8.img"},
		fixture.RaspiOSBullseye: {[]string{"/boot/cmdline.txt"}, "kernel8.img"},
		fixture.RetroPie:        {[]string{"/boot/cmdline.txt"}, "kernel7l.img"},
		fixture.UbuntuPi2404:    {[]string{usual}, "vmlinuz"},
		fixture.UbuntuPi2604:    {[]string{firmware + "/current/cmdline.txt"}, "current/vmlinuz"},
		fixture.DebianPi:        {[]string{usual, debianExtra}, "vmlinuz-6.12.48+deb13-arm64"},
		fixture.DebianCloud:     {edited: grub},
		fixture.UbuntuCloud:     {edited: grub},
		fixture.DebianX86:       {edited: grub},
	} {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			image := fixture.Build(t, layout)
			f, err := os.OpenFile(image, os.O_RDWR, 0)
			check(t, err)
			defer f.Close()
			im, err := disk.Open(f)
			check(t, err)
			o := options(t, layout.Board(), "mine=1")
			o.FATDir, o.Arch = layout.FATDir(), layout.Arch()
			r, err := Plan(im.Tree(), o)
			check(t, err)
			check(t, im.Apply(t.Context(), r.Changes, time.Now()))

			dir := fixture.Extract(t, image)
			for _, file := range want.edited {
				content, _ := os.ReadFile(filepath.Join(dir, file))
				lines := max(1, strings.Count(string(content), "\tlinux\t"))
				if n := strings.Count(string(content), flags+" mine=1"); n != lines {
					t.Errorf("%s:\n%s", file, content)
				}
			}
			if listed := slices.Concat(r.Boot.CmdlineFiles, r.Boot.GrubFiles); len(r.Changes) != len(want.edited)+1 ||
				!slices.Equal(listed, want.edited[:1]) {
				t.Errorf("%d changes; the manifest lists %q", len(r.Changes), listed)
			}
			if (len(r.Warnings) > 0) != (o.FATDir == "/boot") { // bullseye has no kernel config
				t.Errorf("warnings: %q", r.Warnings)
			}
			if again, err := Plan(im.Tree(), o); err != nil || len(again.Changes) > 0 {
				t.Errorf("a second build would make %+v, %v", again.Changes, err)
			}
			if o.Board.Boot != boards.BootPi {
				return
			}
			config, err := readConfig(im.Tree(), o.FATDir, "config.txt")
			check(t, err)
			if got, _ := config.loaded(machines(o.Board)[0]); got != o.FATDir+"/"+want.kernel {
				t.Errorf("loads %q", got)
			}
		})
	}
}

func TestReachableFiles(t *testing.T) {
	for config, want := range map[string]string{
		"": "cmdline.txt",
		"\ufeffCMDLINE = a.txt # why\r\n#cmdline=b.txt":                "a.txt",
		"cmdline=a.txt\ncmdline=b.txt":                                 "b.txt",
		"[pi3]\ncmdline=a.txt\n[none]\n[pi4]\ncmdline=b.txt":           "cmdline.txt",
		"[pi3]\n[pi4]\ncmdline=a.txt\n[cm4]\ncmdline=b.txt":            "a.txt b.txt",
		"[0x12345678]\ncmdline=a.txt\n[pi3]\ncmdline=b.txt":            "cmdline.txt a.txt",
		"[gpio4=1]\ncmdline=a.txt\n[all]\ncmdline=b.txt":               "b.txt",
		"include none.txt\ninclude more.txt\ncmdline=a.txt":            "b.txt",
		"os_prefix=current/\n[tryboot]\nos_prefix=new/":                "current/cmdline.txt new/cmdline.txt",
		"os_prefix=current/\n[tryboot]\nos_prefix=later/":              "current/cmdline.txt cmdline.txt",
		"os_prefix=current/\ncmdline=/a.txt":                           "a.txt",
		"os_prefix=old-":                                               "cmdline.txt old-cmdline.txt",
		"cmdline=../../a.txt":                                          "a.txt",
		"cmdline=a.txt\ndtoverlay=" + strings.Repeat("x", 200) + "\n[": "a.txt",
	} {
		contents := map[string]string{"config.txt": config, "more.txt": "cmdline=b.txt\n[pi5]\n", "kernel8.img": "",
			"current/kernel8.img": "", "new/kernel8.img": ""}
		for _, name := range []string{"cmdline.txt", "a.txt", "b.txt", "old-cmdline.txt", "current/cmdline.txt",
			"new/cmdline.txt", "/boot/cmdline.txt"} {
			contents[name] = "root=/dev/x\n"
		}
		r := build(t, files(contents), options(t, "rpi4"))
		if got := strings.ReplaceAll(strings.Join(r.Boot.CmdlineFiles, " "), firmware+"/", ""); got != want {
			t.Errorf("%q leads to %s, want %s", config, got, want)
		}
	}
	tree := files(map[string]string{"config.txt": "", "tryboot.txt": "cmdline=try.txt", "cmdline.txt": "ro",
		"try.txt": "rw"})
	if build(t, tree, options(t, "rpi4")); string(tree["boot/firmware/try.txt"].Data) != "rw "+flags+"\n" {
		t.Error("the command line of tryboot.txt was not edited")
	}
}

func TestStockConfigs(t *testing.T) {
	for dir, want := range map[string]string{
		"raspios-trixie": "", "raspios-bookworm": "", "raspios-bullseye": "", "ubuntu-20.04-raspi": "",
		"ubuntu-24.04-raspi": "", "ubuntu-26.04-raspi": "current/",
	} {
		contents := map[string]string{want + "cmdline.txt": "ro", want + "vmlinuz": ""}
		stock := os.DirFS(labtest.Shared(t, "testdata/stock-files/"+dir))
		check(t, fs.WalkDir(stock, ".", func(name string, d fs.DirEntry, err error) error {
			if err == nil && !d.IsDir() {
				data, _ := fs.ReadFile(stock, name)
				contents[name] = string(data)
			}
			return err
		}))
		for _, board := range []string{"rpi3", "rpi4", "rpi5"} {
			r := build(t, files(contents), options(t, board))
			if !slices.Equal(r.Boot.CmdlineFiles, []string{firmware + "/" + want + "cmdline.txt"}) {
				t.Errorf("%s on %s: %q", dir, board, r.Boot.CmdlineFiles)
			}
		}
	}
}

func TestRebuildReplacesOnlyOurTokens(t *testing.T) {
	for board, file := range map[string]string{"rpi4": firmware + "/cmdline.txt", "x86": "/boot/grub/grub.cfg"} {
		tree := files(map[string]string{"config.txt": "", file: "linux /k vendor=1 console=a console=b quiet\n"})
		build(t, tree, options(t, board, "vendor=1", "console=a", "old=1"))
		tree[file[1:]].Data = []byte(strings.Replace(string(tree[file[1:]].Data), "quiet", "quiet by-hand", 1))
		r := build(t, tree, options(t, board, "new=1"))
		want := "linux /k vendor=1 console=a console=b " + flags + " new=1 quiet by-hand\n"
		if got := string(tree[file[1:]].Data); got != want {
			t.Errorf("%s: got %q, want %q", board, got, want)
		}
		if got := strings.Join(r.Boot.KernelArgs, " "); got != flags+" new=1" {
			t.Errorf("%s: the manifest has %s", board, got)
		}
	}
}

func TestSmallPages(t *testing.T) {
	const stock = "arm_64bit=1\n[none]\n"
	tree := files(map[string]string{"config.txt": stock, "cmdline.txt": "ro", "kernel8.img": "", "kernel_2712.img": ""})
	o := options(t, "rpi5")
	for _, want := range []string{"kernel8.img", "kernel8.img", "kernel_2712.img"} {
		o.SmallPages = want == "kernel8.img"
		build(t, tree, o)
		config := string(tree["boot/firmware/config.txt"].Data)
		read, err := readConfig(tree, firmware, "config.txt")
		check(t, err)
		if got, _ := read.loaded(machines(o.Board)[0]); got != firmware+"/"+want ||
			strings.Count(config, "kernel=") > 1 || !o.SmallPages && config != stock {
			t.Errorf("loads %s, with\n%s", got, config)
		}
	}
	ubuntu := files(map[string]string{"config.txt": "kernel=vmlinuz\n", "cmdline.txt": "ro", "vmlinuz": ""})
	o.SmallPages = true
	if r := build(t, ubuntu, o); string(ubuntu["boot/firmware/config.txt"].Data) != "kernel=vmlinuz\n" ||
		!strings.Contains(r.Warnings[0], "does nothing") {
		t.Errorf("Ubuntu: %+v", r)
	}
}

func TestRefusals(t *testing.T) {
	pi := map[string]string{"config.txt": "", "cmdline.txt": "ro", "kernel7.img": ""}
	with := func(name, content string) map[string]string {
		changed := maps.Clone(pi)
		changed[name] = content
		return changed
	}
	for _, c := range []struct {
		board, arch, want string
		base              map[string]string
	}{
		{"x86", "arm64", "is for a Raspberry Pi", pi},
		{"rpi4", "amd64", "is for a PC", map[string]string{"/boot/grub/grub.cfg": "linux /k"}},
		{"rpi4", "arm64", "has none", nil},
		{"x86", "amd64", "no grub.cfg", map[string]string{"/boot/loader/entries/a.conf": "linux /k"}},
		{"x86", "amd64", "no linux line", map[string]string{"/boot/grub2/grub.cfg": "blscfg"}},
		{"x86", "arm64", "programs are for arm64", map[string]string{"/boot/grub/grub.cfg": "linux /k"}},
		{"rpi4", "arm64", "/boot/firmware/gone.txt", with("config.txt", "cmdline=gone.txt")},
		{"rpi4", "arm64", "includes itself", with("config.txt", "include config.txt")},
		{"rpi4", "arm64", "cmdline.txt in the base: line 1", with("cmdline.txt", `a="`)},
		{"rpi3", "arm", "32-bit kernel", with("cmdline.txt", strings.Repeat("x", 760))},
	} {
		o := options(t, c.board)
		o.Arch = c.arch
		if _, err := Plan(files(c.base), o); err == nil || !strings.Contains(err.Error(), c.want) ||
			hint.Next(err) == "" {
			t.Errorf("got %v; want %q and a hint", err, c.want)
		}
	}
}

func TestKernelWarnings(t *testing.T) {
	const (
		cgroups = "CONFIG_MEMCG=y\nCONFIG_CPUSETS=y\n"
		modules = "a/overlay.ko.zst:\na/br_netfilter.ko: a/bridge.ko\na/veth.ko.xz:\na/nf_conntrack.ko:\n"
	)
	for _, c := range []struct{ config, loadable, builtIn, want string }{
		{cgroups, modules, "a/vxlan.ko\n", ""},
		{cgroups + "CONFIG_VXLAN=y", modules, "", ""},
		{cgroups + "CONFIG_VXLAN=m\n", modules, "", "kernel 6.1: lacks vxlan, which"},
		{"CONFIG_MEMCG_V1=y\n# CONFIG_MEMCG=y\nCONFIG_CPUSETS=y\n", modules, "a/vxlan.ko",
			"kernel 6.1: lacks the memory cgroup, which"},
		{"", modules, "a/vxlan.ko", "kernel 6.1: cannot check for the memory cgroup, the cpuset cgroup, which"},
	} {
		got := strings.Join(checkKernel(files(map[string]string{
			"/boot/config-6.1": c.config, "/lib/modules/6.1/modules.dep": c.loadable,
			"/lib/modules/6.1/modules.builtin": c.builtIn,
		})), "\n")
		if !strings.HasPrefix(got, c.want) || (got == "") != (c.want == "") || strings.Contains(got, "\n") {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
	if got := checkKernel(files(nil)); len(got) != 1 || !strings.Contains(got[0], "cannot check") {
		t.Errorf("no kernel: %q", got)
	}
}
