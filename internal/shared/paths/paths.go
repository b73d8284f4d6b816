// Package paths names the files that the builder and the node agree on.
package paths

import (
	"regexp"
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
	// StagedImages holds container image archives, outside what the data disk hides.
	StagedImages = "/usr/local/share/prole/images"
	// ClockEpoch's modification time is the earliest time systemd will boot with.
	ClockEpoch = "/usr/lib/clock-epoch"
)

// Kept on the boot disk by the node.
const (
	CardDir = "/var/lib/prole"
	// DataMount is where the data disk is mounted. Where root is the data disk it is a plain directory.
	DataMount = CardDir + "/data"
	// TrialDir holds what undoes an unconfirmed change: a journal, the old files and the old node binary.
	TrialDir = CardDir + "/trial"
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
