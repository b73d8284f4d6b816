//go:build linux && e2e && vm

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	manifestPath = "/var/lib/rancher/k3s/server/manifests/mine.yaml"
	manifestText = "{apiVersion: v1, kind: ConfigMap, metadata: {name: mine, namespace: default}}"
	// emulated spares an emulated CPU work that has no bearing on the scenarios: Go's short sleeps above all.
	emulated     = "kernel-args: [highres=off, mitigations=off, init_on_alloc=0]\n"
	withManifest = emulated + "files: [{path: " + manifestPath + ", content: '" + manifestText + "'}]"
)

// makersFiles are what a Samsung T7 comes with.
var makersFiles = map[string][]byte{
	"SamsungPortableSSD_Setup_Mac_1.0.pkg":    make([]byte, 3<<20),
	"SamsungPortableSSD_Setup_Win_1.0.exe":    make([]byte, 2<<20),
	"Samsung Portable SSD SW for Android.txt": []byte("See the app store.\r\n"),
}

// pair is a cluster of two booted machines.
type pair struct {
	*scenario.Scene
	server, agent scenario.Member
}

func (p pair) both() []scenario.Member { return []scenario.Member{p.server, p.agent} }

func TestFirstbootOnOurDebian(t *testing.T) {
	p := formPair(t, newVMScene(t, withManifest), "debian", lab.VMConfig{})
	p.Run(p.agent.VM, "test -e /run/initramfs/fsck-root") // root was checked before it was mounted
	p.restartNetwork("connman")
	p.AwaitTalk(p.server, p.agent)
	p.reboot(t)

	p.Say("the same restart without our blacklist, to show that the check can fail")
	for _, m := range p.both() {
		p.Run(m.VM, "sed -i /^NetworkInterfaceBlacklist/d /etc/connman/main.conf")
	}
	p.restartNetwork("connman")
	said, err := p.Talk(p.agent, p.server)
	if err == nil {
		t.Errorf("connman has left the pods' network whole: %s", said)
	}
	p.Say("%v\n%s", err, p.Run(p.agent.VM, "ip -br address; ip route"))
}

func TestFirstbootLikeDebianCloud(t *testing.T) {
	s := newVMScene(t, withManifest)
	p := formPair(t, s, vendorLike(s, lab.LikeDebianCloud), lab.VMConfig{Machine: lab.UEFI, NoSerialPort: true})
	p.restartNetwork("systemd-networkd")
	p.AwaitTalk(p.server, p.agent)
	// A kernel update ends in this, and the machine must still boot.
	s.Run(p.agent.VM, "update-grub")
	p.reboot(t)
}

func TestFirstbootLikeRaspiOS(t *testing.T) {
	s := newVMScene(t, withManifest)
	p := formPair(t, s, vendorLike(s, lab.LikeRaspiOS), lab.VMConfig{})
	p.restartNetwork("NetworkManager")
	p.AwaitTalk(p.server, p.agent)
	p.reboot(t)
}

func vendorLike(s *scenario.Scene, vendor lab.VendorLike) string {
	s.T.Helper()
	image, err := vendor.Image()
	s.Must(err)
	return image
}

// formPair boots two cards of one image, each beside a disk from a shop, and gives no command but `claim --all`.
// The first machine is an ordinary one under BIOS, and the second is like other.
func formPair(t *testing.T, s *scenario.Scene, base string, other lab.VMConfig) pair {
	t.Helper()
	image := s.Build("x86", config.RoleAuto, "--base", base)
	disks := []*lab.Disk{
		s.Lab.ShopDisk(lab.DiskConfig{}, lab.NTFS, "Expansion", nil),
		s.Lab.ShopDisk(lab.DiskConfig{}, lab.ExFAT, "T7 Shield", makersFiles),
	}
	sold := checksum(t, disks[1])
	var vms []*lab.VM
	for i, cfg := range []lab.VMConfig{{NoSerialPort: other.NoSerialPort}, other} {
		cfg.Name, cfg.Image, cfg.Disks = []string{"ntfs", "exfat"}[i], image, disks[i:i+1]
		cfg.CardBus, cfg.CardSize = lab.USB, 8*lab.GiB
		vms = append(vms, s.Boot(cfg))
	}
	s.ExpectBoots(1, vms...)

	blocked := s.AwaitBlocked(vms[1].Addr, reason.DataDiskChoice)
	wantContains(t, "status", output(s, "status"), "T7 Shield", "3 files", "SamsungPortableSSD_Setup")
	if checksum(t, disks[1]) != sold {
		t.Error("the disk with its maker's files was written to before it was claimed")
	}
	s.Say("prole-image claim --all --yes\n%s", output(s, "claim", "--all", "--yes"))

	p := pair{Scene: s}
	for _, vm := range vms {
		status := s.AwaitJoined(vm.Addr)
		if member := (scenario.Member{VM: vm, Node: status.Name}); status.Role == config.RoleServer {
			p.server = member
		} else {
			p.agent = member
		}
	}
	if p.server.VM == nil || p.agent.VM == nil {
		t.Fatalf("want a server and an agent, %s among them:\n%s", blocked.Name, output(s, "status"))
	}
	s.UseVM(p.server.VM)
	s.ServeEverywhere()
	s.AwaitTalk(p.server, p.agent)

	for i, vm := range vms {
		wantHealthySystem(t, s, vm)
		wantOutput(t, vm, "df -BG --output=size /", "8G")
		wantOutput(t, vm, "ip route", "dev flannel.1")
		wantOutput(t, vm, scenario.InPod("cat /etc/resolv.conf"), fmt.Sprint("nameserver ", s.LAN.Addr))
		wantOutput(t, vm, scenario.InPod("nslookup -type=a "+lab.RouterName),
			fmt.Sprint(lab.RouterName, "\nAddress: ", s.LAN.Addr))
		wantOutput(t, vm, scenario.InPod("sh -c 'echo replica | tee /volume/first'"), "replica")
		wantOnDisk(t, s, vm, disks[i], map[string]string{
			scenario.Volume + "/first": "replica", manifestPath: manifestText,
		})
	}
	const identity = "cat /etc/machine-id /etc/ssh/ssh_host_ed25519_key.pub"
	for line := range strings.Lines(s.Run(p.server.VM, identity)) {
		if strings.Contains(s.Run(p.agent.VM, identity), line) {
			t.Errorf("both machines have %s", line)
		}
	}
	return p
}

// wantOutput lets the scenario go on after a failure, since its boots are dear.
func wantOutput(t *testing.T, vm *lab.VM, command, want string) {
	t.Helper()
	if got, err := vm.Run(command); err != nil || !strings.Contains(got, want) {
		t.Errorf("on %s, %s printed %q, want %q (%v)", vm.Name, command, got, want, err)
	}
}

// wantOnDisk checks what files hold, and that the kernel has them on a disk.
func wantOnDisk(t *testing.T, s *scenario.Scene, vm *lab.VM, disk *lab.Disk, files map[string]string) {
	t.Helper()
	device := s.Run(vm, "realpath /dev/disk/by-id/*"+disk.Serial+"*")
	for path, content := range files {
		command := fmt.Sprintf("findmnt -nvo source --target %[1]s | tail -n1; cat %[1]s", path)
		wantOutput(t, vm, command, device+"\n"+content)
	}
}

// restartNetwork restarts the network manager, and gives it time to do harm.
func (p pair) restartNetwork(unit string) {
	p.T.Helper()
	const once = "/run/lab-restarted"
	for _, m := range p.both() {
		p.Run(m.VM, "systemctl is-active "+unit)
		p.Run(m.VM, fmt.Sprintf("systemd-run sh -c 'systemctl restart %s && sleep 20 && touch %s'", unit, once))
	}
	for _, m := range p.both() {
		p.AwaitRun(m.VM, unit+" has restarted on "+m.Node, "rm -v "+once, once)
	}
}

// reboot reboots both machines at once, as after an update.
func (p pair) reboot(t *testing.T) {
	t.Helper()
	p.ExpectBoots(2, p.server.VM, p.agent.VM)
	p.Reboot(p.agent.VM)
	p.Reboot(p.server.VM)
	for _, m := range p.both() {
		p.AwaitJoined(m.Addr)
	}
	p.AwaitTalk(p.server, p.agent)
	for _, m := range p.both() {
		wantHealthySystem(t, p.Scene, m.VM)
		wantOutput(t, m.VM, scenario.InPod("cat /volume/first"), "replica")
	}
}

func TestFirstbootKeepsAUsersFileAndInstallsUnderBIOS(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, emulated)
	internal := s.Lab.ShopDisk(lab.DiskConfig{Bus: lab.Virtio, Size: 5 * lab.GiB}, lab.NTFS, "Windows",
		map[string][]byte{"thesis.txt": []byte("the only copy")})
	before := checksum(t, internal)
	vm := s.Boot(lab.VMConfig{
		Name: "stick", Image: s.Build("x86", config.RoleAgent, "--base", vendorLike(s, lab.LikeDebianCloud)),
		CardBus: lab.USB, NoTools: true, MemoryMiB: 1024, Disks: []*lab.Disk{internal},
	})
	s.ExpectBoots(1, vm)
	startServer(s)

	s.AwaitBlocked(vm.Addr, reason.DataDiskChoice)
	wantContains(t, "status", output(s, "status"), "Windows", "1 file", "thesis.txt")
	wantRefusal(t, s, "--yes", "claim", "--all")
	s.Run(vm, "sync")
	if checksum(t, internal) != before {
		t.Fatal("the disk was written to before it was claimed")
	}
	mustCLI(s, "claim", "--all", "--yes")
	joined := s.AwaitJoined(vm.Addr)

	s.ExpectBoots(2, vm)
	mustCLI(s, "install", joined.Name, joined.DataDisk, "--yes")
	s.AwaitJoined(vm.Addr)
	s.Run(vm, "sync")
	vm.PowerCut()

	s.Say("the same machine without the stick")
	alone := s.Boot(lab.VMConfig{
		Name: "alone", Image: internal.Path, CardBus: lab.Virtio, NoTools: true, MemoryMiB: 1024,
	})
	s.ExpectBoots(1, alone)
	if m := s.AwaitJoined(alone.Addr); m.Key != joined.Key || m.Name != joined.Name {
		t.Errorf("it was:\n%s\nand is:\n%s", joined, m)
	}
	wantHealthySystem(t, s, alone)

	s.Say("k3s exits at its start")
	const dropIn = "/etc/rancher/k3s/config.yaml.d/typo.yaml"
	s.Must(alone.Put(dropIn, []byte("no-such-flag: 1\n"), 0o600))
	s.Run(alone, "systemctl restart --no-block k3s-agent")
	wantContains(t, "the reason", s.AwaitBlocked(alone.Addr, reason.K3sFailed).Reason.Message, "no-such-flag")
	s.Run(alone, "rm "+dropIn)
	s.AwaitJoined(alone.Addr)
}

func TestFirstbootMovesWhatTheFirstReleaseLeftOnTheCard(t *testing.T) {
	onOneCore(t)
	s := newVMScene(t, emulated)
	data := s.Lab.Disk(lab.DiskConfig{Size: 4 * lab.GiB})
	vm := s.Boot(lab.VMConfig{
		Name: "agent", Image: s.BuildFirstRelease(config.RoleAgent),
		CardBus: lab.USB, CardSize: 4 * lab.GiB, Disks: []*lab.Disk{data},
	})
	startServer(s)
	name := s.AwaitJoined(vm.Addr).Name
	s.ServeEverywhere()
	s.AwaitRun(vm, "a pod has written to its volume",
		scenario.InPod("sh -c 'echo old >/volume/old; ls /volume'"), "old")
	if on := s.Run(vm, "findmnt -nvo target --target "+scenario.Volume); on != "/" {
		t.Fatalf("the first release has the volume on %s, and not on the card", on)
	}

	s.Configure(withManifest)
	s.Say("prole-image apply\n%s", output(s, "apply", name, "--yes"))
	s.AwaitRun(vm, "the volume has moved", "findmnt -no target "+scenario.Volume, scenario.Volume)
	s.AwaitJoined(vm.Addr)
	// A pod that still had the card's directory would write there unseen.
	s.AwaitRun(vm, "the pod has its volume", scenario.InPod("sh -c 'echo new >/volume/new; cat /volume/old'"), "old")
	wantOnDisk(t, s, vm, data, map[string]string{
		scenario.Volume + "/old": "old", scenario.Volume + "/new": "new", manifestPath: manifestText,
	})
	hidden := "mkdir /run/card && mount --bind --make-private / /run/card && ls -A /run/card" + scenario.Volume
	if left := s.Run(vm, hidden); left != "" {
		t.Errorf("the mount hides these on the card:\n%s", left)
	}
}
