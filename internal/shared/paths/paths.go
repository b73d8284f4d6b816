// Package paths names the files that the builder and the node agree on.
package paths

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// Written into the image.
const (
	NodeBinary = "/usr/local/bin/prole-firstboot"
	K3sBinary  = "/usr/local/bin/k3s"
	Manifest   = "/etc/prole/node.yaml"
	// Credential is the image credential: key, certificate and the cluster key's certificate.
	Credential = "/etc/prole/image.pem"
	// Known holds a manifest.Known. It is absent while there is nothing to know.
	Known = "/etc/prole/known.json"
	// Name is the one from `flash --name`. A build leaves NameSize blanks there, for flash to write over in place.
	Name     = "/etc/prole/name"
	NameSize = 64
	// NodeSettings holds the config with every entry's own settings, until the machine has enrolled.
	NodeSettings = "/etc/prole/nodes"
	// CACertificates is where update-ca-certificates finds a machine's own.
	CACertificates = "/usr/local/share/ca-certificates"
	// StagedImages holds container image archives, outside what the data disk hides.
	StagedImages = "/usr/local/share/prole/images"
	// ClockEpoch's modification time is the earliest time systemd will boot with.
	ClockEpoch = "/usr/lib/clock-epoch"
)

// Kept on the boot disk by the node.
const (
	BootDiskDir = "/var/lib/prole"
	// DataMount is where the data disk is mounted. Where root is the data disk it is a plain directory.
	DataMount = BootDiskDir + "/data"
	// TrialDir holds what undoes an unconfirmed change: a journal, the old files and the old node binary.
	TrialDir = BootDiskDir + "/trial"
)

// Kept on the data disk. All of it is under one directory, so a disk that the
// config names can hold other things too.
const (
	DataDir = DataMount + "/prole"
	// DataMarker says whose data disk this is. It is written last when a disk is prepared.
	DataMarker = DataDir + "/disk.json"
	// NodeDir holds the node's key, state, applied config and last-run k3s.
	NodeDir = DataDir + "/node"
)

const RunDir = "/run/prole"

// EarlierSysctls has a copy of each file of /proc/sys that the config has set in this boot, as it was before.
const EarlierSysctls = RunDir + "/sysctl"

// Banner is the node's state as the login prompt shows it, through a link in /etc/issue.d.
const Banner = RunDir + "/banner"

// Bind is a directory of the data disk and the default k3s path it is mounted at.
type Bind struct {
	Source, Target string
	Unit           string
}

// Binds lists everything of k3s's that lives on the data disk.
var Binds = []Bind{
	{DataDir + "/rancher", "/var/lib/rancher", "var-lib-rancher.mount"},
	{DataDir + "/kubelet", "/var/lib/kubelet", "var-lib-kubelet.mount"},
	{DataDir + "/etc-rancher", "/etc/rancher", "etc-rancher.mount"},
	{DataDir + "/pod-logs", "/var/log/pods", "var-log-pods.mount"},
}

// DataLabel matches the filesystem label that a node gives a disk that it formats.
var DataLabel = regexp.MustCompile(`^prole-[0-9a-f]{10}$`)

// Tailscale's files, in an image whose config asks for it.
const (
	Tailscale    = "/usr/local/bin/tailscale"
	Tailscaled   = "/usr/local/bin/tailscaled"
	TailscaleKey = "/etc/prole/tailscale.key"
	// TailscaleSocket is where the tailscale command looks by default.
	TailscaleSocket = "/run/tailscale/tailscaled.sock"
	// TailscaleState holds the machine's identity on the tailnet. It is not
	// under NodeDir, since it outlasts the membership of a cluster.
	TailscaleState = DataDir + "/tailscale"
)

// MovedDir holds the further directories of the data disk, each named as systemd escapes its path.
const MovedDir = DataDir + "/paths"

// VolumeDirs are where Longhorn, OpenEBS (before and since version 4) and Rook keep data unless told otherwise.
var VolumeDirs = []string{"/var/lib/longhorn", "/var/openebs", "/var/local/openebs", "/var/lib/rook"}

// systemTrees are needed before the data disk is mounted, or are emptied at boot.
var systemTrees = []string{
	"/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/tmp",
	"/usr/bin", "/usr/lib", "/usr/libexec", "/usr/sbin", "/usr/share", "/usr/local/bin", path.Dir(StagedImages),
	"/var/run", "/var/lock", "/var/lib/dpkg", "/var/lib/systemd", Journal, "/root/.ssh", BootDiskDir,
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
