package scrub

import "testing"

// parsed has a file of each format that is edited, and not just removed.
var parsed = [][2]string{
	{fstab, "/dev/sda2 / ext4 ro 0 1\n# a\nUUID=1 /mnt/a\n//nas/a /mnt/b cifs password=b\ntmpfs /home tmpfs\n"},
	{profile, "[connection]\ntype=ethernet\n[ipv4]\nmethod=manual\naddress1=192.0.2.5/24\n"},
	{"/etc/systemd/network/a.network", "[Match]\nMACAddress=02:00:00:00:00:01\n[Network]\nAddress=192.0.2.5/24\n"},
	{"/etc/network/interfaces", "auto lo eth0\niface lo inet loopback\niface eth0 inet static\n address 192.0.2.5\n"},
	{"/etc/dhcpcd.conf", "hostname\ninterface eth0\nstatic ip_address=192.0.2.5/24\nclientid 01:02\n"},
	{"/etc/wpa_supplicant/wpa_supplicant.conf", "country=GB\nnetwork={\n ssid=\"a\"\n psk=\"password\"\n}\n"},
	{"/etc/netplan/a.yaml", "network:\n  version: 2\n  ethernets:\n    eth0: {addresses: [192.0.2.5/24]}\n"},
	{fat + "user-data", "#cloud-config\nhostname: a\nusers: [{name: a, passwd: b}]\npackages: [c]\n"},
	{"/etc/cloud/cloud.cfg", "ssh_authorized_keys: [a]\nchpasswd: {users: [{name: a, password: b}]}\n"},
	{fat + "cmdline.txt", "console=tty1 root=/dev/mmcblk0p2 ro ip=192.0.2.5::192.0.2.1 a=\"b c\"\n"},
	{"/etc/default/grub", "GRUB_CMDLINE_LINUX=\"resume=UUID=1 systemd.unified_cgroup_hierarchy=0 quiet\"\n"},
	{"/etc/systemd/system/srv.mount", "[Mount]\nWhat=/dev/sdb1\nWhere=/srv\n[Install]\nWantedBy=local-fs.target\n"},
	{"/etc/rancher/k3s/config.yaml", "token: a\nnode-name: b\ndisable: [traefik]\n"},
}

// Whatever such a file of a base holds, it is refused, or once is enough to fix it.
func FuzzBase(f *testing.F) {
	for i, seed := range parsed {
		f.Add(uint8(i), seed[1])
	}
	f.Fuzz(func(t *testing.T, i uint8, text string) {
		file := parsed[int(i)%len(parsed)][0]
		tree, _, err := scrubbed(t, files{file: text})
		once := content(tree, file)
		if err != nil || once == gone {
			return
		}
		if tree, _, err = scrubbed(t, files{file: once}); err != nil || content(tree, file) != once {
			t.Errorf("in %s, %q becomes %q: %v", file, once, content(tree, file), err)
		}
	})
}
