//go:build linux

package scenario

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/prole-image/prole-image/internal/lab"
)

// Boot adds a machine to the LAN and powers it on. If the run fails, its journal is kept with the logs.
func (s *Scene) Boot(cfg lab.VMConfig) *lab.VM {
	s.T.Helper()
	vm := s.VM(cfg)
	vm.PowerOn()
	s.Say("powered on %s", cfg.Name)
	return vm
}

// VM is Boot without the power.
func (s *Scene) VM(cfg lab.VMConfig) *lab.VM {
	vm := s.LAN.VM(cfg)
	s.T.Cleanup(func() {
		if s.T.Failed() {
			journal, err := vm.Run(
				"journalctl --no-pager -o short-monotonic; prole-firstboot status; ip address; ip route; findmnt")
			_ = os.WriteFile(filepath.Join(s.Lab.LogDir(), cfg.Name+".journal"), fmt.Appendln(nil, journal, err), 0o644)
		}
	})
	return vm
}

// ExpectBoots ends any later wait early if a machine starts more often than n times in all, or its console shows
// that it will never come up.
func (s *Scene) ExpectBoots(n int, vms ...*lab.VM) {
	if s.boots == nil {
		s.boots = map[*lab.VM]int{}
	}
	for _, vm := range vms {
		s.boots[vm] = n
	}
}

var failedBoot = regexp.MustCompile(
	`.*(Kernel panic|grub rescue>|\(initramfs\)|emergency mode|sulogin|No bootable device).*`)

func (s *Scene) checkBoots() error {
	for vm, n := range s.boots {
		if vm.Boots() > n {
			return fmt.Errorf("%s has started %d times, and not %d", vm.Name, vm.Boots(), n)
		}
		if line := failedBoot.FindString(vm.Console(0)); line != "" {
			return fmt.Errorf("%s does not boot: %s", vm.Name, line)
		}
	}
	return nil
}

// Run runs a command as root in a guest that is up, and ends the run if it fails.
func (s *Scene) Run(vm *lab.VM, command string) string {
	s.T.Helper()
	s.Must(vm.WaitSSH(Timeout))
	out, err := vm.Run(command)
	if err != nil {
		s.T.Fatalf("%v\n%s", err, out)
	}
	return out
}

// AwaitRun waits until a command succeeds in a guest and prints something that contains want.
func (s *Scene) AwaitRun(vm *lab.VM, what, command, want string) {
	s.T.Helper()
	s.Await(what, func() error {
		got, err := vm.Run(command)
		if err == nil && !strings.Contains(got, want) {
			return fmt.Errorf("%s printed %q, want %q", command, got, want)
		}
		return err
	})
}

// Reboot reboots a guest in an orderly way, and waits until its next boot has begun.
func (s *Scene) Reboot(vm *lab.VM) {
	s.T.Helper()
	s.Must(vm.WaitSSH(Timeout))
	s.Must(vm.Reboot(Timeout))
	s.Say("%s has rebooted", vm.Name)
}

// Deploy keeps one pod on a node, with a shell script as its program and the node's hostPath at /host.
func (s *Scene) Deploy(name, node, hostPath, script string) {
	s.T.Helper()
	file := filepath.Join(s.Lab.Dir(), name+".yaml")
	s.Must(os.WriteFile(file, fmt.Appendf(nil, `
apiVersion: apps/v1
kind: Deployment
metadata: {name: %[1]s}
spec:
  selector: {matchLabels: {app: %[1]s}}
  template:
    metadata: {labels: {app: %[1]s}}
    spec:
      nodeSelector: {kubernetes.io/hostname: %[2]q}
      terminationGracePeriodSeconds: 120
      volumes: [{name: host, hostPath: {path: %[3]q, type: DirectoryOrCreate}}]
      containers:
        - {name: main, image: "standin.test/busybox:1", command: [sh, -c, %[4]q],
           volumeMounts: [{name: host, mountPath: /host}]}
`, name, node, hostPath, script), 0o644))
	s.MustKubectl("apply", "-f", file)
	s.AwaitPod(name)
}

// AwaitPod waits until the one pod of a Deploy is ready, and returns its UID.
func (s *Scene) AwaitPod(name string) string {
	s.T.Helper()
	get := []string{"get", "pods", "-l", "app=" + name, "-o"}
	s.AwaitKubectl("the pod "+name+" is ready", "true",
		append(get, "jsonpath={.items[*].status.containerStatuses[0].ready}")...)
	return s.MustKubectl(append(get, "jsonpath={.items[*].metadata.uid}")...)
}
