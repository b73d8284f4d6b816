//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// uptimeOf finds the first line that has a text, in a journal or a log whose lines begin with the guest's uptime.
func uptimeOf(t *testing.T, log, text string) float64 {
	t.Helper()
	match := regexp.MustCompile(`(?m)^\[? *(\d+\.\d+).*` + regexp.QuoteMeta(text)).FindStringSubmatch(log)
	if match == nil {
		t.Fatalf("no line has %q:\n%s", text, log)
	}
	seconds, _ := strconv.ParseFloat(match[1], 64)
	return seconds
}

// farewell is a pod that notes when it is told to stop, and again once it has taken 8 seconds to save.
func farewell(name string) string {
	return strings.ReplaceAll(`note() { echo $(cat /proc/uptime) NAME $1 >>/host/log; }
trap 'note told; sleep 8; note saved; exit' TERM
while :; do sleep 1; done`, "NAME", name)
}

// unevictable are a pod with no controller, which has a preStop hook, and that of a DaemonSet.
func unevictable(node string) string {
	spec := func(name, more string) string {
		return fmt.Sprintf(`{nodeSelector: {kubernetes.io/hostname: %q}, terminationGracePeriodSeconds: 120,
  volumes: [{name: host, hostPath: {path: /var/lib/rancher/pods}}],
  containers: [{name: main, image: "standin.test/busybox:1", command: [sh, -c, %q],
    volumeMounts: [{name: host, mountPath: /host}], %s}]}`,
			node, farewell(name), more)
	}
	const hook = `lifecycle: {preStop: {exec: {command: [sh, -c, ` +
		`"echo $(cat /proc/uptime) loose hooked >>/host/log"]}}}`
	return `---
{apiVersion: v1, kind: Pod, metadata: {name: loose, labels: {app: loose}}, spec: ` + spec("loose", hook) + `}
---
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: daemon}, spec: {selector: {matchLabels: {app: daemon}},
  template: {metadata: {labels: {app: daemon}}, spec: ` + spec("daemon", "") + `}}}`
}

// lastShutdown prints what the units and the pods have noted, and clears the pods' notes.
const lastShutdown = "journalctl -b -1 -o short-monotonic -u prole-drain -u k3s-agent | grep -v 'k3s\\['; " +
	"cat /var/lib/rancher/pods/log; : >/var/lib/rancher/pods/log"

func TestLifecycleDrainsABootedMachine(t *testing.T) {
	onOneCore(t)
	const deadline = 60
	s := newVMScene(t, "drain: {timeout: "+strconv.Itoa(deadline)+"s}")
	data := s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB})
	vm := s.Boot(lab.VMConfig{Name: "agent", Image: s.Build("x86", config.RoleAgent), Disks: []*lab.Disk{data}})
	server := startServer(s)
	name := s.AwaitJoined(vm.Addr).Name
	s.AwaitReady(name)
	s.Deploy("web", name, "/var/lib/rancher/pods", farewell("web"))
	s.Deploy("held", name, "/var/lib/rancher/pods", farewell("held"))
	s.MustKubectl("create", "pdb", "held", "--selector", "app=held", "--min-available", "1")
	apply(s, unevictable(name))
	awaitPods := func() { s.AwaitRun(vm, "the four pods run", "pgrep -cf '^sh -c note'", "4") }
	wantAllSaved := func(log string) {
		t.Helper()
		for _, pod := range []string{"web", "held", "loose", "daemon"} {
			told, saved := uptimeOf(t, log, pod+" told"), uptimeOf(t, log, pod+" saved")
			s.Say("%s was told at %.1f s, and had saved at %.1f s", pod, told, saved)
			if pod != "daemon" && saved > uptimeOf(t, log, "daemon told") {
				t.Errorf("the DaemonSet's pod did not outlast %s:\n%s", pod, log)
			}
		}
		if uptimeOf(t, log, "loose hooked") > uptimeOf(t, log, "loose told") {
			t.Errorf("the preStop hook did not come first:\n%s", log)
		}
	}
	awaitPods()
	wantContains(t, "the containers' cgroups",
		s.Run(vm, "cat /proc/$(pgrep -f '^sh -c note' | head -n1)/cgroup"), ".scope")

	s.Say("a reboot, with one pod free to go, one that a budget holds, and two that are never evicted")
	mustCLI(s, "reboot", name)
	log := s.Run(vm, lastShutdown)
	wantAllSaved(log)
	cordoned, stopped := uptimeOf(t, log, "cordoned"), uptimeOf(t, log, "Stopping k3s-agent")
	if uptimeOf(t, log, "web told") < cordoned || stopped < uptimeOf(t, log, "web saved") {
		t.Errorf("the free pod was not evicted between the cordon and k3s's end:\n%s", log)
	}
	if held := stopped - cordoned; held < deadline-15 || held > deadline+15 || uptimeOf(t, log, "held told") < stopped {
		t.Errorf("the budget held the reboot for %.0f s, or did not hold its pod:\n%s", held, log)
	}

	s.Say("a reboot, with an administrator's cordon and the API out of reach")
	awaitPods()
	s.MustKubectl("cordon", name)
	server.LinkDown()
	s.Reboot(vm)
	server.LinkUp()
	s.AwaitJoined(vm.Addr)
	log = s.Run(vm, lastShutdown)
	wantAllSaved(log)
	delay := uptimeOf(t, log, "Stopping k3s-agent") - uptimeOf(t, log, "Stopping prole-drain")
	s.Say("the drain delayed that shutdown by %.1f s", delay)
	if delay > deadline/2 {
		t.Errorf("with the API down, the drain waited:\n%s", log)
	}

	s.Say("the cordon outlasts that, and the power button, which drains")
	s.MustKubectl("delete", "pdb", "held")
	vm.PowerButton()
	s.Must(vm.WaitOff(scenario.Timeout))
	if strings.Contains(vm.Console(0), "Waiting for process") {
		t.Error("a shutdown has waited for a leftover container or shim")
	}
	super := runTool(t, "dumpe2fs", "-h", data.Path)
	if !regexp.MustCompile(`state: +clean`).MatchString(super) || strings.Contains(super, "needs_recovery") {
		t.Errorf("the data disk is not clean:\n%s", super)
	}
	vm.PowerOn()
	s.AwaitJoined(vm.Addr)
	log = s.Run(vm, lastShutdown)
	if !strings.Contains(log, "drained") ||
		s.MustKubectl("get", "node", name, "-o", "jsonpath={.spec.unschedulable}") != "true" {
		t.Errorf("the node did not drain, or lifted the cordon:\n%s", log)
	}
}

func TestLifecycleKeepsK3sAndResetsABootedMachine(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, "")
	image := s.Build("x86", config.RoleAgent)
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: image, Disks: []*lab.Disk{s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB})},
	})
	startServer(s)
	name := s.AwaitJoined(vm.Addr).Name
	node := nodeUID(s, name)

	s.Say("k3s is replaced as the upgrade controller does it: a copy over the file, and SIGTERM")
	s.Must(vm.Put("/var/tmp/new", s.StandInAs(newerK3s), 0o755))
	s.Run(vm, "cp -f /var/tmp/new /usr/local/bin/k3s; kill $(systemctl show -P MainPID k3s-agent)")
	wantUpgraded := func() {
		t.Helper()
		s.AwaitStatus(vm.Addr, "runs the new k3s", func(m protocol.Status) bool {
			return m.State == protocol.StateJoined && m.K3sVersion == newerK3s
		})
		wantContains(t, "the running k3s",
			s.Run(vm, "/proc/$(systemctl show -P MainPID k3s-agent)/exe --version"), newerK3s)
	}
	wantUpgraded()
	s.Reboot(vm)
	wantUpgraded()
	vm.PowerCut()
	vm.Reflash(image)
	vm.PowerOn()
	wantUpgraded()

	s.Say("a reset, with a pod running and a volume mounted for another")
	s.AwaitReady(name)
	s.Deploy("web", name, "/var/lib/rancher/k3s/storage/pvc",
		"echo kept >/host/file; trap exit TERM; while :; do sleep 1; done")
	// On the data disk, since the guard stops k3s when a link leads to the card.
	const (
		volume = paths.DataMount + "/volume"
		sums   = "cd " + volume + " && find . -type f | sort | xargs sha256sum"
	)
	before := s.Run(vm, "d="+volume+`; v=/var/lib/kubelet/plugins/lab/mount; mkdir -p $d $v &&
		cp -r /etc/systemd $d && mount --bind $d $v &&
		ln -s $d /var/lib/kubelet/link && `+sums)
	if out, err := vm.Run("prole-firstboot reset"); err == nil || !strings.Contains(out, "will be drained") {
		t.Errorf("a reset with nobody to ask: %v\n%s", err, out)
	}
	s.Say("%s", s.Run(vm, "prole-firstboot reset --dry-run"))
	s.AwaitPod("web")
	if nodeUID(s, name) != node {
		t.Error("a dry run changed the Node")
	}
	s.Run(vm, "prole-firstboot reset --yes")
	wantGone(t, s, name)
	if after := s.Run(vm, sums); after != before || strings.Count(after, "\n") < 5 {
		t.Errorf("the volume had:\n%s\nand has:\n%s", before, after)
	}
	left := s.Run(vm, "ls -A /var/lib/kubelet; ls /sys/class/net | grep -E 'cni|veth'; "+
		"pgrep -l 'k3s|kubelet|containerd'; cat /var/lib/rancher/k3s/storage/pvc/file")
	if left != "kept" {
		t.Errorf("want only the local volume's file, and found:\n%s", left)
	}
	s.Run(vm, "systemctl start prole-firstboot")
	s.AwaitReady(name)
	s.AwaitPod("web")

	s.Say("an uninstall")
	s.Run(vm, "prole-firstboot reset --uninstall --yes")
	wantGone(t, s, name)
	s.Reboot(vm)
	if left := s.Run(vm, "ls /usr/local/bin; systemctl list-unit-files --no-legend 'prole*' 'k3s*'; "+
		"systemctl is-system-running --wait; true"); left != "running" {
		t.Errorf("want a healthy system with nothing of ours, and found:\n%s", left)
	}
}
