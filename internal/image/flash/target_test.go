//go:build linux

package flash

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/image/flash/flashtest"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// attempt goes as far as it is let, so that a missing refusal shows on the target too.
func attempt(t *testing.T, sys system, image *Image, devices ...string) error {
	t.Helper()
	targets, refusals := openTargets(t.Context(), sys, image, devices, false)
	Write(t.Context(), image, targets, Options{})
	for _, target := range targets {
		must(t, target.Close())
	}
	return errors.Join(refusals...)
}

func link(t *testing.T, create func(to, path string) error, to string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "link")
	must(t, create(to, path))
	return path
}

func hold(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, flags, 0)
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// mount is read-only, so that the card stays as it is.
func mount(t *testing.T, device string) {
	t.Helper()
	dir := t.TempDir()
	must(t, unix.Mount(device, dir, "ext4", unix.MS_RDONLY, "noload"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, 0)) })
}

// partitioned attaches a card that has two partitions, and returns its device.
func partitioned(t *testing.T, card string) string {
	t.Helper()
	loop := flashtest.Loop(t, card, "--partscan")
	flashtest.Run(t, "partx", "--update", loop) // for a kernel that reads no tables itself
	return loop
}

func TestOperateFlashRefusalsLeaveTheTargetUnchanged(t *testing.T) {
	raw := newImage(t, fixture.RaspiOSTrixie)
	image := openImage(t, raw)
	for _, tc := range []struct {
		name, want string
		// devices returns what the user types, given a card that holds an older image.
		devices func(t *testing.T, card string) []string
	}{
		{"mounted", "is mounted at", func(t *testing.T, card string) []string {
			loop := partitioned(t, card)
			mount(t, loop+"p2")
			return []string{loop}
		}},
		{"claimed", "is busy", func(t *testing.T, card string) []string {
			loop := partitioned(t, card)
			hold(t, loop+"p1", os.O_RDONLY|os.O_EXCL)
			return []string{loop}
		}},
		{"below a loop device", "is attached to it", func(t *testing.T, card string) []string {
			loop := partitioned(t, card)
			flashtest.Loop(t, loop+"p2")
			return []string{loop}
		}},
		{"a file behind a loop device", "is attached to it", func(t *testing.T, card string) []string {
			flashtest.Loop(t, card)
			return []string{card}
		}},
		{"a file that a VM has locked", "is busy", func(t *testing.T, card string) []string {
			must(t, unix.FcntlFlock(hold(t, card, os.O_RDWR).Fd(), unix.F_OFD_SETLK,
				&unix.Flock_t{Type: unix.F_RDLCK, Start: 100, Len: 1}))
			return []string{card}
		}},
		{"a file that is being flashed", "is busy", func(t *testing.T, card string) []string {
			openAll(t, image, card)
			return []string{card}
		}},
		{"a partition", "is a partition", func(t *testing.T, card string) []string {
			return []string{link(t, os.Symlink, partitioned(t, card)+"p2")}
		}},
		{"a small device", "too small", func(t *testing.T, card string) []string {
			return []string{flashtest.Loop(t, card, "--sizelimit", "64M")}
		}},
		{"a small file", "too small", func(t *testing.T, card string) []string {
			must(t, os.Truncate(card, image.Size-1))
			return []string{card}
		}},
		{"write-protected", "lock switch", func(t *testing.T, card string) []string {
			return []string{flashtest.Loop(t, card, "--read-only")}
		}},
		{"large sectors", "sectors of 4096 bytes", func(t *testing.T, card string) []string {
			return []string{flashtest.Loop(t, card, "--sector-size", "4096")}
		}},
		{"the image", "the image itself", func(*testing.T, string) []string { return []string{raw} }},
		{"the image by a link", "the image itself", func(t *testing.T, _ string) []string {
			return []string{link(t, os.Link, raw)}
		}},
		{"the image by a loop device", "the image itself", func(t *testing.T, _ string) []string {
			return []string{flashtest.Loop(t, raw)}
		}},
		{"twice", "the same disk", func(t *testing.T, card string) []string {
			return []string{card, link(t, os.Symlink, card)}
		}},
		{"twice by loop devices", "the same disk", func(t *testing.T, card string) []string {
			return []string{flashtest.Loop(t, card), flashtest.Loop(t, card)}
		}},
		{"beside a directory", "neither a disk", func(t *testing.T, card string) []string {
			return []string{card, t.TempDir()}
		}},
		{"beside a pipe", "neither a disk", func(t *testing.T, card string) []string {
			must(t, unix.Mkfifo(card+".pipe", 0o600))
			return []string{card + ".pipe", card}
		}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			card := fixture.Build(t, fixture.RaspiOSBullseye)
			must(t, os.Truncate(card, cardSize))
			devices := tc.devices(t, card)
			defer flashtest.Guard(t, card)()
			defer flashtest.Guard(t, raw)()
			wantError(t, attempt(t, thisSystem(), image, devices...), tc.want)
		})
	}
}

func TestOperateFlashRefusesTheSystemDisk(t *testing.T) {
	image, card := openImage(t, newImage(t, fixture.RaspiOSTrixie)), flashtest.Noise(t, cardSize)
	loop := flashtest.Loop(t, card)
	number := strings.TrimSpace(string(content(t, "/sys/block/"+filepath.Base(loop)+"/dev")))
	// A computer that runs from the test's own loop device.
	computer := newComputer(t)
	computer.disk("virtual", filepath.Base(loop), number, cardSize)
	computer.mount(number, "/", "/dev/root")
	defer flashtest.Guard(t, card)()
	wantError(t, attempt(t, computer.sysfs, image, loop), "system disk", "it holds /")

	// One that says nothing of it.
	wantError(t, attempt(t, newComputer(t).sysfs, image, loop), "cannot tell")
}

func TestOperateFlashNeverCreatesAFile(t *testing.T) {
	image, lost := openImage(t, newImage(t, fixture.RaspiOSTrixie)), filepath.Join(t.TempDir(), "sdx")
	for _, path := range []string{lost, link(t, os.Symlink, lost)} {
		wantError(t, attempt(t, thisSystem(), image, path), "does not exist", "lists the removable disks")
	}
	if _, err := os.Lstat(lost); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s: %v", lost, err)
	}
}

func TestOperateFlashErasesANodeOnlyWhenTold(t *testing.T) {
	image := openImage(t, newImage(t, fixture.RaspiOSTrixie))
	formatted := func(options ...string) string {
		card := flashtest.Noise(t, cardSize)
		flashtest.Run(t, "mkfs.ext4", append(options, "-qF", card, "127M")...)
		return card
	}
	signed := func(signature string, at int64) string {
		card := flashtest.Noise(t, cardSize)
		writeAt(t, card, []byte(signature), at)
		return card
	}
	marked := t.TempDir()
	marker := filepath.Join(marked, strings.TrimPrefix(paths.DataMarker, paths.DataMount))
	must(t, os.MkdirAll(filepath.Dir(marker), 0o755))
	must(t, os.WriteFile(marker, []byte("{}"), 0o644))

	for name, tc := range map[string]struct{ card, want string }{
		"formatted by a node":    {formatted("-L", "prole-0123456789"), "is a node's data disk"},
		"with unknown features":  {formatted("-L", "prole-0123456789", "-O", "inline_data"), "is a node's data disk"},
		"named by the config":    {formatted("-L", "mine", "-d", marked), "is a node's data disk"},
		"last mounted by a node": {formatted("-M", paths.DataMount), "is a node's data disk"},
		"xfs":                    {signed("XFSB", 0), "If that is a node's data disk"},
		"btrfs":                  {signed("_BHRfS_M", 0x10040), "If that is a node's data disk"},
		"LVM":                    {signed("LVM2 001", 0x218), "If that is a node's data disk"},
		"LUKS":                   {signed("LUKS\xba\xbe", 0), "If that is a node's data disk"},
		"a partition": {fixture.Build(t, fixture.DebianX86, fixture.RootMiB(64),
			fixture.File("/prole/disk.json", "{}")), "is a node's data disk"},
		"root": {fixture.Build(t, fixture.DebianX86, fixture.RootMiB(64),
			fixture.File(paths.DataMarker, "{}")), "a reflash erases the node"},
	} {
		t.Run(name, func(t *testing.T) {
			unchanged := flashtest.Guard(t, tc.card)
			wantError(t, attempt(t, thisSystem(), image, tc.card), tc.want, "--erase-data")
			unchanged()
			targets, refusals := OpenTargets(t.Context(), image, []string{tc.card}, true)
			must(t, errors.Join(refusals...))
			defer targets[0].Close()
			must(t, Write(t.Context(), image, targets, Options{})[0])
			wantFlashed(t, tc.card)
		})
	}

	// The card of a node that has a data disk is disposable.
	card := fixture.Build(t, fixture.DebianX86, fixture.RootMiB(64), fixture.File(paths.BootDiskDir+"/card.json", "{}"))
	must(t, attempt(t, thisSystem(), image, card, formatted("-L", "prole-photos")))
}

func TestACardSwappedDuringTheQuestionIsLeftAlone(t *testing.T) {
	image, card := openImage(t, newImage(t, fixture.RaspiOSTrixie)), flashtest.Noise(t, cardSize)
	targets := openAll(t, image, card)
	writeAt(t, card, []byte("another card"), 440)
	defer flashtest.Guard(t, card)()
	wantError(t, Write(t.Context(), image, targets, Options{})[0], "left alone")
}
