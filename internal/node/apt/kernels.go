//go:build linux

package apt

import (
	"context"
	"regexp"
	"slices"
)

// PurgeOldKernels keeps the boot partition from filling up, since each kernel is a new package.
// It takes only those that are older than the running one, and that apt itself calls unneeded.
func (s System) PurgeOldKernels(ctx context.Context) error {
	out, err := s.get(ctx, slices.Concat(noFiles, []string{"--simulate", "autoremove"})...)
	old := s.oldKernels(out, `Remv`)
	if err != nil || len(old) == 0 {
		return err
	}
	s.Log.Info("purging old kernels", "packages", old)
	_, err = s.get(ctx, append([]string{"purge", "--"}, old...)...)
	return err
}

// FinishPurge ends one that was cut short, which leaves a package half installed. Upgrade would refuse that removal.
func (s System) FinishPurge(ctx context.Context) error {
	out, err := s.Run(ctx, "dpkg", "--list")
	if old := s.oldKernels(out, `[ipr]H`); len(old) > 0 {
		_, err = s.Run(ctx, "dpkg", append([]string{"--purge", "--"}, old...)...)
	}
	return err
}

// oldKernels finds their images, modules and headers in the lines that begin with a mark.
func (s System) oldKernels(lines []byte, mark string) (names []string) {
	running, _ := splitRelease(s.running())
	named := regexp.MustCompile(`(?m)^` + mark + ` +(linux-[a-z-]+-(\d+\.\d+\.\S+))`)
	for _, match := range named.FindAllStringSubmatch(string(lines), -1) {
		// The name of a package that all flavours share may lack the last numbers.
		numbers, _ := splitRelease(match[2])
		if n := min(len(numbers), len(running)); slices.Compare(numbers[:n], running[:n]) < 0 {
			names = append(names, match[1])
		}
	}
	return names
}
