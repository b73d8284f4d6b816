package bootloader

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

func TestConfigTxtReachesEveryModel(t *testing.T) {
	for _, stock := range []string{
		"", "[all]\n", "[cm4]\notg_mode=1", "[none]\n", "\ufeff[pi3]\r\n[gpio4=1]\r\n", "include more.txt\n",
	} {
		for _, board := range []string{"rpi3", "rpi4", "rpi5"} {
			tree := files(map[string]string{"config.txt": stock, "more.txt": "[tryboot]\n", "cmdline.txt": "ro"})
			o := options(t, board)
			o.ConfigTxt = []string{"old=1"}
			build(t, tree, o)
			o.ConfigTxt = []string{"dtparam=pciex1", "[pi0]", "zero=1"}
			build(t, tree, o)
			if again := build(t, tree, o); len(again.Changes) > 0 {
				t.Errorf("%q: a second plan changes %v", stock, again.Changes)
			}
			tree["boot/firmware/config.txt"].Data = append(tree["boot/firmware/config.txt"].Data, "later=1\n"...)
			c, err := readConfig(tree, firmware, "config.txt")
			check(t, err)
			for _, m := range machines(o.Board) {
				for key, want := range map[string]string{"dtparam": "pciex1", "later": "1", "old": "", "zero": ""} {
					if got := c.value(m, key, ""); got != want {
						t.Errorf("%q on %v: %s is %q, want %q", stock, m, key, got, want)
					}
				}
			}
		}
	}
}

func TestConfigTxtSurvivesDebiansHookAndGoesAgain(t *testing.T) {
	const generated = "kernel=vmlinuz\n"
	for _, own := range []string{"", "gpu_mem=16\n"} {
		tree := files(map[string]string{"config.txt": generated + own, "cmdline.txt": "ro", debianHook: debianExtra})
		if own != "" {
			tree[debianCustom[1:]] = files(map[string]string{"/x": own})["x"]
		}
		o := options(t, "rpi4")
		o.ConfigTxt = []string{"dtparam=pciex1"}
		build(t, tree, o)
		updated := generated + string(tree[debianCustom[1:]].Data)
		if !strings.Contains(updated, "\ndtparam=pciex1\n") ||
			updated != string(tree["boot/firmware/config.txt"].Data) {
			t.Errorf("a kernel update writes\n%s", updated)
		}
		build(t, tree, options(t, "rpi4"))
		custom, _ := tree.ReadFile(debianCustom[1:])
		if config := string(tree["boot/firmware/config.txt"].Data); config != generated+own || string(custom) != own {
			t.Errorf("without config-txt there is still %q and %q", config, custom)
		}
	}
}

func TestConfigTxtIsSkippedOnAPC(t *testing.T) {
	o := options(t, "x86")
	o.ConfigTxt = []string{"dtparam=pciex1"}
	for _, c := range build(t, files(map[string]string{"/boot/grub/grub.cfg": "linux /k"}), o).Changes {
		if strings.Contains(string(c.Data), "pciex1") {
			t.Errorf("%s has the line", c.Path)
		}
	}
}

func TestFilesDoNotReplaceBootFiles(t *testing.T) {
	tree := files(map[string]string{"config.txt": "cmdline=line.txt", "line.txt": "ro"})
	for _, c := range []struct{ board, file, want string }{
		{"rpi4", "/boot/firmware/config.txt", "config-txt"},
		{"rpi4", "/boot/firmware/CONFIG.TXT", "config-txt"},
		{"rpi4", "/boot/config.txt", "config-txt"},
		{"x86", "/boot/firmware/config.txt", "config-txt"},
		{"rpi4", debianCustom, "config-txt"},
		{"rpi4", "/boot/firmware/Line.txt", "kernel-args"},
		{"x86", "/boot/firmware/current/cmdline.txt", "kernel-args"},
		{"x86", "/boot/grub/grub.cfg", "kernel-args"},
		{"x86", grubDropIn, "kernel-args"},
		{"rpi4", "/boot/firmware/overlays/mine.dtbo", ""},
		{"rpi4", "/etc/app/config.txt", ""},
	} {
		err := CheckReplace(tree, options(t, c.board).Board, firmware, c.file)
		if (err == nil) != (c.want == "") || !strings.Contains(hint.Next(err), c.want) {
			t.Errorf("%s on %s: %v; %s", c.file, c.board, err, hint.Next(err))
		}
	}
}

// Whatever a base's config.txt says, our lines are in force on the board, and a second plan changes nothing.
func FuzzConfigTxt(f *testing.F) {
	f.Add("[pi4]\nos_prefix=new/\ninclude more.txt # here\n[all]\ncmdline=cmdline.txt\n[none]")
	f.Fuzz(func(t *testing.T, stock string) {
		tree := files(map[string]string{"config.txt": stock, "more.txt": "[tryboot]\n", "cmdline.txt": "ro"})
		o := options(t, "rpi4")
		o.ConfigTxt = []string{"dtparam=pciex1"}
		first, err := Plan(tree, o)
		if err != nil {
			return
		}
		apply(tree, first.Changes)
		if again := build(t, tree, o); len(again.Changes) > 0 {
			t.Errorf("a second plan changes %v", again.Changes)
		}
		c, err := readConfig(tree, firmware, "config.txt")
		check(t, err)
		if got := c.value(machines(o.Board)[0], "dtparam", ""); got != "pciex1" {
			t.Errorf("dtparam is %q in %q", got, tree["boot/firmware/config.txt"].Data)
		}
	})
}
