package scrub

import (
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
)

const (
	fat     = "/boot/firmware/"
	profile = "/etc/NetworkManager/system-connections/a.nmconnection"
	gone    = "<gone>"
	root    = "root=PARTUUID=1-02"
)

// files maps paths to content; content that starts with "-> " is a symlink.
type files map[string]string

func partition(point, device string) (string, bool) {
	number := map[string]string{"/": "2", "/boot/firmware": "1"}[point]
	if number == "" {
		return "", false
	}
	return "PARTUUID=1-0" + number, strings.HasSuffix(device, number)
}

func scrubbed(t *testing.T, more files) (*draft.Draft, string, error) {
	t.Helper()
	all := files{
		"/etc/passwd": "root:x:0:0::/root:/bin/sh\ngit:x:100:100::/srv/git:/bin/sh\n", "/etc/group": "root:x:0:\n",
		"/etc/fstab": "PARTUUID=1-02 / ext4 defaults 0 1\n", fat + "config.txt": "",
	}
	maps.Copy(all, more)
	base := fstest.MapFS{}
	for file, text := range all {
		base[file[1:]] = &fstest.MapFile{Data: []byte(text), Mode: 0o600}
		if target, ok := strings.CutPrefix(text, "-> "); ok {
			base[file[1:]] = &fstest.MapFile{Data: []byte(target), Mode: fs.ModeSymlink}
		}
	}
	board, err := boards.Lookup("rpi4")
	if err != nil {
		t.Fatal(err)
	}
	tree := draft.New(base)
	report, err := Base(tree, Options{
		Board: board, BootDir: "/boot/firmware", Partition: partition, Required: []string{"/mnt/required"},
	})
	return tree, strings.Join(report, "\n"), err
}

func content(tree *draft.Draft, file string) string {
	data, err := tree.ReadFile(file[1:])
	if err != nil {
		return gone
	}
	return string(data)
}

// edit is a file of a used base, and what it is to be in the image.
type edit struct{ file, before, after string }

// checkEdits also wants each file named in the report, with no secret but with its address, and nothing left to do.
func checkEdits(t *testing.T, edits []edit) {
	t.Helper()
	for _, e := range edits {
		for _, before := range []string{e.before, "\ufeff" + strings.ReplaceAll(e.before, "\n", "\r\n")} {
			if before != e.before && strings.HasPrefix(e.file, "/etc/default/grub") {
				continue // a shell could not read it either
			}
			tree, report, err := scrubbed(t, files{e.file: before})
			if err != nil {
				t.Errorf("%s: %v", e.file, err)
				continue
			}
			if got := content(tree, e.file); got != e.after {
				t.Errorf("%s: %q became\n%q, want\n%q", e.file, before, got, e.after)
			}
			named := strings.Contains(report, e.file) || strings.Contains(report, filepath.Dir(e.file)+")")
			if !named || strings.Contains(report, "SECRET") ||
				strings.Contains(before, "192.0.2.50") != strings.Contains(report, "192.0.2.50") {
				t.Errorf("%s: the report is %q", e.file, report)
			}
		}
		if e.after == gone {
			continue
		}
		if tree, report, err := scrubbed(t, files{e.file: e.after}); err != nil || len(tree.Changes()) > 0 {
			t.Errorf("%s: a second build reports %q, %v", e.file, report, err)
		}
	}
}

func TestLoginsAndIdentitiesGo(t *testing.T) {
	var edits []edit
	for file := range strings.FieldsSeq(`/root/.ssh/authorized_keys /home/old/.ssh/authorized_keys2
		/srv/git/.ssh/authorized_keys /etc/skel/.ssh/authorized_keys /home/pi/.ssh/id_ed25519 /home/pi/.bash_history
		/root/.kube/config /root/.docker/config.json /boot/firmware/userconf.txt /boot/firmware/firstrun.sh
		/boot/firmware/custom.toml /boot/firmware/wpa_supplicant.conf /etc/ssh/ssh_host_rsa_key /var/lib/dhcpcd5/duid
		/var/lib/dhcp/dhclient.eth0.leases /var/lib/systemd/random-seed /etc/dropbear/dropbear_rsa_host_key
		/var/lib/tailscale/tailscaled.state /var/lib/zerotier-one/identity.secret /etc/wireguard/wg0.conf
		/var/lib/docker/engine-id /var/lib/cloud/instances/i-1/user-data.txt /var/log/installer/autoinstall-user-data
		/var/lib/connman/wifi_1_managed_psk/settings /var/lib/connman/ethernet_1_cable/settings
		/var/lib/iwd/home.psk`) {
		edits = append(edits, edit{file, "SECRET", gone})
	}
	checkEdits(t, append(edits, []edit{
		{"/etc/shadow-", "pi:$y$j9T$SECRET:::::::\n", gone},
		{"/home/pi/.ssh/github", "-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n", gone},
		{"/etc/iscsi/initiatorname.iscsi", "## mine\nInitiatorName=iqn.SECRET\n", "## mine\nGenerateName=yes\n"},
		{fat + "sysconf.txt", "#root_pw=x\nroot_pw=SECRET\nother=1\n", "#root_pw=x\nother=1\n"},
		{fat + "dietpi.txt", "AUTO_SETUP_GLOBAL_PASSWORD=SECRET\nA=1\n", "A=1\n"},
		{"/etc/systemd/system/k3s-agent.service.env", "K3S_TOKEN='SECRET'\nK3S_URL=x\nNO_PROXY=a\n", "NO_PROXY=a\n"},
		{"/etc/default/k3s", "K3S_DATA_DIR=/mnt/ssd\nNO_PROXY=a\n", "NO_PROXY=a\n"},
		{"/etc/rancher/k3s/config.yaml", "token: SECRET\ndisable: [traefik]\n", gone},
		{"/root/.not_logged_in_yet", "PRESET_ROOT_PASSWORD=SECRET\nPRESET_NET_WIFI_KEY=SECRET\n", ""},
		{"/etc/apt/auth.conf.d/90ubuntu-advantage", "machine a login bearer password SECRET\n", gone},
		{"/etc/systemd/system/k3s.service", "ExecStart=k3s server \\\n '--token' 'SECRET'\n", gone},
	}...))
}

func TestSeedsKeepWhatSuitsAnyMachine(t *testing.T) {
	const head, rest = "#cloud-config\n", "packages: [tailscale]\nruncmd: [[touch, /x]]\n"
	var edits []edit
	for _, text := range []string{
		"users: [{name: pi, lock_passwd: false, passwd: SECRET}]\nssh_pwauth: true\n",
		"user: {name: pi}\n",
		"password: SECRET # was SECRET2\n",
		"chpasswd:\n  list: |\n    ada:SECRET\n",
		"ssh_authorized_keys: [SECRET]\n",
		"ssh_import_id: [gh:SECRET]\n",
		"ssh_keys: {rsa_private: SECRET}\n",
		"bootcmd: ['echo pi:SECRET | chpasswd']\n",
		"write_files: [{path: /x, encoding: b64, content: SECRET}]\n",
		"ubuntu_pro: {token: SECRET}\n",
		"fs_setup: [{device: /dev/sda}]\n",
	} {
		for _, file := range []string{fat + "user-data", "/var/lib/cloud/seed/nocloud-net/user-data",
			"/etc/cloud/cloud.cfg.d/9.cfg"} {
			edits = append(edits, edit{file, head + text + rest, head + rest})
		}
	}
	checkEdits(t, append(edits, []edit{
		{fat + "user-data", "#!/bin/sh\ntailscale up --authkey SECRET\n", head + "{}\n"},
		{fat + "user-data", "#include\nhttps://example.com/SECRET\n", head + "{}\n"},
		{fat + "user-data", head + "users: [&u pi]\nfinal_message: *u\n", head + "final_message: pi\n"},
		{fat + "meta-data", "instance-id: a\npublic-keys: [SECRET]\n", "instance-id: a\n"},
		{
			"/etc/cloud/cloud.cfg", "system_info: {distro: debian, default_user: {plain_text_passwd: SECRET}}\n",
			"system_info: {distro: debian, default_user: {}}\n",
		},
		{"/etc/cloud/cloud.cfg.d/99-installer.cfg", "datasource: {None: {userdata_raw: 'passwd: SECRET'}}\n", "{}\n"},
	}...))
}

const (
	staticNetplan = `network:
  version: 2
  bridges:
    br0: {interfaces: [eth0], dhcp4: no, addresses: [192.0.2.50/24], macaddress: "02:00:00:00:00:01",
      routes: [{to: default, via: 192.0.2.1}], nameservers: {addresses: [192.0.2.1]}}
  ethernets: {eth0: {}}
  wifis: {wlan0: {access-points: {home: {password: SECRET}}}}
`
	dhcpNetplan = `network:
    version: 2
    bridges:
        br0: {interfaces: [eth0], nameservers: {addresses: [192.0.2.1]}, dhcp4: true}
    ethernets: {eth0: {}}
`
)

func TestFixedAddressesBecomeDHCP(t *testing.T) {
	const network, interfaces = "/etc/systemd/network/10-a.network", "/etc/network/interfaces.d/eth0"
	checkEdits(t, []edit{
		{profile, "[ipv4]\nmethod=manual\naddress1=192.0.2.50/24,192.0.2.1\ndns=192.0.2.1;\n",
			"[ipv4]\nmethod=auto\ndns=192.0.2.1;\n"},
		{profile, "[ipv6]\nmethod=auto\naddresses = 2001:db8::5/64", "[ipv6]\nmethod=auto\n"},
		{profile, "[ethernet]\ncloned-mac-address=02:00:00:00:00:01\n", "[ethernet]\n"},
		{profile, "[wifi-security]\npsk=SECRET\n", gone},
		{"/etc/dhcpcd.conf", "clientid\ninterface eth0\n static ip_address=192.0.2.50/24\nstatic routers=192.0.2.1\n",
			"clientid\ninterface eth0\n"},
		{"/etc/dhcpcd.conf", "duid\ninform 192.0.2.50\nclientid 01:02:03\n", "duid\n"},
		{network, "[Match]\nName=e*\n[Network]\nAddress=192.0.2.50/24\nGateway=192.0.2.1",
			"[Match]\nName=e*\n[Network]\n\n[Network]\nDHCP=yes\n"},
		{network, "[Address]\nAddress=192.0.2.50/24\n\n[Route]\nGateway=192.0.2.1\n[Match]\nName=e*\n",
			"[Match]\nName=e*\n\n[Network]\nDHCP=yes\n"},
		{
			"/etc/systemd/network/1.link",
			"[Match]\nMACAddress=02:00:00:00:00:01\n[Link]\nName=a\nMACAddress=02:00:00:00:00:02\n",
			"[Match]\nMACAddress=02:00:00:00:00:01\n[Link]\nName=a\n",
		},
		{interfaces, "iface eth0 inet static\n  address 192.0.2.50\n  netmask 255.0.0.0\n  wpa-psk SECRET\n",
			"iface eth0 inet dhcp\n"},
		{"/var/lib/connman/a.config", "[service_a]\nIPv4 = 192.0.2.50/24/192.0.2.1\nIPv6=off\n",
			"[service_a]\nIPv6=off\n"},
		{"/var/lib/connman/ethernet_1_cable/settings", "IPv4.method=manual\nIPv4.local_address=192.0.2.50\n", gone},
		{"/var/lib/connman/a.config", "[service_a]\nPassphrase=SECRET\n", gone},
		{"/etc/wpa_supplicant/wpa_supplicant.conf", "country=GB\nnetwork={\n\tpsk=\"}SECRET\"\n}\nap_scan=1\n",
			"country=GB\nap_scan=1\n"},
		{"/etc/netplan/50-cloud-init.yaml", staticNetplan, dhcpNetplan},
		{"/etc/cloud/cloud.cfg.d/90-installer-network.cfg", staticNetplan, dhcpNetplan},
		{fat + "network-config", "config: [{subnets: [{type: static, address: 192.0.2.50/24}]}]\n",
			"config: [{subnets: [{type: dhcp}]}]\n"},
	})
}

func TestNetplanAcceptsTheResult(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, fstest.MapFS{"etc/netplan/a.yaml": {Data: []byte(dhcpNetplan)}}); err != nil {
		t.Fatal(err)
	}
	out, err := exec.Command(labtest.Tool(t, "netplan"), "generate", "--root-dir", dir).CombinedOutput()
	unit, _ := os.ReadFile(filepath.Join(dir, "run/systemd/network/10-netplan-br0.network"))
	if err != nil || !strings.Contains(string(unit), "DHCP=ipv4") {
		t.Errorf("%v\n%s\n%s", err, out, unit)
	}
}

func TestKernelArguments(t *testing.T) {
	var edits []edit
	for _, args := range []string{
		"ip=192.0.2.50::192.0.2.1:255.255.255.0::eth0:off", "systemd.unified_cgroup_hierarchy=0",
		"cgroup_disable=memory",
		"systemd.unified_cgroup_hierarchy=false SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1", "overlayroot=tmpfs",
		"boot=overlay",
		"init=/sbin/overlayRoot.sh", "systemd.volatile=state", "resume=UUID=1 resume_offset=2",
		"smsc95xx.macaddr=02:00:00:00:00:01",
		"systemd.machine_id=SECRET", "systemd.set_credential=a:SECRET",
		"systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target",
	} {
		const kept = " ro ip=dhcp"
		edits = append(edits,
			edit{fat + "cmdline.txt", root + " " + args + kept + "\n", root + kept + "\n"},
			edit{"/boot/grub/grub.cfg", "linux /k " + root + " " + args + kept + "\nlinux /other root=UUID=9\n",
				"linux /k " + root + kept + "\nlinux /other root=UUID=9\n"},
			edit{
				"/etc/default/grub", "GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX " + args + "\"\n",
				"GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX" + strings.Repeat(" ", len(strings.Fields(args))) + "\"\n",
			})
	}
	checkEdits(t, append(edits, edit{fat + "cmdline.txt", "root=/dev/sda2 rootwait", root + " rootwait\n"}))
}

func TestNoMountStopsTheBoot(t *testing.T) {
	checkEdits(t, []edit{
		{fstab, "UUID=9 /mnt/old ext4 defaults 0 2\n", "UUID=9 /mnt/old ext4 defaults,nofail 0 2\n"},
		{fstab, "LABEL=a\t/mnt/usb\\040disk", "LABEL=a /mnt/usb\\040disk auto defaults,nofail\n"},
		// These would mount a disk that nobody has claimed, keep it from being claimed, or block the node.
		{fstab, "/dev/sda1 /mnt/usb auto nofail\n/dev/nvme0n1p1 /data ext4 noauto\n/dev/sdb /b ext4\n", ""},
		{fstab, "UUID=9 /var/lib/longhorn ext4\nPARTUUID=9 /var/local ext4 nofail\n", ""},
		{fstab, "LABEL=a /var/lib/longhorn ext4\n", "LABEL=a /var/lib/longhorn ext4 defaults,nofail\n"},
		{fstab, "/dev/sda1 /mnt/required ext4\n", "/dev/sda1 /mnt/required ext4 defaults,nofail\n"},
		{fstab, "/mnt/old/a /srv none bind\n", "/mnt/old/a /srv none bind,nofail\n"},
		{fstab, "# kept\n//nas/a /mnt/a cifs user=a,password=SECRET 0 0\n", "# kept\n"},
		{fstab, "UUID=9 / ext4 ro,errors=remount-ro 0 1\n", "PARTUUID=1-02 / ext4 rw,errors=remount-ro 0 1\n"},
		{fstab, "/dev/mmcblk0p1 /boot/firmware vfat ro 0 2\n", "PARTUUID=1-01 /boot/firmware vfat rw 0 2\n"},
		{fstab, "tmpfs /var tmpfs size=1G\ntmpfs /var/log tmpfs size=1G\n", "tmpfs /var/log tmpfs size=1G\n"},
		{fstab, "LABEL=ssd /var/lib/rancher/k3s ext4 nofail\n", ""},
		{fstab, "cgroup /sys/fs/cgroup cgroup defaults\n", ""},
		{"/etc/crypttab", "# name device\nold UUID=9 none luks\n", "# name device\n"},
		{"/etc/overlayroot.local.conf", "overlayroot=\"tmpfs:recurse=0\"\n", "overlayroot=\"disabled\"\n"},
		{"/etc/initramfs-tools/conf.d/resume", "RESUME=UUID=9\n", "RESUME=none\n"},
		{"/etc/systemd/system/local-fs.target.requires/mnt.mount", "x", gone},
	})
	tree, _, err := scrubbed(t, files{fstab: "", fat + "cmdline.txt": root + " ro"})
	if err != nil || content(tree, fstab) != "PARTUUID=1-02 / ext4 defaults 0 1\n" {
		t.Errorf("a root that nothing remounts gets %q, %v", content(tree, fstab), err)
	}
}

func TestSecretsBehindSymlinksGo(t *testing.T) {
	tree, _, err := scrubbed(t, files{
		profile: "-> ../../../opt/wifi", "/opt/wifi": "psk=SECRET\n",
		"/etc/wpa_supplicant/wpa_supplicant.conf": "-> ../../opt/wpa", "/opt/wpa": "network={\npsk=SECRET\n}\n",
	})
	if err != nil || content(tree, "/opt/wifi") != gone || content(tree, "/opt/wpa") != "" {
		t.Errorf("%v: %v", err, tree.Changes())
	}
}

func TestLinksToAnotherDataDiskGo(t *testing.T) {
	base := files{"/var/lib/rancher": "-> ../../mnt/ssd"}
	if tree, _, err := scrubbed(t, base); err != nil || draft.Exists(tree, "/var/lib/rancher") {
		t.Errorf("the link stays: %v", err)
	}
	base["/mnt/ssd/k3s/server/manifests/a.yaml"] = "x"
	if _, _, err := scrubbed(t, base); err == nil || !strings.Contains(err.Error(), "/var/lib/rancher") {
		t.Errorf("a link to files gets %v", err)
	}
}

func TestKeysOfMountsGo(t *testing.T) {
	tree, _, err := scrubbed(t, files{
		fstab: "//nas/a /mnt/a cifs ro,credentials=/etc/nas,uid=1 0 0\n", "/etc/nas": "SECRET",
		"/etc/crypttab": "a UUID=9 /root/key luks\nb UUID=8 /dev/urandom swap\n", "/root/key": "SECRET",
	})
	if err != nil || content(tree, "/etc/nas") != gone || content(tree, "/root/key") != gone {
		t.Errorf("%v: %v", err, tree.Changes())
	}
}

func TestRefusalsNameTheFile(t *testing.T) {
	for _, c := range []struct{ file, text string }{
		{fat + "cmdline.txt", "root=PARTUUID=9-09"},
		{fat + "cmdline.txt", "root=/dev/nfs nfsroot=192.0.2.1:/pi"},
		{"/boot/grub/grub.cfg", "linux /k root=/dev/mapper/vg-root"},
		{fstab, "UUID=9 /var ext4 defaults 0 2"},
		{"/etc/rc.local", "/sbin/ip addr add 192.0.2.50/24 dev eth0\n"},
		{"/etc/NetworkManager/dispatcher.d/50-a", "ip address add dev eth0 192.0.2.50/24\n"},
		{"/etc/networkd-dispatcher/routable.d/a", "nmcli con mod a ipv4.addresses 192.0.2.50/24\n"},
		{"/etc/rancher/k3s/config.yaml.d/a.yaml", "token: SECRET\n"},
		{"/etc/rancher/k3s/config.yaml.d/a.yaml", "data-dir: /mnt/ssd/k3s\n"},
		{"/etc/rancher/k3s/config.yaml.d/a.yaml", `{"node-ip": "192.0.2.50"}`},
		{fat + "user-data", "#cloud-config\n\tpassword: SECRET\n"},
		{"/lib/systemd/libsystemd-shared-245.so", "x"},
	} {
		_, _, err := scrubbed(t, files{c.file: c.text})
		if err == nil || !strings.Contains(err.Error(), c.file) || strings.Contains(err.Error(), "SECRET") ||
			hint.Next(err) == "" {
			t.Errorf("%s with %q: %v", c.file, c.text, err)
		}
	}
}

func untouched(t *testing.T, base files) {
	t.Helper()
	if tree, report, err := scrubbed(t, base); err != nil || report != "" || len(tree.Changes()) > 0 {
		t.Errorf("%v\n%s\n%v", err, report, base)
	}
}

func TestWhatSuitsEveryMachineStays(t *testing.T) {
	untouched(t, files{
		"/var/lib/rancher/k3s/server/manifests/a.yaml": "token: x", "/root/.ssh/authorized_keys": "",
		"/etc/rancher/k3s/config.yaml.d/a.yaml": "# token: x\nkubelet-arg: [max-pods=9]\ndisable: [metrics-server]\n",
		"/etc/iscsi/initiatorname.iscsi":        "GenerateName=yes\n", "/etc/shadow-": "root:*:1::::::\n",
		"/etc/overlayroot.conf":   "# overlayroot=tmpfs\noverlayroot_cfgdisk=\"disabled\"\noverlayroot=\"\"\n",
		"/etc/network/interfaces": "iface lo inet loopback\n address 127.0.0.1\niface eth0 inet dhcp\n",
		fat + "user-data":         "#!/bin/sh\necho hello\n", "/home/pi/.ssh/known_hosts": "x",
		profile: "[ethernet]\ncloned-mac-address=preserve\n[ipv4]\nmethod=auto\ndhcp-client-id=mac\n",
		fstab:   "/dev/root / ext4 defaults\n/dev/sr0 /media/cd udf noauto\nLABEL=a /a ext4 nofail\n",
		"/etc/cloud/cloud.cfg": "users: [default]\ndisable_root: true\nssh_pwauth: false\n" +
			"cloud_final_modules: [set-passwords, ssh-import-id, ssh-authkey-fingerprints]\n",
	})
}

func TestStockFilesStay(t *testing.T) {
	stock := os.DirFS(labtest.Shared(t, "testdata/stock-files"))
	for pattern, file := range map[string]string{
		"*/fstab": fstab, "*/config.txt": fat + "config.txt", "raspios-*/cmdline.txt": fat + "cmdline.txt",
		"raspios-*/user-data": fat + "user-data", "*/meta-data": fat + "meta-data",
		"*/network-config":      fat + "network-config",
		"*/wpa_supplicant.conf": "/etc/wpa_supplicant/wpa_supplicant.conf", "*/dhcpcd.conf": "/etc/dhcpcd.conf",
		"*/01_debian_cloud.cfg": "/etc/cloud/cloud.cfg.d/01.cfg", "*/*netplan*": "/etc/netplan/90.yaml",
		"*/default-grub": "/etc/default/grub", "*/grub.d/*": "/etc/default/grub.d/1.cfg",
		"*/50-*": "/etc/default/grub.d/1.cfg",
	} {
		names, _ := fs.Glob(stock, pattern)
		if names == nil {
			t.Errorf("no stock file matches %s", pattern)
		}
		for _, name := range names {
			data, _ := fs.ReadFile(stock, name)
			if strings.Contains(name, "fstab") {
				data = []byte(strings.ReplaceAll(string(data), "/boot ", "/boot/firmware "))
			}
			untouched(t, files{file: string(data)})
		}
	}
	ubuntu, _ := fs.ReadFile(stock, "ubuntu-24.04-raspi/user-data")
	tree, _, _ := scrubbed(t, files{fat + "user-data": string(ubuntu)})
	if got := content(tree, fat+"user-data"); got != "#cloud-config\nssh_pwauth: false\n" {
		t.Errorf("Ubuntu's user-data, with its default password, became\n%s", got)
	}
}

func TestMountUnitsFareAsTheirLinesOfFstab(t *testing.T) {
	const dir, wants = "/etc/systemd/system/", "/etc/systemd/system/multi-user.target.wants/"
	const old = "[Mount]\nWhat=UUID=9\nWhere=/mnt/old\n"
	checkEdits(t, []edit{
		{dir + "mnt-usb.mount", "[Mount]\n#What=LABEL=a\nWhat = /dev/sda1\nWhere=/mnt/usb\n", gone},
		{dir + "var-lib-rancher.mount", "[Mount]\nWhat=LABEL=ssd\nWhere=/var/lib/rancher\n", gone},
		{dir + "nas.mount", "[Mount]\nWhat=//nas/a\nWhere=/nas\nOptions=password=SECRET\n", gone},
		{dir + "mnt-old.mount", old, old + "\n[Mount]\nWhat=UUID=9\nOptions=defaults,nofail\n"},
		{dir + "dev-sda2.swap", "[Swap]\nWhat=/dev/sda2\n", gone},
	})
	going := files{
		dir + `a\x2db.mount`:     "[Mount]\nWhat=/dev/sda1\nWhere=/a-b\n",
		dir + `a\x2db.automount`: "[Automount]\nWhere=/a-b\n", wants + `a\x2db.automount`: `-> ../a\x2db.automount`,
		dir + "swapfile.swap": "[Swap]\nWhat=/swapfile\n", wants + "swapfile.swap": "-> ../swapfile.swap",
		dir + "nas.mount": "[Mount]\nWhat=//nas/a\nWhere=/nas\nType=cifs\nOptions=credentials=/etc/nas\n",
		"/swapfile":       "x", "/etc/nas": "SECRET",
	}
	base := files{
		dir + "dev-zram0.swap": "[Swap]\nWhat=/dev/zram0\n", dir + "masked.mount": "-> /dev/null",
		dir + "tmp.mount":      "[Mount]\nWhat=tmpfs\nWhere=/tmp\nType=tmpfs\n",
		dir + "snap-a-1.mount": "[Mount]\nWhat=/var/lib/snapd/snaps/a_1.snap\nWhere=/snap/a/1\nType=squashfs\n",
	}
	maps.Copy(base, going)
	tree, report, err := scrubbed(t, base)
	if err != nil || len(tree.Changes()) != len(going) {
		t.Fatalf("got %v, the changes %v and the report %q", err, tree.Changes(), report)
	}
	for file := range going {
		if _, err := tree.Lstat(file[1:]); err == nil {
			t.Errorf("%s is there", file)
		}
	}
}
