//go:build linux

package apt

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// rebootRequired is Debian's mark. A kernel sets it only where unattended-upgrades is installed.
const rebootRequired = "/run/reboot-required"

// RequireReboot sets the mark, which lasts for this boot.
func (s System) RequireReboot() error {
	return s.Write(rebootRequired, []byte("*** System restart required ***\n"), 0o644)
}

// WhyReboot is "" unless the machine needs a reboot, or is known to need one once pending are installed.
func (s System) WhyReboot(pending []protocol.Package) string {
	askers := slices.Compact(slices.Sorted(strings.FieldsSeq(s.Read(rebootRequired + ".pkgs"))))
	switch newest := s.newestKernel(pending); {
	case newest != s.running():
		return fmt.Sprintf("it runs the kernel %s, not %s", s.running(), newest)
	case s.ReplacesKernel(pending):
		return "the files of its kernel are replaced"
	case !s.Exists(rebootRequired):
		return ""
	case len(askers) > 0:
		return fmt.Sprintf("an update of %.200s asks for it", strings.Join(askers, ", "))
	}
	return "an update asks for it"
}

// ReplacesKernel reports whether one of packages holds the running kernel, which may be rebuilt under the same release.
func (s System) ReplacesKernel(packages []protocol.Package) bool {
	return slices.ContainsFunc(packages, func(p protocol.Package) bool {
		return releaseOf(p) != "" && releaseOf(p) == s.running() || p.Name == "raspberrypi-kernel"
	})
}

// CheckInitramfs fails if the newest kernel lacks one, though the running kernel has one.
func (s System) CheckInitramfs() error {
	has := func(release string) bool { return s.largest("/boot", "initrd.img-"+release) > 0 }
	if newest := s.newestKernel(nil); has(s.running()) && !has(newest) {
		return fmt.Errorf("the kernel %s has no initramfs", newest)
	}
	return nil
}

func (s System) running() string { return s.Read("/proc/sys/kernel/osrelease") }

// newestKernel keeps to the running flavour, since Raspberry Pi OS installs the kernels of all models.
func (s System) newestKernel(pending []protocol.Package) string {
	var releases []string
	for _, file := range s.glob("/boot/vmlinuz-*") {
		// dpkg has such files while it unpacks.
		if !strings.Contains(file.Name(), ".dpkg-") {
			releases = append(releases, strings.TrimPrefix(file.Name(), "vmlinuz-"))
		}
	}
	for _, p := range pending {
		releases = append(releases, releaseOf(p))
	}
	newest := s.running()
	newestNumbers, flavour := splitRelease(newest)
	for _, release := range releases {
		if numbers, other := splitRelease(release); other == flavour && slices.Compare(numbers, newestNumbers) > 0 {
			newest, newestNumbers = release, numbers
		}
	}
	return newest
}

// releaseOf is "" for a package that holds no kernel itself, such as linux-image-arm64.
func releaseOf(p protocol.Package) string {
	name, _, _ := strings.Cut(p.Name, ":")
	release, isImage := strings.CutPrefix(strings.ReplaceAll(name, "-unsigned", ""), "linux-image-")
	if !isImage || strings.IndexFunc(release, unicode.IsDigit) != 0 {
		return ""
	}
	return release
}

// splitRelease takes such as 6.12.48+deb13-cloud-amd64, 6.8.0-1010-raspi and 6.1.0-rpi7-rpi-2712.
// The flavour begins at the first part that neither begins with a digit nor is the Pi's revision.
func splitRelease(release string) (numbers []int, flavour string) {
	parts := strings.Split(release, "-")
	for len(parts) > 0 && strings.IndexFunc(strings.TrimPrefix(parts[0], "rpi"), unicode.IsDigit) == 0 {
		for digits := range strings.FieldsFuncSeq(parts[0], func(r rune) bool { return !unicode.IsDigit(r) }) {
			n, _ := strconv.Atoi(digits)
			numbers = append(numbers, n)
		}
		parts = parts[1:]
	}
	return numbers, strings.Join(parts, "-")
}
