//go:build linux

package scenario

import (
	"os"
	"path/filepath"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// putSystem gives the node the few files of a Debian system that a plan reads.
func (n *Native) putSystem() {
	for name, text := range map[string]string{
		"/etc/passwd": "root:x:0:0::/root:/bin/sh\n", "/etc/shadow": "root:*:::::::\n", "/etc/group": "root:x:0:\n",
		"/etc/os-release":           "ID=debian\n",
		"/boot/grub/grub.cfg":       "menuentry Debian {\n\tlinux /boot/vmlinuz root=/dev/sda1\n}\n",
		"/proc/sys/kernel/hostname": n.Name, "/run/systemd/system/.keep": "", "/var/tmp/.keep": "",
	} {
		n.Put(name, text)
	}
}

// Provision gives a fresh boot disk all that a build plans, so that `apply` has a system to change.
// The config must name the node.
func (n *Native) Provision() *Native {
	s := n.scene
	n.putSystem()
	p, err := project.Open(s.Config)
	s.Must(err)
	board, err := boards.Lookup("x86")
	s.Must(err)
	// A build sees no data disk, which a reflashed node has in the same directory.
	image := &Native{Host: n.Host, scene: s, root: s.Lab.Dir()}
	image.putSystem()
	result, err := provision.Plan(livefs.Tree(image.root), provision.Spec{
		Config: p.Config, Board: board,
		Node: manifest.Manifest{ClusterID: p.Lock.ClusterID, Role: n.role, Arch: "amd64"},
		Payload: []plan.Change{
			{Op: plan.OpWrite, Path: paths.NodeBinary, Source: s.Binary("./cmd/prole-firstboot", "amd64"), Mode: 0o755},
			plan.Write(paths.Known, manifest.Known{Revision: p.Lock.Revision}.Marshal(), ""),
		},
	})
	s.Must(err)
	for _, c := range result.Changes {
		s.Must(livefs.Write(n.root, c))
	}
	return n
}

// ProvisionFirstRelease is Provision by the first release's planner, with that release's labnode as the node's
// program. Start("installed") runs it.
func (n *Native) ProvisionFirstRelease() *Native {
	s := n.scene
	n.putSystem()
	programs, err := lab.FirstRelease()
	s.Must(err)
	_, err = n.Output(filepath.Join(programs, "labnode"), "-root", n.root, "provision", s.Config, string(n.role))
	s.Must(err)
	return n
}

// Unmanage takes all of ours from a fresh boot disk, and leaves a system with k3s's program on it.
func (n *Native) Unmanage() *Native {
	n.scene.Must(os.RemoveAll(n.Path(filepath.Dir(paths.Manifest))))
	n.putSystem()
	return n
}

// StartK3s runs k3s's stand-in by itself, as its owner did before us.
func (n *Native) StartK3s(args ...string) {
	n.Process = n.start(n.Name+"-k3s", n.Path(paths.K3sBinary), args...)
}
