package disk

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

var now = time.Date(2025, 3, 4, 5, 6, 8, 0, time.UTC)

func apply(t *testing.T, im *Image, changes ...plan.Change) {
	t.Helper()
	check(t, im.Apply(t.Context(), changes, now))
	check(t, im.Verify(changes))
}

func payload(t *testing.T, path string, size int) (plan.Change, string) {
	content := strings.Repeat("seven!\n", size/7)
	source := filepath.Join(t.TempDir(), "payload")
	check(t, os.WriteFile(source, []byte(content), 0o644))
	return plan.Change{Op: plan.OpWrite, Path: path, Source: source, Mode: 0o755}, content
}

func TestEveryLayout(t *testing.T) {
	for _, layout := range fixture.Layouts {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			image := fixture.Build(t, layout)
			want := contents(t, os.DirFS(fixture.Extract(t, image)))
			im := open(t, image, os.O_RDWR)
			compare(t, contents(t, im.Tree()), want)
			if arch, err := im.Arch(); err != nil || arch != layout.Arch() || im.FATDir() != layout.FATDir() {
				t.Errorf("arch %s, %v; FAT at %s", arch, err, im.FATDir())
			}
			size, fat := im.size, layout.FATDir()[1:]
			apply(t, im,
				plan.Write("/lib/through-a-link", []byte("a"), ""),
				plan.Write("/boot/b", []byte("replaced below"), ""),
				plan.Write("/boot/b", []byte("b"), ""),
				plan.Symlink("/srv/fat", "/"+fat, ""),
				plan.Write("/srv/fat/new/c", []byte("c"), ""),
				plan.Write("/"+fat+"/gone", nil, ""),
				plan.Remove("/"+fat+"/gone", ""),
				plan.Remove("/etc/hosts", ""),
				plan.Write("/etc/hosts/d", []byte("d"), ""),
				plan.Remove("/never/there", ""),
				plan.Change{Op: plan.OpWrite, Path: "/etc/localtime", Data: []byte("e"), Mode: 0o600, UID: 5, GID: 6,
					ModTime: time.Unix(1e9, 0)},
				plan.Mkdir("/srv", 0o710, ""),
				plan.Mkdir("/"+fat, 0o755, ""),
			)
			for name, content := range map[string]string{
				"usr/lib/through-a-link": "a", "boot/b": "b", "srv": "dir", "srv/fat": "/" + fat, fat + "/new": "dir",
				fat + "/new/c": "c",
				"etc/hosts":    "dir", "etc/hosts/d": "d", "etc/localtime": "e",
			} {
				want[name] = content
			}
			fixture.Fsck(t, image)
			compare(t, contents(t, os.DirFS(fixture.Extract(t, image))), want)
			localtime := fixture.Inode{Mode: 0o600, UID: 5, GID: 6, ModTime: 1e9}
			if got := fixture.Stat(t, image, "/etc/localtime"); got != localtime {
				t.Errorf("/etc/localtime: %+v", got)
			}
			if im.size != size {
				t.Error("the image grew without need")
			}
		})
	}
}

// identity is all that growth must leave alone.
func identity(t *testing.T, im *Image) string {
	code := make([]byte, 446)
	_, err := im.file.ReadAt(code, 0)
	check(t, err)
	dump := tool(t, "", "sfdisk", "--dump", im.file.Name())
	return string(code) + regexp.MustCompile(`last-lba: \d+|size= *\d+`).ReplaceAllString(dump, "")
}

func digest(t *testing.T, im *Image) string {
	h := sha256.New()
	_, err := io.Copy(h, io.NewSectionReader(im.file, 0, im.size))
	check(t, err)
	return string(h.Sum(nil))
}

func TestGrowth(t *testing.T) {
	for layout, size := range map[fixture.Layout]int{
		fixture.UbuntuPi2404: 12 * mib, // its partition does not end on a block
		fixture.DebianCloud:  12 * mib,
		fixture.UbuntuCloud:  20 * mib,
	} {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			image := fixture.Build(t, layout, fixture.RootMiB(12))
			want := contents(t, os.DirFS(fixture.Extract(t, image)))
			im := open(t, image, os.O_RDWR)
			before, oldSize := identity(t, im), im.size
			big, content := payload(t, "/usr/local/bin/big", size)
			apply(t, im, plan.Write("/first", []byte("1"), ""), big)
			want["first"], want["usr/local/bin/big"] = "1", content

			fixture.Fsck(t, image)
			compare(t, contents(t, os.DirFS(fixture.Extract(t, image))), want)
			if after := identity(t, im); after != before {
				t.Errorf("growth changed\n%q\nto\n%q", before, after)
			}
			tail := make([]byte, mib)
			_, err := im.file.ReadAt(tail, oldSize-mib)
			check(t, err)
			if bytes.Contains(tail, []byte("EFI PART")) {
				t.Error("the old backup GPT is still there")
			}
			grown := im.size
			apply(t, im, big)
			if im.size != grown || grown > oldSize+int64(size)+16*mib {
				t.Errorf("%d bytes became %d, and %d with the same payload again", oldSize, grown, im.size)
			}
		})
	}
}

func TestGrowthForHeadroomAndInodes(t *testing.T) {
	image := fixture.Build(t, fixture.DebianCloud, fixture.RootMiB(12))
	im := open(t, image, os.O_RDWR)
	free, _ := im.root.ext4.Free()
	big, _ := payload(t, "/big", int(free)-mib/2)
	apply(t, im, big)
	if free, _ := im.root.ext4.Free(); free < 2*mib {
		t.Errorf("only %d bytes are left for the first boot", free)
	}
	fixture.Fsck(t, image)

	image = fixture.Build(t, fixture.UbuntuCloud, fixture.RootMiB(8))
	im = open(t, image, os.O_RDWR)
	_, inodes := im.root.ext4.Free()
	var links []plan.Change
	for i := range inodes + 1 {
		links = append(links, plan.Symlink(fmt.Sprintf("/srv/%d/%d", i%30, i), "target", ""))
	}
	apply(t, im, links...)
	fixture.Fsck(t, image)
}

func TestRootThatIsNotLast(t *testing.T) {
	image := fixture.Build(t, fixture.DebianCloud, fixture.RootMiB(12),
		fixture.File("/etc/fstab", "/dev/sda2 /var xfs"))
	check(t, os.Truncate(image, 40*mib))
	tool(t, "start=32MiB, size=4MiB", "sfdisk", "--no-reread", "--no-tell-kernel", "-N", "2", image)
	im := open(t, image, os.O_RDWR)
	big, _ := payload(t, "/big", 12*mib)
	for want, c := range map[string]plan.Change{
		"partition 2 lies behind it": big, "/var is on partition 2": plan.Write("/var/x", nil, ""),
	} {
		if err := im.Apply(t.Context(), []plan.Change{c}, now); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSameChangesGiveSameBytes(t *testing.T) {
	first := fixture.Build(t, fixture.DebianCloud, fixture.RootMiB(12))
	raw, err := os.ReadFile(first)
	check(t, err)
	check(t, os.WriteFile(first+"2", raw, 0o644))
	big, _ := payload(t, "/big", 10*mib)
	digests := map[string]bool{}
	for i, image := range []string{first, first + "2"} {
		t.Setenv("SOURCE_DATE_EPOCH", fmt.Sprint(1600000000+i*100000)) // go-diskfs's clock
		im := open(t, image, os.O_RDWR)
		apply(t, im, big, plan.Write("/boot/efi/new/file", []byte("x"), ""))
		digests[digest(t, im)] = true
	}
	if len(digests) != 1 {
		t.Error("the images differ")
	}
}

func TestRefusals(t *testing.T) {
	im := open(t, fixture.Build(t, fixture.DebianCloud, fixture.Link("/srv/esp", "/boot/efi")), os.O_RDWR)
	big, _ := payload(t, "/boot/efi/big", 17*mib)
	for want, c := range map[string]plan.Change{
		"it is secret":         plan.WriteSecret("/srv/esp/key", []byte("k"), ""),
		"no symlinks":          plan.Symlink("/boot/efi/link", "x", ""),
		"mount point":          plan.Remove("/boot/efi", ""),
		"not absolute":         plan.Write("etc/x", nil, ""),
		"no space left":        big,
		"not a regular file":   {Op: plan.OpWrite, Path: "/x", Source: t.TempDir()},
		"write /etc/passwd/x ": plan.Write("/etc/passwd/x", nil, ""),
	} {
		if err := im.Apply(t.Context(), []plan.Change{c}, now); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := im.Tree().Stat("boot/efi/key"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the secret: %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := im.Apply(ctx, []plan.Change{big}, now); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
}

func TestVerifySeesWhatWasNotApplied(t *testing.T) {
	im := open(t, fixture.Build(t, fixture.UbuntuPi2404), os.O_RDONLY)
	check(t, im.Verify([]plan.Change{plan.Write("/etc/hostname", []byte("ubuntu\n"), "")}))
	for _, c := range []plan.Change{
		plan.Write("/etc/hostname", []byte("UBUNTU\n"), ""),
		plan.Write("/etc/hostname", []byte("ubuntu"), ""),
		plan.WriteSecret("/etc/hostname", []byte("ubuntu\n"), ""),
		plan.Write("/boot/firmware/vmlinuz", []byte("KERNEL"), ""),
		plan.Write("/missing", nil, ""),
		plan.Symlink("/bin", "usr/sbin", ""),
		plan.Mkdir("/bin", 0o755, ""),
		plan.Remove("/etc/hostname", ""),
	} {
		if err := im.Verify([]plan.Change{c}); err == nil || !strings.Contains(err.Error(), c.Path) {
			t.Errorf("%s %s: %v", c.Op, c.Path, err)
		}
	}
}
