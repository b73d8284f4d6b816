package debian

import (
	"context"
	"os"
	"os/exec"
	"syscall"
)

// inNamespace runs a program as root of new user, mount and PID namespaces.
// Its mounts and all its children end with it.
func inNamespace(ctx context.Context, args ...string) *exec.Cmd {
	unshare := []string{"--mount", "--pid", "--fork", "--kill-child", "--mount-proc"}
	attr := &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() == 0 {
		// Root needs no range in /etc/subuid: it may map the ids to themselves.
		ids := []syscall.SysProcIDMap{{ContainerID: 0, HostID: 0, Size: 65536}}
		attr.Cloneflags, attr.UidMappings, attr.GidMappings = syscall.CLONE_NEWUSER, ids, ids
		attr.GidMappingsEnableSetgroups = true
	} else {
		unshare = append(unshare, "--map-root-user", "--map-auto")
	}
	cmd := exec.CommandContext(ctx, "unshare", append(unshare, args...)...)
	cmd.SysProcAttr = attr
	return cmd
}
