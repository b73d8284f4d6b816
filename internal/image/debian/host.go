package debian

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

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
