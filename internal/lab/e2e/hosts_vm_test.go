//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const sleeper = "[Service]\nExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target\n"

// ownSettings are those of an entry under nodes. The sysctl of sunrpc is there only with that module.
var ownSettings = fmt.Sprintf(`
    packages: [lab-ups]
    files:
      - {path: /etc/whose, content: hunter2, mode: "0600"}
      - {path: /etc/systemd/system/mine@.service, content: %q}
    host:
      sysctl: {fs.inotify.max_user_instances: 1024, vm.swappiness: 13, sunrpc.tcp_slot_table_entries: 64,
        net.ipv4.ip_forward: 1}
      modules: [iscsi_tcp, sunrpc]
      ntp: [192.0.2.123]
      units: [lab-ups, mine@a.service]
      ca-certificates: [lan-ca.pem]`, sleeper)

// hostChecks are what the system's own tools say with ownSettings, and without.
var hostChecks = []struct{ command, with, without string }{
	{"sysctl -n fs.inotify.max_user_instances", "1024", "128"},
	{"sysctl -n vm.swappiness", "13", "12"},
	{"sysctl -n sunrpc.tcp_slot_table_entries | grep -cx 64", "1", "0"},
	{"lsmod | grep -c '^iscsi_tcp '", "1", "0"},
	{"timedatectl show-timesync --value -p SystemNTPServers", "192.0.2.123", ""},
	{"busctl call net.connman / net.connman.Clock GetProperties | grep -c 'TimeUpdates. s .manual'", "1", "0"},
	{"systemctl is-active lab-ups mine@a", "active active", "inactive inactive"},
	{"systemctl is-enabled lab-ups mine@a", "enabled enabled", "not-found not-found"},
	{"find /etc/systemd/system /etc/ssl/certs -xtype l | grep -cE 'lab-ups|mine|prole'", "0", "0"},
	{"openssl verify /etc/lan-ca.pem | grep -c OK", "1", "0"},
	{"dpkg --get-selections lab-ups lab-lib | grep -cw install", "2", "0"},
	{"cat /etc/whose", "hunter2", "everyone"},
	{"grep -rl hunter2 /etc | grep -cm1 .", "1", "0"},
	{"systemctl --failed --no-legend", "", ""},
}

func wantHostSettings(t *testing.T, s *scenario.Scene, vm *lab.VM, with bool) {
	t.Helper()
	var script string
	for _, check := range hostChecks {
		script += "echo \"=$( (" + check.command + ") 2>/dev/null | xargs)\"\n"
	}
	for i, got := range strings.Split(s.Run(vm, script), "\n") {
		check := hostChecks[i]
		want := check.without
		if with {
			want = check.with
		}
		if got = got[1:]; got != want {
			t.Errorf("on %s, %s printed %q, want %q", vm.Name, check.command, got, want)
		}
	}
}

// servePackages returns the line for sources.list.
func servePackages(t *testing.T, s *scenario.Scene, packages ...debs.Package) string {
	mirror, site := &debs.Mirror{Dir: s.Lab.Dir()}, s.LAN.Host("mirror")
	s.Must(mirror.Publish(packages...))
	var listener net.Listener
	s.Must(site.Do(func() (err error) {
		listener, err = net.Listen("tcp4", ":80")
		return err
	}))
	t.Cleanup(func() { _ = listener.Close() })
	go func() { _ = http.Serve(listener, http.FileServer(http.Dir(mirror.Dir))) }()
	return debs.Source("http://" + site.Addr.String())
}

func TestHostsSettingsComeAndGo(t *testing.T) {
	s := newVMScene(t, "")
	s.Timeout = 10 * time.Minute
	source := servePackages(t, s, debs.Package{Name: "lab-lib", Version: "1"}, debs.Package{
		Name: "lab-ups", Version: "1", Control: "Depends: lab-lib\n",
		Files: map[string]string{"usr/lib/systemd/system/lab-ups.service": sleeper},
	})
	ca := filepath.Join(filepath.Dir(s.Config), "lan-ca.pem")
	_, err := s.Laptop.Output(labtest.Tool(t, "openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes",
		"-subj", "/CN=LAN", "-keyout", ca+".key", "-out", ca)
	s.Must(err)
	configure := func(one, two string) {
		s.Configure(fmt.Sprintf(`
files:
  - {path: /etc/apt/sources.list, content: %q}
  - {path: /etc/lan-ca.pem, source: lan-ca.pem}
  - {path: /etc/whose, content: everyone}
host: {sysctl: {vm.swappiness: 11}}
boards: {x86: {host: {sysctl: {vm.swappiness: 12}}}, rpi4: {packages: [not-for-a-pc]}}
nodes:
  - match: serial-one
    name: one%s
  - match: serial-two
    name: two%s`, source, one, two))
	}
	const argument = "\n    kernel-args: [lab.own=1]"
	wantArgument := func(with, without *lab.VM) {
		t.Helper()
		const count = "grep -c lab.own=1 /proc/cmdline || true"
		if s.Run(with, count) != "1" || s.Run(without, count) != "0" {
			t.Errorf("want the kernel argument on %s alone", with.Name)
		}
	}
	applyTo := func(name string) string {
		t.Helper()
		out, err := s.CLI("apply", name, "--yes")
		if s.Say("%s", out); err != nil {
			t.Errorf("apply %s: %v", name, err)
		}
		return out
	}

	s.Say("from an image, which has a bad module for the second machine")
	configure(argument+ownSettings, "\n    host: {modules: [no_such]}")
	image := s.Build("x86", config.RoleAgent)
	boot := func(name string) *lab.VM {
		return s.Boot(lab.VMConfig{
			Name: name, Serial: "serial-" + name, Image: image, CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024,
		})
	}
	one, two := boot("one"), boot("two")
	s.ExpectBoots(2, one)
	s.ExpectBoots(1, two)
	startServer(s)
	warned := s.AwaitStatus(two.Addr, "has joined, and warns", func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && warns(m, reason.HostSettingFailed)
	})
	wantContains(t, "its status", warned.String(), "module no_such")
	s.AwaitJoined(one.Addr)
	s.AwaitRun(one, "it has come to the last setting", "cat /var/lib/connman/settings", "TimeUpdates=manual")
	wantHostSettings(t, s, one, true)
	wantHostSettings(t, s, two, false)
	wantArgument(one, two)
	wantContains(t, "a dry run", output(s, "apply", "one", "--dry-run"), "nothing to change")

	s.Say("by apply, from the first machine to the second")
	configure(argument, ownSettings)
	wantContains(t, "a dry run", output(s, "apply", "two", "--dry-run"), "+ packages: lab-ups",
		"+ host.sysctl.vm.swappiness: 13", "+ host.modules: iscsi_tcp", "+ host.ntp: 192.0.2.123",
		"+ host.units: mine@a.service", "prole-lan-ca-", "/etc/whose", "k3s")
	const k3sProcess = "systemctl show --value -p MainPID k3s-agent"
	untrusting := s.Run(two, k3sProcess)
	if out := applyTo("one") + applyTo("two"); strings.Contains(out, "hunter2") {
		t.Error("apply shows a secret")
	}
	wantHostSettings(t, s, one, false)
	wantHostSettings(t, s, two, true)
	if s.Run(two, k3sProcess) == untrusting {
		t.Error("k3s has not read the new CA")
	}
	if found := s.Run(one, "grep -rl hunter2 /var/lib/prole/data/prole/node || true"); found != "" {
		t.Errorf("the secret's former owner keeps it in %s", found)
	}
	if got := s.Run(one, "sysctl -n net.ipv4.ip_forward"); got != "1" {
		t.Errorf("forwarding is %s", got)
	}

	s.Say("a unit that fails, beside a good sysctl")
	configure(argument+`
    files: [{path: /etc/systemd/system/bad.service, content: "[Service]\nExecStart=false\n"}]
    host: {units: [bad], sysctl: {fs.inotify.max_user_instances: 256}}`, ownSettings)
	if _, err := s.CLI("apply", "one", "--yes"); err == nil || !strings.Contains(err.Error(), "unit bad.service") {
		t.Fatalf("apply of a unit that fails: %v", err)
	}
	s.AwaitRun(one, "the sysctl is undone", "sysctl -n fs.inotify.max_user_instances", "128")
	s.AwaitJoined(one.Addr)
	wantHostSettings(t, s, one, false)

	s.Say("dropped from the second machine, with no reboot")
	configure(argument, "")
	applyTo("two")
	wantHostSettings(t, s, two, false)
	if one.Boots() != 2 || two.Boots() != 1 {
		t.Errorf("the machines have started %d and %d times", one.Boots(), two.Boots())
	}

	s.Say("the kernel argument, from the first machine to the second")
	s.ExpectBoots(3, one, two)
	configure("", argument)
	applyTo("one")
	applyTo("two")
	wantArgument(two, one)
}
