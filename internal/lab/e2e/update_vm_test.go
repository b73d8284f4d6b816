//go:build linux && e2e && vm

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/image/disk"
	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// The port gives each machine one pod.
const servedOnBoth = `{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 2,
  selector: {matchLabels: {app: web}}, template: {metadata: {labels: {app: web}}, spec: {
    nodeSelector: {lab: vm}, hostNetwork: true, terminationGracePeriodSeconds: 1,
    containers: [{name: web, image: "standin.test/busybox:1", command: [httpd, -f, -p, "8080", -h, /],
      ports: [{containerPort: 8080}],
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 3, timeoutSeconds: 20, failureThreshold: 20}}]}}}}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: web},
  spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}}`

const labKernel = "6.99.0+lab-amd64"

// kernelUpdate is the image's own kernel and initramfs under a newer name, since emulation would take minutes over
// making an initramfs. Its script has the real update-grub write a grub.cfg without our arguments.
func kernelUpdate(s *scenario.Scene, image, release string) []debs.Package {
	file, err := os.Open(image)
	s.Must(err)
	defer file.Close()
	opened, err := disk.Open(file)
	s.Must(err)
	kernel, err := opened.Tree().ReadFile("boot/vmlinuz-" + release)
	s.Must(err)
	return []debs.Package{
		{Name: "linux-image-amd64", Version: "99", Control: "Depends: linux-image-" + labKernel + "\n"},
		{Name: "linux-image-" + labKernel, Version: "99", Files: map[string]string{
			"boot/vmlinuz-" + labKernel: string(kernel),
			"DEBIAN/postinst": "#!/bin/sh -e\nln -f /boot/initrd.img-" + release + " /boot/initrd.img-" + labKernel +
				"\nrm -f /etc/default/grub.d/*prole*\nupdate-grub\ncp /boot/grub/grub.cfg /boot/as-generated\n",
		}},
	}
}

// watchWeb asks the machines in turn until the returned function is called, which tells how often none has answered.
func watchWeb(t *testing.T, from *lab.Host, vms []*lab.VM) func() (missed, asked int) {
	client := http.Client{
		Timeout: 20 * time.Second, Transport: &http.Transport{DialContext: from.DialContext, DisableKeepAlives: true},
	}
	answers := func(vm *lab.VM) bool {
		answer, err := client.Get(fmt.Sprintf("http://%s:8080/etc/hostname", vm.Addr))
		return err == nil && answer.Body.Close() == nil && answer.StatusCode == http.StatusOK
	}
	ctx, stop := context.WithCancel(t.Context())
	var missed, asked int
	done := make(chan struct{})
	go func() {
		defer close(done)
		for vms := slices.Clone(vms); ctx.Err() == nil; time.Sleep(time.Second) {
			asked++
			if i := slices.IndexFunc(vms, answers); i < 0 {
				missed++
			} else {
				vms[0], vms[i] = vms[i], vms[0]
			}
		}
	}()
	return func() (int, int) { stop(); <-done; return missed, asked }
}

func TestUpkeepUpdatesBootedMachines(t *testing.T) {
	s := newVMScene(t, "")
	s.Timeout = 8 * time.Minute
	mirror, site := &debs.Mirror{Dir: s.Lab.Dir()}, s.LAN.Host("mirror")
	s.Must(mirror.Publish(debs.Package{Name: "nano", Version: "99", Files: map[string]string{
		"etc/nano-99": "whole",
		"DEBIAN/preinst": "#!/bin/sh\n" +
			"if [ -e /cut-here ]; then rm /cut-here; sync; touch /run/inside-dpkg; sleep 900; fi\n",
	}}))
	var listener net.Listener
	s.Must(site.Do(func() (err error) {
		listener, err = net.Listen("tcp4", ":80")
		return err
	}))
	defer listener.Close()
	var mirrorDown atomic.Bool
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if mirrorDown.Load() {
				http.NotFound(w, r)
				return
			}
			http.FileServer(http.Dir(mirror.Dir)).ServeHTTP(w, r)
		}))
	}()

	s.Configure(fmt.Sprintf("kernel-args: [lab.mine=1]\nfiles: [{path: /etc/apt/sources.list, content: %q}]",
		debs.Source("http://"+site.Addr.String())))
	image := s.Build("x86", config.RoleAgent)
	var vms []*lab.VM
	for _, name := range []string{"one", "two"} {
		vms = append(vms, s.Boot(lab.VMConfig{Name: name, Image: image, CardBus: lab.Virtio, CardSize: 4 * lab.GiB}))
	}
	server, empty := startServer(s), &debs.Mirror{Dir: s.Lab.Dir()}
	s.Must(empty.Publish(debs.Package{Name: "unused", Version: "1"}))
	s.Must(debs.Init(server.Path("/"), empty))
	apply(s, servedOnBoth)
	one := vms[0]
	name := s.AwaitJoined(one.Addr).Name
	release := s.Run(one, "touch /cut-here; uname -r")
	kernel := kernelUpdate(s, image, release)

	s.Say("a power cut inside dpkg, which has first outlived the node's program")
	said := make(chan string, 1)
	update := func(args ...string) {
		out, err := s.CLI(append([]string{"update", "--timeout", "8m"}, args...)...)
		said <- fmt.Sprintln(out, "error:", err)
	}
	go update(name)
	s.Await("dpkg is unpacking", func() error {
		if len(said) > 0 {
			t.Fatalf("the update has ended: %s", <-said)
		}
		_, err := one.Run("test -e /run/inside-dpkg")
		return err
	})
	wantContains(t, "dpkg's cgroup",
		s.Run(one, "systemctl restart prole-firstboot; cat /proc/$(pgrep -xo dpkg)/cgroup || true"), "prole-update")
	one.PowerCut()
	mirrorDown.Store(true)
	one.PowerOn()
	s.ExpectBoots(2, one)
	out := <-said
	s.Say("%s", out)
	wantContains(t, "the update", out, name+": updated 1 package\n", "error: <nil>")
	if got := s.Run(one, "dpkg --audit; dpkg --verify nano; cat /etc/nano-99 || true"); got != "whole" {
		t.Errorf("after the cut: %s", got)
	}

	s.Say("a new kernel, whose script drops our arguments")
	mirrorDown.Store(false)
	s.Must(mirror.Publish(kernel...))
	for _, vm := range vms {
		s.MustKubectl("label", "node", s.AwaitJoined(vm.Addr).Name, "lab=vm")
	}
	s.AwaitKubectl("both pods serve", "2", "get", "deployment", "web", "-o", "jsonpath={.status.readyReplicas}")
	boots, outages := []int{one.Boots(), vms[1].Boots()}, watchWeb(t, s.Laptop, vms)
	update()
	out = <-said
	missed, asked := outages()
	s.Say("%s\nthe workload missed %d of %d requests", out, missed, asked)
	if missed > 0 || strings.Count(out, "rebooted as it runs the kernel "+release) != 2 {
		t.Errorf("want two reboots for the kernel, and no missed request")
	}
	wantContains(t, "the update", out, "server: up to date", "error: <nil>")
	for i, vm := range vms {
		if vm.Boots() != boots[i]+1 {
			t.Errorf("%s has rebooted %d times", vm.Name, vm.Boots()-boots[i])
		}
		wantContains(t, vm.Name+"'s kernel command line", s.Run(vm, "cat /proc/cmdline"),
			"vmlinuz-"+labKernel, "lab.mine=1", "cgroup_enable=memory")
		if got := s.Run(vm, "grep -c lab.mine /boot/as-generated; ls /etc/default/grub.d | grep -c prole; "+
			"dpkg --audit; systemctl --failed --no-legend"); got != "0\n2" {
			t.Errorf("want our arguments dropped and both settings back, and %s has:\n%s", vm.Name, got)
		}
	}
}
