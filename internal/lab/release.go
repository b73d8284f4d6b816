//go:build linux

package lab

import (
	"os"
	"os/exec"
)

// firstRelease is the commit whose nodes, images and projects every later one must take over.
const firstRelease = "2f56e17"

// FirstRelease returns a directory with that release's prole-image, prole-firstboot-amd64 and standin,
// which are built from the repository's history.
func FirstRelease() (string, error) {
	return cached("programs-"+firstRelease, func(dir string) error {
		root, err := repoRoot()
		if err != nil {
			return err
		}
		cmd := exec.Command("sh", "-ec", `mkdir -p "$2/src"
			git archive --output "$2/src/all.tar" "$1"
			cd "$2/src"
			tar xf all.tar
			go build -o .. ./cmd/prole-image ./internal/lab/standin
			go build -o ../prole-firstboot-amd64 ./cmd/prole-firstboot
			rm -r "$2/src"`, "sh", firstRelease, dir)
		cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
		_, err = output(cmd)
		return err
	})
}
