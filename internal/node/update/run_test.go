//go:build linux

package update

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab/debs"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/apt"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/system"
	"github.com/prole-image/prole-image/internal/provision/bootloader"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	fat       = "/boot/firmware"
	oldKernel = "6.12.9+rpt-rpi-v8"
	newKernel = "6.12.10+rpt-rpi-v8"
)

// pi is a directory with a Pi's boot files, on which the real apt and dpkg work.
type pi struct {
	*nodetest.Machine
	t         *testing.T
	mirror    *debs.Mirror
	unmounted error
}

type bootPartition struct {
	host.Storage
	pi *pi
}

func (b bootPartition) MountBoot(context.Context, string) error { return b.pi.unmounted }

// newPi has these packages installed. They are the config's.
func newPi(t *testing.T, installed ...debs.Package) *pi {
	labtest.Tool(t, "apt-get")
	t.Parallel()
	p := &pi{Machine: nodetest.New(t), t: t, mirror: &debs.Mirror{Dir: t.TempDir()}}
	p.Run = debs.Runner(p.Root)
	p.Storage = func(config.Storage, string, *manifest.InPlace) host.Storage { return bootPartition{pi: p} }
	for name, text := range map[string]string{
		"/proc/sys/kernel/osrelease": oldKernel, "/proc/device-tree/serial-number": "1", "/sys/class/net/.keep": "",
		"/boot/vmlinuz-" + oldKernel: "kernel", "/boot/initrd.img-" + oldKernel: "initramfs",
		fat + "/kernel8.img": "kernel", fat + "/config.txt": "arm_64bit=1\n", fat + "/cmdline.txt": "root=/dev/sda2\n",
	} {
		p.Put(name, text)
	}
	planned := nodetest.Must(bootloader.Plan(livefs.Tree(p.Root), bootloader.Options{
		Board: nodetest.Must(boards.Lookup("rpi4")), FATDir: fat, Arch: "arm64",
		Args: []string{"mine=1"}, ConfigTxt: []string{"dtoverlay=mine"},
	}))
	for _, c := range planned.Changes {
		p.must(livefs.Write(p.Root, c))
	}
	p.Put("/proc/cmdline", p.Read(fat+"/cmdline.txt"))
	own := manifest.Manifest{Version: 1, Board: "rpi4", Arch: "arm64", Boot: planned.Boot}
	for _, pkg := range installed {
		own.Packages = append(own.Packages, pkg.Name+map[bool]string{true: "=1"}[pkg.Name == "pinned"])
	}
	p.Put(paths.Manifest, string(nodetest.Must(own.Marshal())))
	p.must(errors.Join(debs.Init(p.Root, p.mirror), p.mirror.Publish(installed...)))
	p.must(system.Apt(p.Host, nil).Install(t.Context(), own.Packages, func(apt.Changes) error { return nil }))
	p.Put(paths.BootDiskDir+"/packages", strings.Join(own.Packages, " "))
	return p
}

func (p *pi) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

func (p *pi) run(install bool) record {
	p.t.Helper()
	p.must(write(p.Host, request{Update: newUpdate(install)}, requestFile))
	return p.runUnit()
}

func (p *pi) runUnit() record {
	p.t.Helper()
	err := Run(p.t.Context(), p.Host)
	_, last := read(p.Host)
	if !last.Done || (err == nil) != (last.Failure == nil) {
		p.t.Fatalf("the unit has ended with %v, and recorded %+v", err, last)
	}
	return last
}

// update returns the look if that fails, and otherwise the install.
func (p *pi) update(published ...debs.Package) record {
	p.t.Helper()
	p.must(p.mirror.Publish(published...))
	if look := p.run(false); look.Failure != nil {
		return look
	}
	return p.run(true)
}

// wantInstalled asks dpkg.
func (p *pi) wantInstalled(want string) {
	p.t.Helper()
	var got []string
	for line := range strings.Lines(string(nodetest.Must(p.Run(p.t.Context(), "dpkg", "--list")))) {
		if words := strings.Fields(line); len(words) > 3 && words[3] == "all" {
			got = append(got, strings.TrimPrefix(words[0]+":", "ii:")+words[1]+"="+words[2])
		}
	}
	if strings.Join(got, " ") != want {
		p.t.Errorf("dpkg lists %q, want %s", got, want)
	}
}

func (p *pi) wantOurBootFiles() {
	p.t.Helper()
	line, settings := p.Read(fat+"/cmdline.txt"), p.Read(fat+"/config.txt")
	if strings.Count(line, "mine=1") != 1 || !strings.Contains(line, "cgroup_enable=memory") ||
		strings.Count(settings, "dtoverlay=mine") != 1 {
		p.t.Errorf("the boot files are:\n%s\n%s", line, settings)
	}
}

func wantFailure(t *testing.T, got record, code reason.Code, text string, unfinished bool) {
	t.Helper()
	if f := got.Failure; f == nil || f.Code != code || !strings.Contains(f.Message, text) ||
		got.Unfinished != unfinished {
		t.Errorf("want %s with %q; got %+v in %+v", code, text, f, got)
	}
}

func wantSuccess(t *testing.T, got record, reboot string) {
	t.Helper()
	if got.Failure != nil || got.Damage != nil || got.Unfinished || got.Installing ||
		!strings.Contains(got.Reboot, reboot) || reboot == "" && got.Reboot != "" {
		t.Errorf("want a success with the reboot %q; got %+v in %+v", reboot, got.Failure, got)
	}
}

func plain(name, version string) debs.Package { return debs.Package{Name: name, Version: version} }

func withScript(p debs.Package, script, text string) debs.Package {
	p.Files = map[string]string{"DEBIAN/" + script: "#!/bin/sh\nset -e\ncd \"${DPKG_ROOT:?}\"\n" + text + "\n"}
	return p
}

// rewrite is what Debian's raspi-firmware does.
const rewrite = "echo root=/dev/sda2 theirs >boot/firmware/cmdline.txt; echo arm_64bit=1 >boot/firmware/config.txt"

func kernel(postinst string) []debs.Package {
	image := withScript(plain("linux-image-"+newKernel, "1"), "postinst", postinst)
	image.Files["boot/vmlinuz-"+newKernel] = "kernel"
	return []debs.Package{image, {Name: "linux-image-rpi", Version: "2", Control: "Depends: " + image.Name + "\n"}}
}

const makeInitramfs = "echo initramfs >boot/initrd.img-" + newKernel + "; "

func TestAKernelIsInstalledAndOurBootFilesReturn(t *testing.T) {
	p := newPi(t, plain("linux-image-rpi", "1"))
	p.must(p.mirror.Publish(kernel(makeInitramfs + rewrite)...))
	look := p.run(false)
	wantSuccess(t, look, newKernel)
	if len(look.Packages) != 2 || look.Packages[1] != (protocol.Package{Name: "linux-image-rpi", From: "1", To: "2"}) {
		t.Errorf("pending are %+v", look.Packages)
	}
	p.wantInstalled("linux-image-rpi=1")

	wantSuccess(t, p.run(true), newKernel)
	p.wantInstalled("linux-image-" + newKernel + "=1 linux-image-rpi=2")
	p.wantOurBootFiles()
	if !strings.Contains(p.Read(fat+"/cmdline.txt"), "theirs") || p.Exists("/var/cache/prole-update") {
		t.Error("the package's own argument is gone, or the downloads are not")
	}
	p.Put("/proc/sys/kernel/osrelease", newKernel)
	if look := p.run(false); look.Needed() {
		t.Errorf("after the reboot: %+v", look)
	}
}

func TestNothingIsAskedRemovedOrUnpinned(t *testing.T) {
	conf := func(version string) debs.Package {
		return debs.Package{Name: "conf", Version: version,
			Files: map[string]string{"etc/conf": version, "DEBIAN/conffiles": "/etc/conf\n"}}
	}
	p := newPi(t, conf("1"), plain("pinned", "1"), plain("rival", "1"), plain("victim", "1"))
	p.Put("/etc/conf", "edited")
	wantSuccess(t, p.update(conf("2"), plain("pinned", "2"),
		debs.Package{Name: "rival", Version: "2", Control: "Conflicts: victim\n"}), "")
	p.wantInstalled("conf=2 pinned=1 rival=1 victim=1")
	if got := p.Read("/etc/conf"); got != "edited" {
		t.Errorf("the edited file has become %q", got)
	}
}

func TestAPackageMayAskForAReboot(t *testing.T) {
	p := newPi(t, plain("dbus", "1"))
	const asks = "touch run/reboot-required; echo dbus >run/reboot-required.pkgs"
	wantSuccess(t, p.update(withScript(plain("dbus", "2"), "postinst", asks)), "an update of dbus")
}

func TestOnlyKernelsBeforeTheRunningOneArePurged(t *testing.T) {
	const older = "6.12.8+rpt-rpi-v8"
	for _, inPlace := range []bool{false, true} {
		t.Run(fmt.Sprint("in place: ", inPlace), func(t *testing.T) {
			// The first purge is cut short.
			p := newPi(t, withScript(plain("linux-image-"+older, "1"), "postrm", killOnce+"; "+rewrite),
				plain("linux-image-6.12.7+rpt-rpi-v8", "1"), plain("linux-image-"+oldKernel, "1"), plain("unused", "1"))
			var marks string
			for _, name := range []string{"linux-image-" + older, "linux-image-" + oldKernel, "unused"} {
				marks += "Package: " + name + "\nArchitecture: all\nAuto-Installed: 1\n\n"
			}
			p.Put("/var/lib/apt/extended_states", marks)
			kept := ""
			if inPlace {
				p.Put(paths.Manifest, p.Read(paths.Manifest)+"\nin-place: {name: a}\n")
				kept = "linux-image-" + older + "=1 "
			}
			wantSuccess(t, p.update(), "")
			p.wantInstalled("linux-image-6.12.7+rpt-rpi-v8=1 " + kept + "linux-image-" + oldKernel + "=1 unused=1")
			p.wantOurBootFiles()
		})
	}
}

func TestARebuiltKernelNeedsAReboot(t *testing.T) {
	p := newPi(t, plain("linux-image-"+oldKernel, "1"))
	wantSuccess(t, p.update(plain("linux-image-"+oldKernel, "2")), "asks for it")
}

func TestANodeThatCannotBeUpdatedIsLeftUnchanged(t *testing.T) {
	p := newPi(t, plain("a", "1"), plain("b", "1"))
	p.must(p.mirror.Publish(plain("a", "2"), plain("b", "2")))

	p.unmounted = errors.New("the boot partition is not mounted")
	wantFailure(t, p.run(true), reason.UpdateFailed, "not mounted", false)
	p.unmounted = nil

	p.must(os.Rename(p.Path(fat), p.Path("/away")))
	wantFailure(t, p.update(), reason.UpdateFailed, "config.txt", false)
	p.must(os.Rename(p.Path("/away"), p.Path(fat)))

	p.must(os.Rename(p.mirror.Dir, p.mirror.Dir+".away"))
	wantFailure(t, p.run(false), reason.UpdateNoMirror, p.mirror.Dir, false)
	p.must(os.Rename(p.mirror.Dir+".away", p.mirror.Dir))

	p.must(os.Remove(p.mirror.Dir + "/b_2.deb"))
	wantFailure(t, p.update(), reason.UpdateNoMirror, "b_2.deb", false)

	huge := debs.Package{Name: "b", Version: "3", Control: "Installed-Size: 900000000000\n"}
	wantFailure(t, p.update(huge), reason.UpdateNoRoom, "/usr", false)
	wantFailure(t, p.run(true), reason.UpdateNoRoom, "/usr", false)

	// The next initramfs is taken to be as large as this one.
	p.must(os.Truncate(p.Path("/boot/initrd.img-"+oldKernel), 8<<40))
	wantFailure(t, p.update(plain("b", "4")), reason.UpdateNoRoom, "/boot", false)

	p.mirror.Codename = "next"
	wantFailure(t, p.update(), reason.UpdateNoMirror, "Codename", false)
	p.wantInstalled("a=1 b=1")
}

// The machine's files are copied inside a script, as a power cut would leave them, and put back afterwards.
func TestTheNextBootFinishesAnInstallWithNoMirror(t *testing.T) {
	const cut = `[ -e ../cut ] || cp -a . ../cut`
	for name, published := range map[string][]debs.Package{
		"unpacking":   append(kernel(makeInitramfs+rewrite), withScript(plain("a", "2"), "preinst", cut)),
		"configuring": append(kernel(rewrite+"; "+cut+"; "+makeInitramfs), plain("a", "2")),
	} {
		t.Run(name, func(t *testing.T) {
			p := newPi(t, plain("a", "1"), plain("linux-image-rpi", "1"))
			id := p.update(published...).ID
			p.must(errors.Join(os.RemoveAll(p.Root), os.Rename(filepath.Dir(p.Root)+"/cut", p.Root)))
			p.must(errors.Join(os.RemoveAll(p.Path("/run")), os.RemoveAll(p.mirror.Dir)))
			if _, last := read(p.Host); !last.Installing || len(nodetest.Must(p.Run(t.Context(), "dpkg", "-C"))) == 0 {
				t.Fatalf("the cut was not inside dpkg: %+v", last)
			}
			last := p.runUnit()
			wantSuccess(t, last, newKernel)
			if last.ID != id || len(last.Packages) != 3 {
				t.Errorf("the operator would not know %+v for the same update", last)
			}
			p.wantInstalled("a=2 linux-image-" + newKernel + "=1 linux-image-rpi=2")
			p.wantOurBootFiles()
		})
	}
}

const killOnce = "[ -e once ] || { touch once; kill -9 $PPID; }"

func TestAKilledDpkgIsRunAgain(t *testing.T) {
	p := newPi(t, plain("a", "1"))
	wantSuccess(t, p.update(withScript(plain("a", "2"), "preinst", killOnce)), "")
	p.wantInstalled("a=2")
}

func TestWhatAnotherDpkgHasLeftIsFinished(t *testing.T) {
	p := newPi(t, plain("a", "1"), plain("b", "1"))
	p.must(p.mirror.Publish(withScript(plain("a", "2"), "preinst", killOnce)))
	if _, err := p.Run(t.Context(), "dpkg", "--install", p.mirror.Dir+"/a_2.deb"); err == nil {
		t.Fatal("dpkg has survived")
	}
	if look := p.run(false); !look.Unfinished || look.Failure != nil {
		t.Errorf("the look has found %+v, %+v", look, look.Failure)
	}
	wantSuccess(t, p.update(plain("b", "2")), "")
	p.wantInstalled("a=2 b=2")
}

func TestAFailedInstallIsRememberedUntilOneSucceeds(t *testing.T) {
	for name, c := range map[string]struct{ script, want string }{
		"script":    {makeInitramfs + rewrite + "; false", "while processing: linux-image-" + newKernel},
		"initramfs": {"true", "has no initramfs"},
		"kernel":    {makeInitramfs + ": >boot/firmware/kernel8.img", "holds no kernel"},
		"root":      {makeInitramfs + "echo quiet >boot/firmware/cmdline.txt", "has no root="},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPi(t, plain("linux-image-rpi", "1"))
			script := "[ -e fixed ] || { " + c.script + "; }"
			wantFailure(t, p.update(kernel(script)...), reason.UpdateFailed, c.want, true)
			if name == "script" {
				p.wantOurBootFiles()
			}
			if look := p.run(false); look.Damage == nil || !look.Needed() {
				t.Errorf("a look has forgotten the failure: %+v", look)
			}
			for _, file := range []string{"/fixed", "/boot/initrd.img-" + newKernel, fat + "/kernel8.img"} {
				p.Put(file, "whole")
			}
			p.Put(fat+"/cmdline.txt", "root=/dev/sda2")
			wantSuccess(t, p.run(true), newKernel)
			p.wantOurBootFiles()
		})
	}
}
