//go:build linux

package storage

import (
	"context"
	"os"
	"strconv"
	"strings"
	"testing"

	st "github.com/prole-image/prole-image/internal/node/storage/storagetest"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

var shopFormats = map[string][]string{
	"FAT": {"mkfs.vfat"}, "exFAT": {"mkfs.exfat"}, "NTFS": {"mkfs.ntfs", "-FQq"}, "ext4": {"mkfs.ext4", "-q"},
}

// shopDisk plugs in sda, with an empty filesystem on sda1.
func (n *node) shopDisk(format string) {
	n.AddDisk("sda", st.USB)
	n.Tool("sgdisk", "-n", "1::", n.dev("sda"))
	n.Tool(shopFormats[format][0], append(shopFormats[format][1:], n.dev(n.AddPartition("sda", 1)))...)
}

func (n *node) addStick(name string) {
	n.AddDisk(name, st.USB)
	n.Set(name, "removable", "1")
}

func TestADiskWithNoFilesIsBlank(t *testing.T) {
	t.Parallel()
	for format, mkfs := range shopFormats {
		t.Run(format, func(t *testing.T) {
			partitioned, whole := newPi(t), newPi(t)
			partitioned.shopDisk(format)
			whole.AddDisk("sda", st.USB)
			whole.Tool(mkfs[0], append(mkfs[1:], whole.dev("sda"))...)
			for _, n := range []*node{partitioned, whole} {
				if data := n.mustMount(); data != "/dev/sda" {
					t.Errorf("took %s", data)
				}
				if got := n.Tool("wipefs", "--noheadings", "--output", "TYPE", n.dev("sda")); got != "ext4" {
					t.Errorf("the disk's signatures are %q", got)
				}
			}
		})
	}
}

// blkid takes a partition's type from the kernel, which a made-up machine does not have.
func TestWindowsReservedPartitionIsEmpty(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.shopDisk("exFAT")
	n.AddPartition("sda", 2)
	n.mustRefuse(reason.DataDiskChoice, "exfat with no files, a partition of unknown contents")

	n.mgr = n.newManager()
	n.mgr.host.Run = func(ctx context.Context, name string, args ...string) ([]byte, error) {
		if name == "blkid" && strings.HasSuffix(args[len(args)-1], "sda2") {
			return []byte("ID_PART_ENTRY_TYPE=" + reservedType + "\n"), nil
		}
		return n.Run(ctx, name, args...)
	}
	n.mustMount()
}

func TestOneFileKeepsADiskAsItIsUntilItIsClaimed(t *testing.T) {
	t.Parallel()
	for format, put := range map[string]func(n *node, file string){
		"FAT":  func(n *node, file string) { n.Tool("mcopy", "-i", n.dev("sda1"), file, "::Thesis.txt") },
		"NTFS": func(n *node, file string) { n.Tool("ntfscp", n.dev("sda1"), file, "Thesis.txt") },
		"ext4": func(n *node, file string) {
			n.Tool("debugfs", "-w", "-R",
				"write "+file+" Thesis.txt", n.dev("sda1"))
		},
	} {
		t.Run(format, func(t *testing.T) {
			n := newPi(t)
			n.shopDisk(format)
			// It was blank when the node first looked, and got its file while the disks were settling.
			_, err := n.mgr.Mount(t.Context())
			wantCode(t, err, reason.DataDiskSettling)
			n.Write("/tmp/thesis", strings.Repeat("x", 2500))
			put(n, n.Path("/tmp/thesis"))
			sums := [2]uint32{n.checksum("sda"), n.checksum("sda1")}
			n.Clock = n.Clock.Add(settleTime)

			n.mustRefuse(reason.DataDiskChoice, "with 1 file, 2.5 kB: Thesis.txt")
			n.reboot()
			n.mustRefuse(reason.DataDiskChoice)
			n.listed("sda")
			if sums != [2]uint32{n.checksum("sda"), n.checksum("sda1")} {
				t.Error("the disk has changed")
			}
			check(t, n.claim("sda"))
			n.mustMount()
		})
	}
}

func TestAnEmptyDiskThatIsSpokenForIsNotBlank(t *testing.T) {
	t.Parallel()
	fstab := func(device string) func(*node) {
		return func(n *node) {
			n.Write("/etc/fstab",
				strings.ReplaceAll(device, "$", n.UUID("sda1"))+" /mnt/my\\040disk auto nofail 0 0\r\n")
		}
	}
	const named = "/etc/fstab names it for /mnt/my disk"
	for name, c := range map[string]struct {
		setUp  func(*node)
		code   reason.Code
		detail string
	}{
		"fstab, by UUID": {fstab(`UUID="$"`), reason.DataDiskChoice, named},
		"fstab, by name": {fstab("/dev/sda1"), reason.DataDiskChoice, named},
		"a mount unit": {func(n *node) {
			n.Write("/etc/systemd/system/srv-media.mount", "[Mount]\nWhat=/dev/sda1\nWhere=/srv/media\n")
		}, reason.DataDiskChoice, "names it for /srv/media"},
		"an fstab that cannot be read": {func(n *node) {
			check(n.t, os.MkdirAll(n.Path("/etc/fstab"), 0o755))
		}, reason.DataDiskChoice, "fstab may name it"},
		"storage.mounts": {func(n *node) {
			n.configure(config.Storage{Mounts: []config.Mount{{Path: "/mnt", Device: "UUID=" + n.UUID("sda1")}}})
		}, reason.DataOnSD, "no other disk"},
		"mounted": {func(n *node) { n.MountDevice("/media/x", "sda1") }, reason.DataOnSD, "no other disk"},
		"beside swap": {func(n *node) {
			n.Tool("mkswap", n.dev(n.AddPartition("sda", 2)))
		}, reason.DataDiskChoice, "vfat with no files, swap"},
		"beside a deleted partition": {func(n *node) {
			n.Set("sda1", "start", "2048")
			n.Set("sda1", "size", strconv.Itoa(31<<20/512))
			n.poke(32<<20+1080, []byte{0x53, 0xef})
		}, reason.DataDiskChoice, "data outside any partition"},
		"cut short": {func(n *node) {
			check(n.t, os.Truncate(n.dev("sda1"), 4096))
		}, reason.DataDiskChoice, "whose files are not known, as it is damaged"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newPi(t)
			n.shopDisk("FAT")
			c.setUp(n)
			n.mustRefuse(c.code, c.detail)
		})
	}
}

func TestAllowSDTakesTheBestMedium(t *testing.T) {
	t.Parallel()
	for want, plug := range map[string]func(*node){
		"/dev/sda":       func(n *node) { n.shopDisk("NTFS"); n.addStick("sdb"); n.addStick("sdc") },
		"/dev/sdb":       func(n *node) { n.AddDisk("sda", st.USB); n.mkfs("sda", "photos"); n.addStick("sdb") },
		"/dev/mmcblk0p2": func(n *node) { n.addStick("sdb"); n.mkfs("sdb", "photos") },
	} {
		n := newPi(t)
		n.configure(config.Storage{AllowSD: true})
		plug(n)
		if got := n.mustMount(); got != want {
			t.Errorf("took %s, want %s", got, want)
		}
	}
	n := newPi(t)
	n.configure(config.Storage{AllowSD: true})
	n.addStick("sda")
	n.addStick("sdb")
	n.mustRefuse(reason.DataDiskChoice, "sda", "sdb")
}

func TestAClaimedStickIsAcceptedAndNothingElse(t *testing.T) {
	t.Parallel()
	n := newPi(t)
	n.addStick("sda")
	n.mustRefuse(reason.DataOnRemovable, "sda")
	if shown := n.listed("sda"); shown.Refusal != "" || !strings.Contains(shown.Caution, "wears it out") {
		t.Errorf("shown as %+v", shown)
	}
	check(t, n.claim("sda"))
	n.mustMount()
	n.Write(nodeFile, "pi1")

	reflashed := newPi(t)
	reflashed.Plug("sda", st.USB, n.takeOut())
	reflashed.Set("sda", "removable", "1")
	reflashed.mustMount()
	reflashed.wantFile(nodeFile, "pi1")

	reflashed.addStick("sdb")
	reflashed.MountDevice(datastoreDir, "sdb")
	wantCode(t, reflashed.guard(), reason.DataOnRemovable, "sdb")
}
