//go:build linux

package reset

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

var everyOption = []Options{{}, {EraseData: true}, {Uninstall: true}, {Uninstall: true, EraseData: true}}

func forEveryOption(t *testing.T, test func(*testing.T, Options)) {
	for _, opts := range everyOption {
		t.Run(fmt.Sprintf("%+v", opts), func(t *testing.T) { test(t, opts) })
	}
}

// wasReset checks what becomes of each kind of file.
func (m *machine) wasReset(opts Options) {
	m.Helper()
	m.gone(slices.Concat(state, identity, []string{"/var/log/containers/web.log"})...)
	kept := foreign
	if opts.EraseData {
		m.gone(append(data, asideDir)...)
	} else {
		kept = slices.Concat(kept, data)
		for _, name := range identity {
			m.holds(asideIn(firstDay, name), name)
		}
	}
	if opts.Uninstall {
		m.gone(installed...)
	} else {
		kept = slices.Concat(kept, installed, []string{dropIn})
		m.holds(paths.BootDiskDir+"/card.json", m.bootRecord)
	}
	for _, name := range kept {
		if m.has(onDisk(name)) {
			m.holds(onDisk(name), name)
		} else {
			m.intact(name)
		}
	}
}

func TestLifecycleResetClearsOnlyWhatIsOurs(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		m.reset(opts)
		m.wasReset(opts)
		for _, b := range paths.Binds {
			if m.mounted(b.Target) == opts.Uninstall {
				t.Errorf("%s: mounted is %v", b.Target, opts.Uninstall)
			}
		}
		for _, name := range []string{firstDay, asideIn(firstDay, memberFile)} {
			if info, err := os.Stat(m.path(name)); err == nil && info.Mode().Perm()&0o077 != 0 {
				t.Errorf("%s has mode %v", name, info.Mode())
			}
		}
		after := m.files()
		m.reset(opts)
		m.sameFiles(after)
	})
}

func TestLifecycleResetSurvivesAnInterruptionAnywhere(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		withPod := func(t *testing.T) *machine {
			m := newMachine(t)
			m.write("/srv/volume/file")
			m.bind("/srv/volume", podDir+"/volumes/local")
			return m
		}
		whole := withPod(t)
		whole.reset(opts)
		want := whole.files()
		n := 0
		for more := true; more && !t.Failed(); n++ {
			t.Run(fmt.Sprint(n), func(t *testing.T) {
				m := withPod(t)
				more = m.interrupt(opts, n)
				m.safeToBoot(opts)
				m.reset(opts)
				m.sameFiles(want)
			})
		}
		if n < len(state) {
			t.Errorf("found only %d points to stop at", n)
		}
	})
}

func (m *machine) safeToBoot(opts Options) {
	m.Helper()
	install, member := k3s.Install{Root: m.Root}, m.has(memberFile)
	missing := func(name string) bool { return !m.has(name) }
	if member && !m.has(keyFile) {
		m.Error("the membership has lost its key")
	}
	if install.Tokens().Read().Token != "" && slices.ContainsFunc(identity, missing) {
		m.Error("k3s could start with a part of its state")
	}
	if !member {
		m.gone(walFile, k3sDir+"/server/db/state.db", "/etc/rancher/node/password", k3sDir+"/agent/client-kubelet.key")
		if opts.Uninstall {
			m.gone("/etc/systemd/system/multi-user.target.wants/prole-firstboot.service")
		}
	}
	if m.has(asideIn(firstDay, walFile)) {
		m.holds(asideIn(firstDay, memberFile), memberFile)
	}
	for _, name := range identity {
		if !opts.EraseData && !m.has(onDisk(name)) {
			m.holds(asideIn(firstDay, name), name)
		}
	}
}

func TestASetAsideIsNeverMixedWithAnother(t *testing.T) {
	for name, member := range map[string]string{
		"another membership": "another", "the same one, copied back": memberFile,
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.reset(Options{})
			m.write(identity...)
			m.put(memberFile, member)
			m.put(walFile, "later")
			m.reset(Options{})
			m.wasReset(Options{})
			m.holds(asideIn(firstDay+".2", memberFile), member)
			m.holds(asideIn(firstDay+".2", walFile), "later")
		})
	}
}

func TestResetWhereRootIsTheDataDisk(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newFlashed(t).enrol(`{"version":1,"key":"k"}`, `{"version":1,"clusterID":"c1","onRoot":true}`)
		m.reset(opts)
		m.wasReset(opts)
	})
}

func TestResetWithTheBindsDown(t *testing.T) {
	m := newMachine(t)
	for _, b := range paths.Binds {
		m.must(unix.Unmount(m.path(b.Target), 0))
	}
	m.reset(Options{})
	m.wasReset(Options{})
	m.holds(onDisk(dropIn), dropIn)
}

func TestResetOfADiskWithNoBinds(t *testing.T) {
	m := newFlashed(t)
	m.write(slices.Concat(state, identity, data, foreign)...)
	m.reset(Options{})
	m.gone(slices.Concat(state, identity)...)
	m.intact(slices.Concat(data, foreign)...)
	m.holds(asideIn(firstDay, walFile), walFile)
}

func TestUninstall(t *testing.T) {
	m := newMachine(t)
	m.put(paths.Manifest,
		"{version: 1, nodes: [{match: a, storage: {mounts: [{path: /mnt/media, device: LABEL=media}]}}]}")
	m.mountPoint("/mnt/media")
	m.tmpfs("/mnt/media")
	m.write("/mnt/media/film")
	m.reset(Options{Uninstall: true})

	for _, change := range units.Changes(0) {
		m.gone(change.Path)
	}
	m.gone("/etc/prole", "/usr/local/bin/kubectl", paths.BootDiskDir+"/card.json",
		"/etc/systemd/system/cri-containerd-.scope.d")
	if !m.has("/usr/local/bin/crictl") || m.reloads != 1 {
		t.Errorf("another's crictl is there: %v; systemd reloaded %d times", m.has("/usr/local/bin/crictl"), m.reloads)
	}
	m.intact("/mnt/media/film")
	for _, dir := range []string{"/mnt/media", paths.DataMount} {
		m.must(unix.Unmount(m.path(dir), 0))
		m.write(dir + "/writable")
	}
	for _, b := range paths.Binds {
		m.write(b.Target + "/writable")
	}
}

func TestAMachineWithNoDataDiskCanOnlyBeUninstalled(t *testing.T) {
	m := newFlashed(t)
	m.write(walFile, paths.NodeBinary)
	m.refuses(Options{}, "no data disk")
	m.reset(Options{Uninstall: true, EraseData: true})
	m.gone(paths.NodeBinary)
	m.intact(walFile)
}

func (m *machine) refuses(opts Options, want string) {
	m.Helper()
	before := m.files()
	_, planErr := m.Plan(m.Context(), opts)
	for _, err := range []error{planErr, m.Apply(m.Context(), opts)} {
		if err == nil || !strings.Contains(err.Error(), want) || hint.Next(err) == "" {
			m.Errorf("got %v, next %q; want %q and a next step", err, hint.Next(err), want)
		}
	}
	m.sameFiles(before)
}

func TestResetRefusesWhenUnsure(t *testing.T) {
	elsewhere := func(dir string) func(*machine) {
		return func(m *machine) {
			m.must(os.Rename(m.path(onDisk(dir)), m.path(paths.DataMount+"/moved")))
			m.link(dir, m.path(paths.DataMount+"/moved"))
		}
	}
	for want, spoil := range map[string]func(*machine){
		"is not mounted":             func(m *machine) { m.must(unix.Unmount(m.path(paths.DataMount), 0)) },
		"is not the data disk's":     func(m *machine) { m.tmpfs("/var/lib/kubelet") },
		"server/db is a link":        elsewhere(k3sDir + "/server/db"),
		"/etc/rancher/k3s is a link": elsewhere("/etc/rancher/k3s"),
		"db/etcd is a link or a":     func(m *machine) { m.tmpfs(k3sDir + "/server/db/etcd") },
		"node manifest":              func(m *machine) { m.put(paths.Manifest, "{") },
	} {
		t.Run(want, func(t *testing.T) {
			m := newMachine(t)
			spoil(m)
			for _, opts := range everyOption {
				m.refuses(opts, want)
			}
		})
	}
}

func TestAFullDiskLosesNothing(t *testing.T) {
	m := newMachine(t)
	m.must(unix.Mount("", m.path(paths.DataMount), "", unix.MS_REMOUNT, "size=1m"))
	_ = os.WriteFile(m.path(paths.DataMount+"/filler"), make([]byte, 1<<20), 0o600) // it cannot fit
	if err := m.Apply(t.Context(), Options{}); !strings.Contains(hint.Next(err), "free") {
		t.Fatalf("got %v, next %q", err, hint.Next(err))
	}
	m.intact(slices.Concat(state, identity)...)
	m.must(os.Remove(m.path(paths.DataMount + "/filler")))
	m.reset(Options{})
	m.wasReset(Options{})
}

func TestPlanSaysWhatHappensAndChangesNothing(t *testing.T) {
	forEveryOption(t, func(t *testing.T, opts Options) {
		m := newMachine(t)
		m.tmpfs(podDir + "/volumes/secret")
		m.tmpfs("/var/lib/kubelet/mine")
		before := m.files()
		p, err := m.Plan(t.Context(), opts)
		m.must(err)
		t.Log(p)
		m.sameFiles(before)

		want := map[string]*[]string{
			"pods' mounts (1)": &p.Goes, "/var/lib/kubelet/mine": &p.Stays, paths.K3sBinary: &p.Stays,
			memberFile: &p.SetAside, "datastore": &p.SetAside, k3sDir + "/storage": &p.Stays, "db/snapshots": &p.Stays,
		}
		if opts.EraseData {
			want[memberFile], want["datastore"] = &p.Goes, &p.Goes
			want[k3sDir+"/storage"], want["db/snapshots"] = &p.Goes, &p.Goes
		}
		if opts.Uninstall {
			want[paths.K3sBinary] = &p.Goes
		}
		for text, section := range want {
			if !strings.Contains(strings.Join(*section, "\n"), text) {
				t.Errorf("%q is not in %q", text, *section)
			}
		}
		if strings.Contains(p.String(), "Set aside in "+firstDay+":") == opts.EraseData ||
			strings.Contains(p.String(), "mount UUID=d15c") != (opts.Uninstall && !opts.EraseData) {
			t.Error("it does not say where the data will be")
		}
		if !m.mounted(podDir + "/volumes/secret") {
			t.Error("it unmounted a volume")
		}
	})
}
