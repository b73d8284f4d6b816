//go:build linux

package apt

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	mib = 1 << 20
	// spare is for the lists, the scripts of packages, and whatever else writes meanwhile.
	spare = 200 * mib
	// bootSpare is for firmware, boot loaders and device trees.
	bootSpare = 16 * mib
)

// CheckRoom fails unless each filesystem can take its part of an update. bootDir is the FAT partition's mount point.
func (s System) CheckRoom(ctx context.Context, pending []protocol.Package, bootDir string) error {
	var wanted, replaced []string
	var kernels int64
	for _, p := range pending {
		wanted = append(wanted, p.Name+"="+p.To)
		if p.From != "" {
			replaced = append(replaced, p.Name+"="+p.From)
		} else if releaseOf(p) != "" {
			kernels++
		}
	}
	next, err := s.sizes(ctx, wanted)
	if err != nil {
		return err
	}
	former, _ := s.sizes(ctx, replaced) // what is not known is not counted as freed

	type need struct {
		dir   string
		bytes int64
	}
	// dpkg unpacks a package beside its former files.
	needs := []need{{"/usr", max(0, next.installed-former.installed) + next.largest}, {"/var", next.download + spare}}
	for _, dir := range slices.Compact([]string{"/boot", bootDir}) {
		if dir != "" && len(pending) > 0 {
			// Any package may have an initramfs made again, beside the former one.
			kernel, initramfs := s.largest(dir, "vmlinuz*", "kernel*.img"), s.largest(dir, "initr*")
			needs = append(needs, need{dir, kernels*(kernel+initramfs) + initramfs + bootSpare})
		}
	}
	taken := map[uint64]int64{}
	for _, n := range needs {
		var file unix.Stat_t
		var fs unix.Statfs_t
		if unix.Stat(s.Path(n.dir), &file) != nil || unix.Statfs(s.Path(n.dir), &fs) != nil {
			continue
		}
		device := uint64(file.Dev) //nolint:unconvert // its type differs by architecture
		taken[device] += n.bytes
		if fs.Flags&unix.ST_RDONLY != 0 {
			return reason.UpdateNoRoom.Errorf("%s is read-only.", n.dir)
		}
		if free := int64(fs.Bavail) * int64(fs.Bsize); free < taken[device] { //nolint:unconvert // as above
			return reason.UpdateNoRoom.Errorf("The filesystem of %s has %d MiB free, and needs at least %d MiB.",
				n.dir, free/mib, (taken[device]+mib-1)/mib)
		}
	}
	return nil
}

func (s System) largest(dir string, patterns ...string) (size int64) {
	for _, pattern := range patterns {
		// Ubuntu keeps a Pi's in current.
		for _, file := range slices.Concat(s.glob(dir+"/"+pattern), s.glob(dir+"/current/"+pattern)) {
			size = max(size, file.Size())
		}
	}
	return size
}

// sizes are in bytes. largest is the most that one package takes when installed.
type sizes struct{ download, installed, largest int64 }

func (s System) sizes(ctx context.Context, versions []string) (sum sizes, _ error) {
	if len(versions) == 0 {
		return sum, nil
	}
	out, err := s.Run(ctx, "apt-cache", slices.Concat(noFiles, []string{"show", "--"}, versions)...)
	if err != nil {
		return sum, fmt.Errorf("ask for the packages' sizes: %w", err)
	}
	for line := range strings.Lines(string(out)) {
		key, value, _ := strings.Cut(line, ":")
		n, _ := strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		switch key {
		case "Size":
			sum.download += n
		case "Installed-Size":
			sum.installed, sum.largest = sum.installed+n<<10, max(sum.largest, n<<10)
		}
	}
	return sum, nil
}
