//go:build linux

package apply

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/service"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

const mixed = `
files: [{path: /etc/whose, source: shared}, {path: /etc/shared, source: shared}]
boards:
  rpi4: {config-txt: [board=4]}
  rpi5: {config-txt: [board=5]}
nodes:
  - match: serial-a
    kernel-args: [own=a]
    config-txt: [own=a]
    packages: [nut-client]
    files: [{path: /etc/whose, content: secret of a}]
  - {name: a2, files: [{path: /etc/of-a2, content: secret of a2}], host: {modules: [cp210x]}}
  - {match: serial-c, files: [{path: /etc/udev/rules.d/99-stick.rules, content: a rule}]}
  - {match: serial-d, host: {modules: [cp210x], sysctl: {vm.swappiness: 1}}}
`

// flashedPi has an image of mixed.
func flashedPi(t *testing.T, serial string) *nodetest.Machine {
	labtest.Root(t) // a plan gives files to root
	m, dir := nodetest.New(t), t.TempDir()
	m.Run = func(context.Context, string, ...string) ([]byte, error) { return nil, nil }
	for name, text := range map[string]string{
		"/etc/passwd": "root:x:0:0::/root:/bin/sh\n", "/etc/shadow": "root:*:::::::\n", "/etc/group": "root:x:0:\n",
		"/boot/firmware/kernel8.img": "kernel", "/boot/firmware/config.txt": "arm_64bit=1\n",
		"/boot/firmware/cmdline.txt": "root=/dev/sda2\n", "/proc/device-tree/serial-number": serial,
		"/proc/self/mountinfo": "1 1 0:1 / / rw - ext4 none rw\n", paths.NodeBinary: "program",
		"/sys/class/net/eth0/type": "1", "/sys/class/net/eth0/device/uevent": "",
	} {
		m.Put(name, text)
	}
	must(t, os.WriteFile(filepath.Join(dir, "shared"), []byte("for all"), 0o600))
	image, err := provision.Plan(livefs.Tree(m.Root), provision.Spec{
		Config: nodetest.Must(config.Parse([]byte(mixed), filepath.Join(dir, "prole.yaml"))),
		Board:  nodetest.Must(boards.Lookup("rpi4")),
		Node:   manifest.Manifest{Arch: "arm64", Role: config.RoleAuto, Boot: manifest.Boot{Dir: "/boot/firmware"}},
	})
	must(t, err)
	for _, c := range image.Changes {
		must(t, livefs.Write(m.Root, c))
	}
	must(t, os.RemoveAll(dir))
	return m
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// settle starts the node's program until it runs on, and tells how each start before that has ended.
func settle(t *testing.T, m *nodetest.Machine) string {
	t.Helper()
	var ends []string
	for len(ends) < 5 {
		f := &FirstBoot{K3s: nodetest.Must(service.New(m.Host))}
		must(t, f.Machine.Identify(t.Context()))
		must(t, f.TakeEntry(t.Context()))
		if !f.Loop.Ending() {
			must(t, f.State.Open())
			for range 3 {
				_ = f.TakeEntry(t.Context()) // another entry ends a pass
				if f.Loop.Ending() {
					break
				}
			}
		}
		must(t, f.Warning())
		if !f.Loop.Ending() {
			break
		}
		ends = append(ends, map[bool]string{false: "restart", true: "reboot"}[f.Loop.Rebooting()])
	}
	return strings.Join(ends, " ")
}

func wantFiles(t *testing.T, m *nodetest.Machine, files map[string]string) {
	t.Helper()
	for name, want := range files {
		if got := m.Read(name); !strings.Contains(got, want) || want == "" && m.Exists(name) {
			t.Errorf("%s holds %q, want %q", name, got, want)
		}
	}
}

func TestAPiTakesItsEntryWithOneReboot(t *testing.T) {
	m := flashedPi(t, "serial-a")
	if ends := settle(t, m); ends != "reboot" {
		t.Errorf("the program has ended with %q", ends)
	}
	m.Enrol(config.RoleAgent, state.Member{})
	if ends := settle(t, m); ends != "" {
		t.Errorf("a member has ended with %q", ends)
	}
	wantFiles(t, m, map[string]string{
		"/boot/firmware/cmdline.txt": "own=a", "/boot/firmware/config.txt": "[all]\nboard=4\nown=a\n[all]",
		"/etc/whose": "secret of a", "/etc/shared": "for all", paths.Manifest: "nut-client",
		"/etc/of-a2": "", paths.NodeSettings: "", paths.TrialDir: "",
	})
}

func TestOnlyAFileThatTheBootHasReadTakesAReboot(t *testing.T) {
	for serial, want := range map[string]string{"serial-c": "reboot", "serial-d": "restart"} {
		if ends := settle(t, flashedPi(t, serial)); ends != want {
			t.Errorf("on %s the program has ended with %q, want %q", serial, ends, want)
		}
	}
}

func TestAChangedRuleIsRunOnTheDevicesThatAreThere(t *testing.T) {
	p := planner{nodetest.Must(service.New(flashedPi(t, "serial-b").Host))}
	for name, want := range map[string]string{"99-stick.rules": "udev", "90-prole-wifi.rules": ""} {
		var c change
		c.Files = []protocol.FileChange{{Path: "/etc/udev/rules.d/" + name}}
		if p.planServices(&c, p.State.Manifest); strings.Join(c.Restarts, " ") != want {
			t.Errorf("%s restarts %q, want %q", name, c.Restarts, want)
		}
	}
}

func TestAMachineWithNoEntryOnlyDeletesTheOthers(t *testing.T) {
	m := flashedPi(t, "serial-b")
	m.Enrol(config.RoleAgent, state.Member{})
	if ends := settle(t, m); ends != "" || strings.Contains(m.Read(paths.Manifest), "secret") {
		t.Errorf("the program has ended with %q, and has the manifest:\n%s", ends, m.Read(paths.Manifest))
	}
	wantFiles(t, m, map[string]string{"/etc/whose": "for all", "/etc/of-a2": "", paths.NodeSettings: ""})
}

func TestTheDataDisksNameTakesAnotherEntryOff(t *testing.T) {
	m := flashedPi(t, "serial-b")
	m.Put(paths.Name, "a2")
	settle(t, m)
	wantFiles(t, m, map[string]string{"/etc/of-a2": "secret of a2", "/etc/modules-load.d/zz-prole.conf": "cp210x"})
	m.Enrol(config.RoleAgent, state.Member{})
	if ends := settle(t, m); ends != "restart" {
		t.Errorf("the program has ended with %q", ends)
	}
	wantFiles(t, m, map[string]string{"/etc/of-a2": "", "/etc/modules-load.d": "", paths.NodeSettings: ""})
}

func TestAPowerCutAmongTheWritesIsTakenBack(t *testing.T) {
	m := flashedPi(t, "serial-a")
	torn := []plan.Change{plan.Write("/etc/whose", []byte("torn"), ""), plan.Write(takenFile, []byte("torn"), "")}
	must(t, trial.At(m.Root).Prepare(&trial.Journal{Boots: []string{"earlier"}}, torn))
	m.Put("/etc/whose", "torn")
	m.Put(takenFile, "torn")
	if ends := settle(t, m); ends != "restart reboot" {
		t.Errorf("the program has ended with %q", ends)
	}
	wantFiles(t, m, map[string]string{"/etc/whose": "secret of a", paths.TrialDir: ""})
}
