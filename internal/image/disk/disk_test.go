package disk

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/image/ext4"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openFile(t testing.TB, image string, flag int) *os.File {
	t.Helper()
	f, err := os.OpenFile(image, flag, 0)
	check(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func open(t *testing.T, image string, flag int) *Image {
	t.Helper()
	im, err := Open(openFile(t, image, flag))
	check(t, err)
	return im
}

func tool(t testing.TB, stdin, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, name), args...)
	cmd.Stdin = strings.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", name, args, err, out)
	}
	return string(out)
}

func patch(t *testing.T, image string, offset int64, data string) {
	t.Helper()
	_, err := openFile(t, image, os.O_WRONLY).WriteAt([]byte(data), offset)
	check(t, err)
}

// contents maps each name to a file's content, a symlink's target, or "dir".
func contents(t *testing.T, fsys fs.FS) map[string]string {
	t.Helper()
	all := map[string]string{}
	check(t, fs.WalkDir(fsys, ".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case d.IsDir():
			all[name] = "dir"
		case d.Type() == fs.ModeSymlink:
			all[name], err = fs.ReadLink(fsys, name)
		default:
			var data []byte
			data, err = fs.ReadFile(fsys, name)
			all[name] = string(data)
		}
		return err
	}))
	return all
}

func compare(t *testing.T, got, want map[string]string) {
	t.Helper()
	for name, content := range want {
		if other, ok := got[name]; !ok || other != content {
			t.Errorf("%s: got %.40q (present: %v), want %.40q", name, other, ok, content)
		}
	}
	for name := range got {
		if _, ok := want[name]; !ok {
			t.Errorf("%s should not be there", name)
		}
	}
}

func mounts(im *Image) string {
	var all []string
	for _, p := range im.Partitions() {
		all = append(all, fmt.Sprintf("%d:%s:%s:%s", p.Number, p.Type, p.Label, p.Mount))
	}
	return strings.Join(all, " ")
}

const ubuntuCloudMounts = "14:bios-boot:: 15:fat:UEFI:/boot/efi 16:ext4:BOOT:/boot 1:ext4:cloudimg-rootfs:/"

func TestTreeAcrossFilesystems(t *testing.T) {
	im := open(t, fixture.Build(t, fixture.UbuntuCloud,
		fixture.Link("/srv/esp", "/boot/efi/EFI"), fixture.Link("/boot/up", "../../etc"),
		fixture.Link("/opt/loop", "loop"),
		fixture.Link("/opt/parent", "../lib/../sbin")), os.O_RDONLY)
	if got := mounts(im); got != ubuntuCloudMounts || im.Table() != "gpt" {
		t.Errorf("%s: %s", im.Table(), got)
	}
	tree := im.Tree()
	for name, want := range map[string]string{
		"srv/esp/boot/bootx64.efi": "shim", "boot/up/hostname": "ubuntu\n", "opt/parent/update-grub": "#!/bin/sh\n",
	} {
		if got, err := tree.ReadFile(name); err != nil || string(got) != want {
			t.Errorf("%s: %q, %v", name, got, err)
		}
	}
	if _, err := tree.Stat("opt/loop"); err == nil {
		t.Error("a symlink loop resolved")
	}
	for _, name := range []string{"none", "boot/none/x", "boot/efi/none/x"} {
		if _, err := tree.Stat(name); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if info, err := tree.Stat("etc/shadow"); err != nil || *info.Sys().(*ext4.Stat) != (ext4.Stat{GID: 42}) {
		t.Errorf("etc/shadow: %v, %v", info, err)
	}
	boot, _ := fs.Sub(tree, "boot")
	check(t, fstest.TestFS(boot, "grub/grub.cfg", "efi/EFI/BOOT/BOOTX64.EFI"))
}

func TestMountPoints(t *testing.T) {
	const piAt = "1:fat:bootfs:%s 2:ext4:rootfs:/"
	for fstab, want := range map[string]string{
		"\ufeffPARTUUID=0A1B2C3D-01 /a vfat\r\n":       "/a",
		"#LABEL=bootfs /no vfat\nLABEL=\"bootfs\" /b/": "/b",
		`UUID=1234-abcd /c\040d vfat`:                  "/c d",
		"/dev/sdb1 /no vfat\n/dev/mmcblk0p1 /e vfat":   "/e",
		"/dev/disk/by-label/bootfs /lib/f vfat":        "/usr/lib/f",
		"PARTUUID=deadbeef-01 /no vfat":                "/boot/firmware",
	} {
		im := open(t, fixture.Build(t, fixture.RaspiOSTrixie, fixture.File("/etc/fstab", fstab)), os.O_RDONLY)
		if _, err := im.Tree().Stat(want[1:] + "/config.txt"); err != nil || mounts(im) != fmt.Sprintf(piAt, want) {
			t.Errorf("%q: %s, %v", fstab, mounts(im), err)
		}
	}
	for layout, want := range map[fixture.Layout]string{
		fixture.RaspiOSBullseye: fmt.Sprintf(piAt, "/boot"), fixture.UbuntuCloud: ubuntuCloudMounts,
	} {
		if got := mounts(open(t, fixture.Build(t, layout, fixture.Without("/etc/fstab")), os.O_RDONLY)); got != want {
			t.Errorf("%s without an fstab: %s", layout, got)
		}
	}
}

func TestOpenSaysWhatItFound(t *testing.T) {
	const rootAt = 38 * mib
	for want, spoil := range map[string]func(image string){
		`has partition 1, 34 MiB, fat labelled "bootfs"; partition 2, 32 MiB, btrfs`: func(image string) {
			patch(t, image, rootAt+0x438, "no")
			patch(t, image, rootAt+0x10040, "_BHRfS_M")
		},
		"cut short: partition 2": func(image string) { check(t, os.Truncate(image, rootAt+mib)) },
		"only 0 bytes":           func(image string) { check(t, os.Truncate(image, 0)) },
		"overlaps":               func(image string) { patch(t, image, 446+16+8, "\x00\x21\x00\x00") },
		"GPT header is damaged":  func(image string) { patch(t, image, 446+4, "\xee") },
		"read partition 1":       func(image string) { patch(t, image, 4*mib+36, "\x01\x00") },
		"bare ext4":              func(image string) { tool(t, "", "mkfs.ext4", "-qF", image) },
		`starts with "<!DOCTYPE`: func(image string) {
			check(t, os.WriteFile(image, bytes.Repeat([]byte("<!DOCTYPE html>"), 999), 0o644))
		},
	} {
		image := fixture.Build(t, fixture.RaspiOSTrixie)
		spoil(image)
		if _, err := Open(openFile(t, image, os.O_RDONLY)); err == nil || !strings.Contains(err.Error(), want) ||
			hint.Next(err) == "" {
			t.Errorf("got %v; want %q and a hint", err, want)
		}
	}
}

func TestArchOfAnotherMachine(t *testing.T) {
	riscv := fixture.ELF("arm64")
	riscv[18] = 243
	im := open(t,
		fixture.Build(t, fixture.DebianPi, fixture.File("/usr/lib/systemd/systemd", string(riscv))), os.O_RDONLY)
	if _, err := im.Arch(); err == nil || !strings.Contains(err.Error(), "RISCV") {
		t.Errorf("got %v", err)
	}
}

func TestUsedIsEnoughForADirtyCard(t *testing.T) {
	image := fixture.Build(t, fixture.DebianCloud, fixture.File("/srv/zeros", strings.Repeat("\x00", 1<<16)+"end"))
	im := open(t, image, os.O_RDONLY)
	used, err := im.Used()
	check(t, err)
	card, total := bytes.Repeat([]byte{0xa5}, int(im.size)), int64(0)
	for _, r := range used {
		_, err := im.file.ReadAt(card[r.Offset:r.Offset+r.Length], r.Offset)
		check(t, err)
		total += r.Length
	}
	// The table, the gap and the BIOS boot partition hold boot code.
	if used[0].Offset != 0 || used[0].Length < 4*mib || total > im.size/2 {
		t.Errorf("%d of %d bytes, starting with %v", total, im.size, used[0])
	}
	flashed := filepath.Join(t.TempDir(), "card.img")
	check(t, os.WriteFile(flashed, card, 0o644))
	fixture.Fsck(t, flashed)
	compare(t, contents(t, os.DirFS(fixture.Extract(t, flashed))), contents(t, im.Tree()))
}
