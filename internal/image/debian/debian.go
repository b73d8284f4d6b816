// Package debian makes a base image from Debian's archive with mmdebstrap.
// It is the one part of a build that needs Linux and outside programs.
package debian

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

const suite = "trixie"

// MirrorEnv names the variable that replaces mmdebstrap's default mirror.
const MirrorEnv = "PROLE_DEBIAN_MIRROR"

//go:embed recipe
var recipe embed.FS

var commonPackages = []string{
	"systemd-sysv", "systemd-timesyncd", "libpam-systemd", "udev", "dbus", "kmod", "login",
	"initramfs-tools", "zstd", "e2fsprogs", "dosfstools", "fdisk",
	"connman", "wpasupplicant", "wireless-regdb", "iproute2", "iptables", "netbase",
	"openssh-server", "sudo", "ca-certificates", "tzdata", "procps", "less", "nano",
}

// flavour is what differs between the Pi's base and x86's. Offsets are in MiB.
type flavour struct {
	name, arch, fatDir  string
	fatStart, rootStart int64
	packages            []string
}

var (
	pi = flavour{"pi", "arm64", "/boot/firmware", 4, 516,
		[]string{"linux-image-arm64", "raspi-firmware", "firmware-brcm80211"}}
	x86 = flavour{"grub", "amd64", "/boot/efi", 4, 128,
		[]string{"linux-image-amd64", "grub2-common", "grub-pc-bin", "grub-efi-amd64-signed", "shim-signed",
			"firmware-realtek", "firmware-iwlwifi"}}
)

type Options struct {
	Cache *download.Cache
	Boot  boards.Boot
	// Packages are installed beside the usual ones.
	Packages []string
	// Log receives a line for each stage. It may be nil.
	Log io.Writer
}

func (o Options) flavour() flavour {
	if o.Boot == boards.BootPi {
		return pi
	}
	return x86
}

func (o Options) packages() string {
	return strings.Join(slices.Concat(commonPackages, o.flavour().packages, o.Packages), ",")
}

// key changes whenever the recipe would give another system.
func (o Options) key() string {
	h := sha256.New()
	fmt.Fprintln(h, suite, o.flavour(), o.packages(), os.Getenv(MirrorEnv))
	entries, _ := recipe.ReadDir("recipe")
	for _, e := range entries {
		data, _ := recipe.ReadFile("recipe/" + e.Name())
		h.Write(data)
	}
	return fmt.Sprintf("%x", h.Sum(nil))
}

// Base returns the path of the raw image, and makes it first if the cache has none.
func Base(ctx context.Context, o Options) (string, error) {
	label := fmt.Sprintf("Debian %s for %s", suite, o.flavour().arch)
	return o.Cache.Entry(ctx, "debian", o.key(), label, func(path string) error {
		if o.Log != nil {
			fmt.Fprintf(o.Log, "Making %s. This takes minutes, once; later builds use the cache.\n", label)
		}
		return build(ctx, o, path)
	})
}

func build(ctx context.Context, o Options, path string) (err error) {
	f := o.flavour()
	qemu, err := findTools(f.arch)
	if err != nil {
		return err
	}
	work, err := os.MkdirTemp(filepath.Dir(path), ".debian-work*")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, removeTree(work)) }()

	files, _ := fs.Sub(recipe, "recipe")
	if err := os.CopyFS(work, files); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(work, "apt.conf"), aptSettings(ctx), 0o644); err != nil {
		return err
	}

	fatID := uuid.NewString()[:8]
	env := append(os.Environ(), "PATH="+searchPath(), "LC_ALL=C.UTF-8",
		"QEMU="+qemu.program, "QEMU_MAGIC="+qemu.magic, "QEMU_MASK="+qemu.mask,
		"IMAGE="+path, "SUITE="+suite, "MIRROR="+os.Getenv(MirrorEnv), "PACKAGES="+o.packages(),
		"BOOT="+f.name, "ARCH="+f.arch, "FAT_DIR="+f.fatDir,
		fmt.Sprint("FAT_START=", f.fatStart), fmt.Sprint("ROOT_START=", f.rootStart),
		"ROOT_UUID="+uuid.NewString(), "FAT_ID="+fatID, "FAT_UUID="+strings.ToUpper(fatID[:4]+"-"+fatID[4:]))
	out := &transcript{stages: o.Log}
	cmd := inNamespace(ctx, "sh", "make.sh")
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = work, env, out, out
	if err := cmd.Run(); err != nil {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		return hint.With(fmt.Errorf("make the Debian base: %w\n%s", err, out.tail()),
			"it needs Debian's archive (%s names another mirror), 3 GiB of free space, user namespaces, "+
				"and for another architecture Linux 6.7 or a registered qemu binfmt handler", MirrorEnv)
	}
	return writeTable(path, f, work)
}

// transcript passes on mmdebstrap's stage lines, and keeps the last lines of
// everything for an error message.
type transcript struct {
	stages  io.Writer
	partial []byte
	last    []string
}

func (t *transcript) Write(p []byte) (int, error) {
	t.partial = append(t.partial, p...)
	for {
		line, rest, ok := bytes.Cut(t.partial, []byte("\n"))
		if !ok {
			return len(p), nil
		}
		t.partial = rest
		t.last = append(t.last[max(0, len(t.last)-24):], string(line))
		stage, ok := strings.CutPrefix(string(line), "I: ")
		if ok && t.stages != nil && strings.HasSuffix(stage, "...") {
			fmt.Fprintln(t.stages, "  debian:", stage)
		}
	}
}

func (t *transcript) tail() string {
	return "  " + strings.Join(t.last, "\n  ") + string(t.partial)
}

// emulator is a qemu-user program and the ELF header that selects it, in binfmt_misc's notation.
type emulator struct{ program, magic, mask string }

var emulators = map[string]emulator{
	"arm64": {"qemu-aarch64",
		`\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00`,
		`\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff`},
	"amd64": {"qemu-x86_64",
		`\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\x3e\x00`,
		`\xff\xff\xff\xff\xff\xfe\xfe\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff`},
}

const keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

// searchPath includes sbin, where the mkfs programs are and an ordinary user does not look.
func searchPath() string { return os.Getenv("PATH") + ":/usr/sbin:/sbin" }

func find(program string) string {
	for _, dir := range filepath.SplitList(searchPath()) {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil {
			return path
		}
	}
	return ""
}

// findTools names everything that is missing at once, with the packages that have it.
// It returns the emulator for arch, if this machine needs one.
func findTools(arch string) (qemu emulator, err error) {
	if runtime.GOOS != "linux" {
		return qemu, hint.With(errors.New("--base debian needs Linux"),
			"use the board's vendor base, or pass an image with --base FILE")
	}
	needs := [][2]string{
		{"mmdebstrap", "mmdebstrap"}, {"mkfs.ext4", "e2fsprogs"}, {"mkfs.vfat", "dosfstools"}, {"mcopy", "mtools"},
	}
	if os.Geteuid() != 0 {
		needs = append(needs, [2]string{"unshare", "util-linux"}, [2]string{"newuidmap", "uidmap"})
	}
	if arch != runtime.GOARCH {
		qemu = emulators[arch]
		static := qemu.program + "-static"
		qemu.program = find(static)
		needs = append(needs, [2]string{static, "qemu-user-static"})
	}
	var missing, packages []string
	for _, need := range needs {
		if find(need[0]) == "" {
			missing, packages = append(missing, need[0]), append(packages, need[1])
		}
	}
	if _, err := os.Stat(keyring); err != nil {
		missing, packages = append(missing, keyring), append(packages, "debian-archive-keyring")
	}
	if missing != nil {
		return qemu, hint.With(fmt.Errorf("--base debian needs %s", strings.Join(missing, ", ")),
			"sudo apt-get install %s", strings.Join(packages, " "))
	}
	return qemu, nil
}

// aptSettings carries over how this machine's apt reaches an archive; mmdebstrap reads none of it.
func aptSettings(ctx context.Context) []byte {
	keys := []string{"Acquire::http::Proxy", "Acquire::https::Proxy", "Acquire::Check-Valid-Until"}
	dump, _ := exec.CommandContext(ctx, "apt-config", "dump").Output() // without it, apt's defaults hold
	var kept []byte
	for line := range strings.Lines(string(dump)) {
		if key, _, _ := strings.Cut(line, " "); slices.Contains(keys, key) {
			kept = append(kept, line...)
		}
	}
	return kept
}

// removeTree deletes from inside a namespace, since the files belong to its users.
func removeTree(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	out, err := inNamespace(context.Background(), "rm", "-rf", "--one-file-system", dir).CombinedOutput()
	if err != nil {
		return fmt.Errorf("remove %s: %w: %s", dir, err, out)
	}
	return nil
}
