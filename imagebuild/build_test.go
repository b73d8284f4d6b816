package imagebuild

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// fullConfig uses all that can be dropped again. Each of its secrets holds the word SECRET.
const fullConfig = `version: 1
user:
  name: grace
  ssh-keys: [` + graceKey + `]
  password-hash: "$6$SECRET$abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyzabcdefgh"
wifi: {ssid: attic, password: wifi-SECRET, country: GB}
kernel-args: ["usb-storage.quirks=152d:0578:u"]
timezone: Europe/Oslo
files:
  - {path: /home/grace/.config/app/token, content: file-SECRET, mode: "0600", owner: grace}
  - {path: /etc/hosts, content: "192.0.2.1 nas\n"}
cloud-init: {user-data: user-data}
k3s:
  images: [apps.tar]
  server: {etcd-s3-secret-key: k3s-SECRET}
registries:
  configs: {"registry.example.com": {auth: {username: me, password: registry-SECRET}}}
`

func fullWorkspace(t *testing.T, arch string) *workspace {
	w := newWorkspace(t, fullConfig)
	w.write("user-data", []byte("#cloud-config\nruncmd: [echo cloud-SECRET]\n"))
	var archive bytes.Buffer
	members := tar.NewWriter(&archive)
	must(t, members.AddFS(fstest.MapFS{"config.json": {Data: []byte(`{"os":"linux","architecture":"` + arch + `"}`)}}))
	must(t, members.Close())
	w.write("apps.tar", archive.Bytes())
	return w
}

func TestEveryLayout(t *testing.T) {
	for _, layout := range fixture.Layouts {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			w, base := fullWorkspace(t, layout.Arch()), fixture.Build(t, layout)
			baseDigest, o := digest(t, base), w.local(layout, base, "out.img")
			result := w.build(o)
			fixture.Fsck(t, o.Output)
			if digest(t, base) != baseDigest {
				t.Error("the base was changed")
			}

			before, after := contents(t, base), contents(t, o.Output)
			for _, path := range differences(before, after) {
				if !slices.ContainsFunc(result.Changes, func(c plan.Change) bool { return c.Path == path }) {
					t.Errorf("%s changed, but is not in the plan", path)
				}
			}
			for path, content := range after {
				if strings.Contains(content, fixture.DefaultPasswordHash) ||
					strings.Contains(content, "password: ubuntu") {
					t.Errorf("%s holds a default password", path)
				}
				if strings.HasPrefix(path, layout.FATDir()+"/") && strings.Contains(content, "SECRET") {
					t.Errorf("%s is on FAT, and holds a secret", path)
				}
			}
			checkNode(t, layout, after)
		})
	}
}

func differences(a, b map[string]string) []string {
	all := maps.Clone(a)
	maps.Copy(all, b)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(path string) bool {
		x, inA := a[path]
		y, inB := b[path]
		return inA == inB && x == y
	})
}

func checkNode(t *testing.T, layout fixture.Layout, files map[string]string) {
	t.Helper()
	for path, want := range map[string]string{
		paths.NodeBinary:                   string(program(layout.Arch(), "node")),
		paths.K3sBinary:                    string(program(layout.Arch(), "k3s")),
		"/usr/local/bin/kubectl":           "-> k3s",
		"/home/grace/.ssh/authorized_keys": graceKey,
		"/etc/group":                       ":grace\n",
		"/etc/localtime":                   "-> /usr/share/zoneinfo/Europe/Oslo",
		paths.StagedImages + "/apps.tar":   "config.json",
		"/etc/systemd/system/multi-user.target.wants/prole-firstboot.service": "-> ",
		"/etc/systemd/system/multi-user.target.wants/ssh.service":             "-> ",
	} {
		if !strings.Contains(files[path], want) {
			t.Errorf("%s is %q, want %q in it", path, files[path], want)
		}
	}
	m, err := manifest.Parse([]byte(files[paths.Manifest]))
	must(t, err)
	if m.Arch != layout.Arch() || m.Board != layout.Board() || m.Boot.Dir != layout.FATDir() || m.NetworkManager == "" {
		t.Errorf("the manifest is %+v", m)
	}
	bootFiles := slices.Concat(m.Boot.CmdlineFiles, m.Boot.GrubFiles)
	if !slices.ContainsFunc(bootFiles, func(path string) bool {
		return strings.Contains(files[path], "cgroup_enable=memory") &&
			strings.Contains(files[path], "usb-storage.quirks")
	}) {
		t.Errorf("none of %q has the kernel arguments", bootFiles)
	}
	if _, err := trust.ParseCredential([]byte(files[paths.Credential])); err != nil {
		t.Error(err)
	}
}

func TestOwnersModesAndClock(t *testing.T) {
	t.Parallel()
	const layout = fixture.RaspiOSTrixie
	w := fullWorkspace(t, layout.Arch())
	o := w.local(layout, fixture.Build(t, layout), "out.img")
	o.Epoch = time.Unix(1_800_000_000, 0)
	w.build(o)
	for path, want := range map[string]fixture.Inode{
		paths.NodeBinary:                   {Mode: 0o755},
		paths.Manifest:                     {Mode: 0o600},
		paths.Credential:                   {Mode: 0o600},
		paths.ClockEpoch:                   {Mode: 0o644},
		"/etc/shadow":                      {Mode: 0o640, GID: 42},
		"/etc/sudoers.d/zz-prole":          {Mode: 0o440},
		"/home/grace/.ssh/authorized_keys": {Mode: 0o600, UID: 1001, GID: 1001},
		"/home/grace/.config":              {Mode: fs.ModeDir | 0o755, UID: 1001, GID: 1001},
	} {
		want.ModTime = o.Epoch.Unix()
		if got := fixture.Stat(t, o.Output, path); got != want {
			t.Errorf("%s is %+v, want %+v", path, got, want)
		}
	}
	for path, content := range contents(t, o.Output) {
		if strings.Contains(content, "SECRET") && fixture.Stat(t, o.Output, path).Mode&0o004 != 0 {
			t.Errorf("anyone can read the secret in %s", path)
		}
	}

	report, err := Inspect(t.Context(), o.Output, nil)
	must(t, err)
	shown, err := json.Marshal(report)
	must(t, err)
	if bytes.Contains(shown, []byte("SECRET")) || report.Node.WiFi != "attic" || len(report.Node.SSHKeys) != 1 {
		t.Errorf("inspect shows %s", shown)
	}
}

func TestSameInputsSameBytes(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianPi
	w, base := fullWorkspace(t, layout.Arch()), fixture.Build(t, layout)
	first := w.local(layout, base, "first.img")
	w.build(first)
	want := digest(t, first.Output)
	time.Sleep(time.Second) // so that a timestamp taken from the clock would differ

	packed := w.path("packed")
	for _, command := range [][]string{
		{"sh", "-c", `"$0" -0 -T2 <"$1" >"$2"`, labtest.Tool(t, "xz"), base, packed},
		{labtest.Tool(t, "zstd"), "-qf", base, "-o", packed},
		{labtest.Tool(t, "qemu-img"), "convert", "-c", "-O", "qcow2", base, packed},
	} {
		if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command, err, out)
		}
		must(t, os.Chtimes(w.path("user-data"), time.Now(), time.Now()))
		again := w.local(layout, packed, "again.img")
		w.build(again)
		if digest(t, again.Output) != want {
			t.Errorf("the base from %q gives other bytes", command)
		}
	}
}

func TestRebuildOnOurOwnImage(t *testing.T) {
	for _, layout := range []fixture.Layout{fixture.RaspiOSTrixie, fixture.UbuntuCloud, fixture.DebianPi} {
		t.Run(string(layout), func(t *testing.T) {
			t.Parallel()
			w, base := fullWorkspace(t, layout.Arch()), fixture.Build(t, layout)
			build := func(base, output string) string {
				w.build(w.local(layout, base, output))
				return w.path(output)
			}
			full := build(base, "full.img")
			if changed := differences(contents(t, full), contents(t, build(full, "twice.img"))); len(changed) > 0 {
				t.Errorf("building again with the same config changes %q", changed)
			}

			w.write("prole.yaml", []byte(plainConfig))
			rebuilt := build(full, "rebuilt.img")
			fixture.Fsck(t, rebuilt)
			if changed := differences(contents(t, build(base, "plain.img")), contents(t, rebuilt)); len(changed) > 0 {
				t.Errorf("the earlier config still shows in %q", changed)
			}
			if bytes.Contains(read(t, rebuilt), []byte("SECRET")) {
				t.Error("a dropped secret is still in the image's blocks")
			}
		})
	}
}

func TestUsedSystemLosesItsIdentity(t *testing.T) {
	t.Parallel()
	const layout, id = fixture.RetroPie, "5eed5eed5eed5eed5eed5eed5eed5eed"
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout,
		fixture.File("/etc/machine-id", id), fixture.File("/var/lib/dbus/machine-id", id),
		fixture.File("/etc/ssh/ssh_host_ed25519_key", id), fixture.File("/var/swap", id)), "out.img")
	w.build(o)
	image := read(t, o.Output)
	if bytes.Contains(image, []byte(id)) || bytes.Contains(image, []byte(fixture.DefaultPasswordHash)) {
		t.Error("the base's identity or password is still in the image's blocks")
	}
}

func TestRootGrowsForThePayload(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianCloud
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout, fixture.RootMiB(16)), "out.img")
	large := append(program("amd64", "k3s"), bytes.Repeat([]byte("k3s."), 5<<20)...)
	w.write("k3s", large)
	w.build(o)
	fixture.Fsck(t, o.Output)
	if contents(t, o.Output)[paths.K3sBinary] != string(large) {
		t.Error("k3s is not whole")
	}
}

func TestUnitsPassSystemdsCheck(t *testing.T) {
	t.Parallel()
	const layout = fixture.DebianX86
	w := newWorkspace(t, plainConfig)
	o := w.local(layout, fixture.Build(t, layout), "out.img")
	w.build(o)
	out, err := exec.Command(labtest.Tool(t, "systemd-analyze"), "verify", "--man=no", "--root",
		fixture.Extract(t, o.Output),
		"prole-firstboot.service", "prole-drain.service", "k3s.service", "k3s-agent.service").CombinedOutput()
	if err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
