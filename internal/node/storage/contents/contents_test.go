//go:build linux

package contents

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/node/program"
)

// image is a filesystem in a file, made and filled by other people's tools.
type image struct {
	t            testing.TB
	file, fsType string
}

var makers = map[string][]string{
	"FAT12":                 {"vfat", "mkfs.vfat", "-F", "12", "-s", "64", "-n", "STICK"},
	"FAT16":                 {"vfat", "mkfs.vfat", "-F", "16"},
	"FAT32":                 {"vfat", "mkfs.vfat", "-F", "32", "-s", "1", "-n", "STICK"},
	"exFAT":                 {"exfat", "mkfs.exfat", "-L", "T7"},
	"exFAT, large clusters": {"exfat", "mkfs.exfat", "-c", "128K"},
	"NTFS":                  {"ntfs", "mkfs.ntfs", "-FQq", "-L", "Expansion"},
	"NTFS, small clusters":  {"ntfs", "mkfs.ntfs", "-FQq", "-c", "512"},
	"NTFS, 4K sectors":      {"ntfs", "mkfs.ntfs", "-FQq", "-s", "4096", "-c", "131072"},
	"ext4":                  {"ext4", "mkfs.ext4", "-q"},
	"ext4, more features":   {"ext4", "mkfs.ext4", "-q", "-O", "quota,project,inline_data,orphan_file"},
	"ext2":                  {"ext2", "mkfs.ext2", "-q"},
}

func newImage(t testing.TB, kind string) image {
	m := image{t, filepath.Join(t.TempDir(), "disk"), makers[kind][0]}
	m.must(errors.Join(os.WriteFile(m.file, nil, 0o600), os.Truncate(m.file, 40<<20)))
	m.tool(makers[kind][1], append(slices.Clone(makers[kind][2:]), m.file)...)
	return m
}

func (m image) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func (m image) tool(name string, args ...string) string {
	m.t.Helper()
	cmd := exec.Command(labtest.Tool(m.t, name), args...)
	cmd.Env = append(os.Environ(), "LC_ALL=C.UTF-8", "MTOOLS_SKIP_CHECK=1")
	out, err := cmd.CombinedOutput()
	if err != nil {
		m.t.Fatalf("%s %q: %v: %s", name, args, err, out)
	}
	return strings.TrimSpace(string(out))
}

// fill adds files of 1000 bytes each, and directories where a name ends in a slash.
func (m image) fill(names ...string) {
	tree, script := m.t.TempDir(), ""
	for _, name := range names {
		m.must(os.MkdirAll(filepath.Join(tree, path.Dir(name)), 0o755))
		if !strings.HasSuffix(name, "/") {
			m.must(os.WriteFile(filepath.Join(tree, name), bytes.Repeat([]byte("x"), 1000), 0o644))
		}
	}
	switch m.fsType {
	case "vfat":
		tops, _ := filepath.Glob(tree + "/*")
		m.tool("mcopy", slices.Concat([]string{"-s", "-i", m.file}, tops, []string{"::"})...)
	case "exfat", "ntfs":
		m.mounted(func(dir string) { m.must(os.CopyFS(dir, os.DirFS(tree))) })
	default:
		m.must(filepath.WalkDir(tree, func(file string, d os.DirEntry, err error) error {
			if name := strings.TrimPrefix(file, tree); name == "" {
				return err
			} else if d.IsDir() {
				script += "cd /\nmkdir \"" + name + "\"\n"
			} else {
				script += `cd "` + path.Dir(name) + "\"\nwrite \"" + file + `" "` + d.Name() + "\"\n"
			}
			return err
		}))
		m.must(os.WriteFile(m.file+".script", []byte(script), 0o600))
		m.tool("debugfs", "-w", "-f", m.file+".script", m.file)
	}
}

// mounted is the one way to put directories on exFAT and NTFS.
func (m image) mounted(use func(dir string)) {
	driver := map[string]string{"exfat": "mount.exfat-fuse", "ntfs": "ntfs-3g"}[m.fsType]
	if _, err := exec.LookPath(driver); err != nil || exec.Command("losetup", "--find").Run() != nil ||
		os.Geteuid() != 0 {
		m.t.Skipf("this needs root, loop devices and %s", driver)
	}
	loop, dir := m.tool("losetup", "--find", "--show", m.file), m.t.TempDir()
	defer m.tool("losetup", "--detach", loop)
	m.tool(driver, loop, dir)
	defer m.tool("umount", dir)
	use(dir)
}

func (m image) sum() uint32 {
	f, err := os.Open(m.file)
	m.must(err)
	defer f.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, f)
	m.must(err)
	return sum.Sum32()
}

// read fails the test if looking has changed a byte.
func (m image) read() (Summary, error) {
	before := m.sum()
	s, err := Read(m.t.Context(), program.Run, m.file, m.fsType)
	if m.sum() != before {
		m.t.Error("the disk was written to")
	}
	return s, err
}

// patch overwrites the bytes at an offset from the first place that holds mark.
func (m image) patch(mark string, offset int, with ...byte) {
	data, err := os.ReadFile(m.file)
	m.must(err)
	at := bytes.Index(data, []byte(mark))
	if at < 0 {
		m.t.Fatalf("the image has no %q", mark)
	}
	copy(data[at+offset:], with)
	m.must(os.WriteFile(m.file, data, 0o600))
}

func eachKind(t *testing.T, test func(*testing.T, image)) {
	for kind := range makers {
		t.Run(kind, func(t *testing.T) { test(t, newImage(t, kind)) })
	}
}

func TestWhatSystemsLeaveIsNoFile(t *testing.T) {
	eachKind(t, func(t *testing.T, m image) {
		if s, err := m.read(); err != nil || s.Files > 0 {
			t.Fatalf("new: %+v, %v", s, err)
		}
		m.fill("System Volume Information/IndexerVolumeGuid", "System Volume Information/WPSettings.dat",
			"$RECYCLE.BIN/S-1-5-21-7/desktop.ini", ".fseventsd/fseventsd-uuid", ".Spotlight-V100/Store-V2/A/store.db",
			".Trashes/501/", "._.Trashes", ".DS_Store", ".Trash-1000/files/", "LOST.DIR/",
			".fseventsd/00000000001a0b79", ".Spotlight-V100/VolumeConfiguration.plist",
			"System Volume Information/Chkdsk/Chkdsk20260101120000.log")
		if s, err := m.read(); err != nil || s.Files > 0 {
			t.Errorf("after use: %+v, %v", s, err)
		}
	})
}

func TestFilesAreCountedAndNamed(t *testing.T) {
	eachKind(t, func(t *testing.T, m image) {
		names := []string{"Install for Windows, in a long name.exe", "Käse.txt", "zz.pdf", ".DS_Store"}
		for i := range 200 {
			names = append(names, "Start_Here.app/a/b/"+strings.Repeat("n", i%30)+strconv.Itoa(i))
		}
		m.fill(names...)
		s, err := m.read()
		want := []string{names[0], names[1], "Start_Here.app/"}
		if err != nil || s.Files != 203 || s.Bytes != 203_000 || !slices.Equal(s.Names, want) || !s.More || s.Partial {
			t.Errorf("got %+v, %v", s, err)
		}
	})
}

func TestWhatCanBeHadBackCounts(t *testing.T) {
	for _, kind := range []string{"FAT32", "exFAT", "NTFS", "ext4"} {
		t.Run(kind, func(t *testing.T) {
			m := newImage(t, kind)
			names := []string{
				"$RECYCLE.BIN/S-1-5-21-7/$R1.jpg", ".Trashes/501/a.jpg", ".Trash-1000/files/a.jpg",
				"FOUND.000/FILE0000.CHK",
				"lost+found/#12", "System Volume Information/{3808876b-c176}", ".hidden", "a/.fseventsd/notes",
				".fseventsd/a.jpg", ".Spotlight-V100/a.jpg", "System Volume Information/Chkdsk/a.jpg",
			}
			m.fill(names...)
			if s, err := m.read(); err != nil || s.Files != len(names) {
				t.Errorf("got %+v, %v", s, err)
			}
		})
	}
}

func TestDoubtIsNeverEmptiness(t *testing.T) {
	debugfs := func(command string) func(image) {
		return func(m image) { m.fill("A.JPG"); m.tool("debugfs", "-w", "-R", command, m.file) }
	}
	for name, c := range map[string]struct {
		kind  string
		spoil func(image)
		want  error
	}{
		"a chain with no entry": {"FAT32", func(m image) { m.fill("A.JPG"); m.patch("A       JPG", 0, 0xe5) }, errLost},
		"clusters with no entry": {"exFAT", func(m image) {
			m.fill("A.JPG")
			m.patch("A\x00.\x00J\x00", -66, 0)
		}, errLost},
		"an inode with no entry": {"ext4", debugfs("unlink A.JPG"), errLost},
		"a lost root":            {"ext4", debugfs("clri <2>"), errLost},
		"ext4's journal": {"ext4", func(m image) {
			m.tool("debugfs", "-w", "-R", "feature needs_recovery", m.file)
		}, errUnflushed},
		"a check that is due": {"NTFS", func(m image) { m.tool("ntfsresize", "-ff", "-s", "30M", m.file) },
			errUnflushed},
		"NTFS's journal": {"NTFS", func(m image) {
			page := binary.LittleEndian.AppendUint16(append([]byte("RSTR"), make([]byte, 20)...), 48)
			m.patch(strings.Repeat("\xff", 1<<16), 0, append(page, make([]byte, 100)...)...)
		}, errUnflushed},
		"a torn record": {"NTFS", func(m image) { m.patch("FILE0", 1024*5+510, 0x77, 0x77) }, errDamaged},
		"cut short":     {"NTFS", func(m image) { m.must(os.Truncate(m.file, 20_000)) }, errDamaged},
	} {
		t.Run(name, func(t *testing.T) {
			m := newImage(t, c.kind)
			c.spoil(m)
			if s, err := m.read(); !errors.Is(err, c.want) {
				t.Errorf("got %+v, %v", s, err)
			}
		})
	}
}

// Whatever a byte of the metadata is changed to, a reader ends, and does not panic.
func TestDamageIsSurvived(t *testing.T) {
	for _, kind := range []string{"FAT16", "exFAT", "NTFS"} {
		t.Run(kind, func(t *testing.T) {
			m, random := newImage(t, kind), rand.New(rand.NewPCG(1, 2))
			m.fill("a/b/c.jpg")
			data, err := os.ReadFile(m.file)
			m.must(err)
			var metadata []int
			for at, b := range data[:4<<20] {
				if at < 128 || b != 0 && (kind != "NTFS" || at < 24<<10) {
					metadata = append(metadata, at)
				}
			}
			refused := 0
			for i := range 1000 {
				at := metadata[random.IntN([]int{128, len(metadata)}[i%2])]
				was := data[at]
				data[at] = byte(random.Uint32())
				if readers[m.fsType](source{t.Context(), bytes.NewReader(data)}, &Summary{}) != nil {
					refused++
				}
				data[at] = was
			}
			if refused == 0 {
				t.Error("no damage was noticed")
			}
		})
	}
}
