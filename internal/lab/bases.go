//go:build linux

package lab

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// VendorLike names an x86 base that imitates a vendor's image, with all that makes the real one awkward.
// It is made from Debian's packages, and shares no recipe with `--base debian`.
type VendorLike string

const (
	LikeDebianCloud VendorLike = "cloud"
	LikeRaspiOS     VendorLike = "raspios"
)

//go:embed bases
var recipes embed.FS

// Image returns the raw image, which is made once for each version of its recipe.
func (v VendorLike) Image() (string, error) {
	script := "bases/" + string(v) + ".sh"
	version := sha256.New()
	for _, name := range []string{"bases/common.sh", script} {
		text, err := recipes.ReadFile(name)
		if err != nil {
			return "", err
		}
		version.Write(text)
	}
	return cached(fmt.Sprintf("base-%s-%.6x.img", v, version.Sum(nil)), func(image string) error {
		work, err := os.MkdirTemp("", "prole-base-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(work)
		if err := os.CopyFS(work, recipes); err != nil {
			return err
		}
		cmd := exec.Command("unshare", "--mount", "sh", filepath.Join(work, script))
		cmd.Dir, cmd.Env = work, append(os.Environ(), "IMAGE="+image)
		_, err = output(cmd)
		return err
	})
}
