//go:build linux

package apply

import (
	"testing"

	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestOnlyAFileThatNothingReadsIsSparedTheWatch(t *testing.T) {
	own := &manifest.Manifest{}
	r := &Revisions{K3s: &service.K3s{State: &state.Node{Manifest: own}}}
	for file, want := range map[string]bool{
		"/etc/motd": true, "/home/pi/.ssh/authorized_keys": true,
		"/etc/hosts": false, "/etc/ssh/sshd_config.d/own.conf": false, paths.NodeBinary: false,
		"/usr/local/bin/crun": false, "/usr/local/sbin/iptables": false, "/usr/local/lib/libc.so": false,
		"/opt/own/bin/hook": false,
		"/etc/systemd/system/prole-firstboot.service.d/proxy.conf": false,
		"/etc/systemd/system/system.slice.d/memory.conf":           false,
	} {
		c := change{Preview: protocol.Preview{Files: []protocol.FileChange{{Path: file, What: protocol.EditAdd}}}}
		planner{r.K3s}.planServices(&c, own)
		if got := r.quiet(c); got != want {
			t.Errorf("%s: quiet is %v", file, got)
		}
	}
}
