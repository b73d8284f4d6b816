package paths

import (
	"path"
	"slices"
	"strings"
)

// MovedDir holds the further directories of the data disk, each named as systemd escapes its path.
const MovedDir = DataDir + "/paths"

// VolumeDirs are where Longhorn, OpenEBS (before and since version 4) and Rook keep data unless told otherwise.
var VolumeDirs = []string{"/var/lib/longhorn", "/var/openebs", "/var/local/openebs", "/var/lib/rook"}

// systemTrees are needed before the data disk is mounted, or are emptied at boot.
var systemTrees = []string{
	"/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/tmp",
	"/usr/bin", "/usr/lib", "/usr/libexec", "/usr/sbin", "/usr/share", "/usr/local/bin", path.Dir(StagedImages),
	"/var/run", "/var/lock", "/var/lib/dpkg", "/var/lib/systemd", "/var/log/journal", "/root/.ssh", CardDir,
}

// Movable reports whether dir, a clean absolute path, can be kept on the data disk. What a machine needs
// to boot and to let its user in cannot, since it must say so when that disk is missing.
func Movable(dir string) bool {
	if dir == "/" || dir == "/home" || path.Dir(dir) == "/home" {
		return false
	}
	return !slices.ContainsFunc(systemTrees, func(tree string) bool { return Within(dir, tree) || Within(tree, dir) })
}

// Within reports whether file is one of dirs, or below one.
func Within(file string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(file+"/", dir+"/") })
}
