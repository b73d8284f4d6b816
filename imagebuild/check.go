package imagebuild

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// checkOptions finds what can be found wrong before anything is fetched or created.
func (b *build) checkOptions(context.Context) error {
	if b.Base == BaseDebian && !DebianBoots(b.Board) {
		return hint.Usage(hint.With(fmt.Errorf("the kernel in Debian's archive does not support %s", b.Board.Name),
			"leave out --base, or name another that `prole-image boards` lists"))
	}
	if b.cfg.External != nil {
		if b.Role != config.RoleAuto && b.Role != config.RoleAgent {
			err := errors.New("the config names an external cluster, which machines join as agents only")
			return hint.Usage(hint.With(err, "leave out --role"))
		}
		b.Role = config.RoleAgent
	}
	if err := b.checkK3s(); err != nil {
		return err
	}
	return hint.Usage(b.checkOutput())
}

func (b *build) checkOutput() error {
	const another = "name another file with -o"
	if info, err := os.Stat(b.Output); err == nil && !info.Mode().IsRegular() {
		return hint.With(fmt.Errorf("the output %s is not a regular file", b.Output),
			"%s; build writes a file, which you then copy to a card", another)
	}
	dir := filepath.Dir(b.Output)
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return hint.With(fmt.Errorf("the output's directory, %s, does not exist", dir), "create it, or %s", another)
	}
	for _, out := range []string{b.Output, b.Output + ".bmap", b.Output + ".sha256"} {
		for _, in := range b.inputs() {
			if sameFile(out, in) {
				return hint.With(fmt.Errorf("writing %s would replace %s, which this build reads", out, in), another)
			}
		}
	}
	return nil
}

// inputs lists the local files that the build reads.
func (b *build) inputs() []string {
	named := []string{b.Base, b.k3sFile, b.cfg.CloudInit.UserData, b.Project.DeployKeyPath()}
	files := slices.Concat(b.Project.Files(), b.cfg.K3s.Images, named)
	for _, m := range b.cfg.Addons.Manifests {
		files = append(files, m.Source)
	}
	for _, c := range b.cfg.Addons.Charts {
		files = append(append(files, c.Chart), c.ValuesFiles...)
	}
	for f := range b.cfg.AllFiles() {
		files = append(files, f.Source)
	}
	return slices.DeleteFunc(files, func(path string) bool { return path == "" })
}

// sameFile reports whether two paths lead to one file, or will once it is created.
func sameFile(a, b string) bool {
	x, errA := os.Stat(a)
	y, errB := os.Stat(b)
	if errors.Is(errA, os.ErrNotExist) && errors.Is(errB, os.ErrNotExist) && filepath.Base(a) == filepath.Base(b) {
		x, errA = os.Stat(filepath.Dir(a))
		y, errB = os.Stat(filepath.Dir(b))
	}
	return errA == nil && errB == nil && os.SameFile(x, y)
}
