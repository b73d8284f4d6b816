//go:build linux && e2e && vm

package e2e

import (
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// The base has no FUSE filesystem, so a mount helper leaves a daemon behind as one of those would.
func TestStorageMountKeepsItsDaemon(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, `
storage: {mounts: [{path: /mnt/share, device: "nas:/a$$b", type: labfs, options: "password=${HOME}$$"}]}
files:
  - path: /usr/sbin/mount.labfs
    mode: "0755"
    content: |
      #!/bin/sh -e
      mount --bind /srv "$2"
      setsid sleep infinity </dev/null >/dev/null 2>&1 &
      echo $! "$@" >>/run/labfs
`)
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.Build("x86", config.RoleAgent), CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024,
	})
	s.AwaitRun(vm, "the share is mounted", "cat /run/labfs", "nas:/a$$b /mnt/share")
	wantContains(t, "the options", s.Run(vm, "cat /run/labfs"), "password=${HOME}$$")
	wantContains(t, "the daemon's cgroup", s.Run(vm,
		"systemctl restart prole-firstboot && read pid rest </run/labfs && cat /proc/$pid/cgroup"), ".scope")
}
