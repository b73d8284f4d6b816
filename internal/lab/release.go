//go:build linux

package lab

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// firstRelease is the commit whose nodes, images and projects every later one must take over.
const firstRelease = "2f56e17"

//go:embed testdata/first_release_units.go
var firstReleaseUnits string

// buildFirstRelease adds its standard input to labnode. The product's own code stays as it was released.
const buildFirstRelease = `mkdir -p "$2/src"
	git archive --output "$2/src/all.tar" "$1"
	cd "$2/src"
	tar xf all.tar
	cat >internal/lab/labnode/units.go
	sed -i '/case "drain":/i case "run", "undo", "guard", "provision": err = runUnit(ctx, host, flag.Args())' \
		internal/lab/labnode/main.go
	build="go build -trimpath -ldflags=-s"
	$build -o .. ./cmd/prole-image ./internal/lab/standin ./internal/lab/labnode
	$build -o ../prole-firstboot-amd64 ./cmd/prole-firstboot
	rm -r "$2/src"`

// FirstRelease returns a directory with that release's prole-image, prole-firstboot-amd64, standin and labnode,
// which are built from the repository's history.
func FirstRelease() (string, error) {
	version := sha256.Sum256([]byte(buildFirstRelease + firstReleaseUnits))
	return cached(fmt.Sprintf("programs-%s-%.6x", firstRelease, version), func(dir string) error {
		root, err := repoRoot()
		if err != nil {
			return err
		}
		cmd := exec.Command("sh", "-ec", buildFirstRelease, "sh", firstRelease, dir)
		cmd.Dir, cmd.Env, cmd.Stdin = root, append(os.Environ(), "CGO_ENABLED=0"), strings.NewReader(firstReleaseUnits)
		_, err = output(cmd)
		return err
	})
}
