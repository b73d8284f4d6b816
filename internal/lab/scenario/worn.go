//go:build linux

package scenario

import (
	"fmt"
	"os"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/paths"
)

// StartReadOnly is Start on a boot disk that takes no more writes. The mounts are in a namespace of the node's own.
func (n *Native) StartReadOnly(flags ...string) {
	n.newBoot()
	writable := []string{"/run", paths.DataDir}
	for _, b := range paths.Binds {
		writable = append(writable, b.Target)
	}
	script := `mount --bind "$0" "$0"`
	for _, dir := range writable {
		n.scene.Must(os.MkdirAll(n.Path(dir), 0o755))
		script += fmt.Sprintf(`; mount --bind "$0%[1]s" "$0%[1]s"`, dir)
	}
	script += `; mount -o remount,bind,ro "$0"; exec "$@"`
	node := []string{n.scene.Binary("./internal/lab/labnode", "amd64"), "-root", n.root}
	n.Process = n.start(n.Name, "unshare",
		slices.Concat([]string{"--mount", "sh", "-ec", script, n.root}, node, flags)...)
}
