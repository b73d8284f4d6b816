package imagebuild

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Where the partitions of fixture.RaspiOSTrixie begin.
const (
	trixieFAT  = 4 << 20
	trixieRoot = 38 << 20
)

func tool(t *testing.T, stdin, name string, args ...string) {
	t.Helper()
	cmd := exec.Command(labtest.Tool(t, name), args...)
	cmd.Stdin, cmd.Env = strings.NewReader(stdin), append(os.Environ(), "MTOOLS_SKIP_CHECK=1")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
}

func debugfs(t *testing.T, image, script string) {
	t.Helper()
	tool(t, script, "debugfs", "-w", "-f", "-", fmt.Sprint(image, "?offset=", trixieRoot))
}

// pastFiles are what a Raspberry Pi OS holds once someone has set it up.
var pastFiles = map[string]string{
	"/boot/firmware/user-data": "#cloud-config\nusers: [{name: pi, lock_passwd: false, passwd: SECRET}]\n" +
		"ssh_pwauth: true\n",
	"/boot/firmware/cmdline.txt": "root=/dev/sda2 rootwait systemd.unified_cgroup_hierarchy=0 overlayroot=tmpfs " +
		"systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target\n",
	"/boot/firmware/firstrun.sh":                                "echo pi:SECRET | chpasswd\n",
	"/etc/NetworkManager/system-connections/wired.nmconnection": "[ipv4]\nmethod=manual\naddress1=192.0.2.50/24\n",
	"/etc/NetworkManager/system-connections/home.nmconnection":  "[wifi-security]\npsk=SECRET\n",
	"/etc/dhcpcd.conf":                            "interface eth0\nstatic ip_address=192.0.2.50/24\n",
	"/home/pi/.ssh/authorized_keys":               "ssh-ed25519 SECRET\n",
	"/var/lib/tailscale/files/a/tailscaled.state": "SECRET",
	"/etc/fstab": "/dev/sda1 /mnt/usb vfat defaults 0 2\nUUID=9 /mnt/old ext4 defaults 0 2\nUUID=8 none swap sw 0 0\n" +
		"PARTUUID=0a1b2c3d-01 /boot/firmware vfat defaults 0 2\nPARTUUID=0a1b2c3d-02 / ext4 ro 0 1\n",
}

func usedBase(t *testing.T, more ...fixture.Option) string {
	for path, text := range pastFiles {
		more = append(more, fixture.File(path, text))
	}
	return fixture.Build(t, fixture.RaspiOSTrixie, more...)
}

func TestUsedBaseLosesItsPast(t *testing.T) {
	t.Parallel()
	const manifest = "/var/lib/rancher/k3s/server/manifests/a.yaml"
	w := newWorkspace(t, plainConfig)
	base := usedBase(t, fixture.File(manifest, "kind: Namespace\n"), fixture.File("/boot/firmware/deleted", "SECRET"),
		fixture.File("/deleted", strings.Repeat("SECRET", 1<<18)))
	tool(t, "", "mdel", "-i", fmt.Sprint(base, "@@", trixieFAT), "::deleted")
	debugfs(t, base, "rm /deleted\nzap_block -f <8> -p 0x5a 900\n")
	o := w.local(fixture.RaspiOSTrixie, base, "out.img")
	said := strings.Join(w.build(o).Warnings, "\n")
	fixture.Fsck(t, o.Output)

	image := read(t, o.Output)
	for _, text := range []string{"SECRET", "192.0.2.50", "ssh_pwauth", strings.Repeat("\x5a", 4096)} {
		if bytes.Contains(image, []byte(text)) {
			t.Errorf("%.10s is still in the image's blocks", text)
		}
	}
	for path := range pastFiles {
		if !strings.Contains(said, strings.TrimSuffix(path, "/a/tailscaled.state")) {
			t.Errorf("the build does not name %s:\n%s", path, said)
		}
	}
	after := contents(t, o.Output)
	const cmdline = "root=PARTUUID=0a1b2c3d-02 rootwait cgroup_memory=1 cgroup_enable=memory\n"
	if got := after["/boot/firmware/cmdline.txt"]; got != cmdline {
		t.Errorf("cmdline.txt is %q", got)
	}
	if after[manifest] == "" {
		t.Error("the base's manifest is gone")
	}

	units := t.TempDir()
	generate := exec.Command(labtest.Tool(t, "/usr/lib/systemd/system-generators/systemd-fstab-generator"), units,
		units, units)
	generate.Env = []string{"SYSTEMD_FSTAB=" + w.write("fstab", []byte(after["/etc/fstab"])), "SYSTEMD_PROC_CMDLINE=",
		"SYSTEMD_LOG_TARGET=console"}
	out, err := generate.CombinedOutput()
	required, _ := filepath.Glob(units + "/*.requires/*")
	wanted, _ := filepath.Glob(units + "/*.wants/mnt-*")
	if got := strings.Join(required, " "); err != nil || len(wanted) != 1 || strings.Contains(got, "mnt-") ||
		strings.Contains(got, ".swap") {
		t.Errorf("systemd requires %q and wants %q: %v\n%s", required, wanted, err, out)
	}
}

func TestStockBasesLoseOnlyDefaultPasswords(t *testing.T) {
	t.Parallel()
	for _, layout := range fixture.Layouts {
		w := newWorkspace(t, plainConfig)
		o := w.local(layout, fixture.Build(t, layout), "out.img")
		o.DryRun = true
		for _, said := range w.build(o).Warnings {
			if strings.Contains(said, "took out") && !strings.Contains(said, "cloud-init's chpasswd (") {
				t.Errorf("%s: %s", layout, said)
			}
		}
	}
}

func TestUnreplayedJournalGetsTheCommandThatRepairsIt(t *testing.T) {
	t.Parallel()
	for _, packed := range []bool{false, true} {
		w := newWorkspace(t, plainConfig)
		base := w.path("pi's $card.img")
		must(t, os.Rename(fixture.Build(t, fixture.RaspiOSTrixie), base))
		debugfs(t, base, "journal_open\njournal_write -b 8000 "+w.write("block", make([]byte,
			4096))+"\njournal_close\n")
		if packed {
			tool(t, "", "zstd", "-q1", "--rm", base)
			base += ".zst"
		}
		o := w.local(fixture.RaspiOSTrixie, base, "out.img")
		o.DryRun = packed
		_, err := w.try(o)
		if err == nil || !strings.Contains(err.Error(), "journal") {
			t.Fatalf("got %v", err)
		}
		advice, command, _ := strings.Cut(hint.Next(err), "\n")
		path := filepath.Dir(labtest.Tool(t, "e2fsck")) + ":" + os.Getenv("PATH")
		tool(t, "", "env", "PATH="+path, "sh", "-c", command)
		_, o.Base, _ = strings.Cut(advice, "--base ")
		o.DryRun = false
		w.build(o)
		fixture.Fsck(t, o.Output)
	}
}

func TestFilesLeaveConfigTxtToItsKey(t *testing.T) {
	t.Parallel()
	for _, layout := range []fixture.Layout{fixture.RaspiOSTrixie, fixture.DebianCloud} {
		w := newWorkspace(t, plainConfig+"files: [{path: /boot/firmware/config.txt, content: dtparam=pciex1}]\n")
		o := w.local(layout, fixture.Build(t, layout), "out.img")
		if _, err := w.try(o); hint.ExitCode(err) != 2 || !strings.Contains(hint.Next(err), "config-txt") {
			t.Errorf("%s: %v", layout, err)
		}
		w.write("prole.yaml", []byte(plainConfig+"config-txt: [dtparam=pciex1]\n"))
		w.build(o)
		config := contents(t, o.Output)["/boot/firmware/config.txt"]
		added := strings.HasPrefix(config, "dtparam=audio=on\n") && strings.Contains(config, "[all]\ndtparam=pciex1\n")
		if pi := layout.Board() != "x86"; added != pi || !pi && config != "" {
			t.Errorf("%s: config.txt is %q", layout, config)
		}
	}
}

func TestFilesMayHoldAManifestForK3s(t *testing.T) {
	t.Parallel()
	const manifest = "/var/lib/rancher/k3s/server/manifests/a.yaml"
	w := newWorkspace(t, plainConfig+"files: [{path: "+manifest+", content: 'kind: Namespace'}]\n")
	o := w.local(fixture.RaspiOSTrixie, fixture.Build(t, fixture.RaspiOSTrixie), "out.img")
	if said := strings.Join(w.build(o).Warnings, "\n"); strings.Contains(said, manifest) {
		t.Errorf("the build warns: %s", said)
	}
	if contents(t, o.Output)[manifest] == "" {
		t.Error("the image lacks the manifest")
	}
}
