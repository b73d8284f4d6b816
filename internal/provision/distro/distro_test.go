package distro

import (
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

const (
	absent = "<absent>"
	usedID = "0123456789abcdef0123456789abcdef\n"
)

// files maps names to content; content that starts with "-> " is a symlink.
type files map[string]string

func (f files) tree() fstest.MapFS {
	tree := fstest.MapFS{}
	for name, content := range f {
		tree[name] = &fstest.MapFile{Data: []byte(content), Mode: 0o644}
		if target, ok := strings.CutPrefix(content, "-> "); ok {
			tree[name] = &fstest.MapFile{Data: []byte(target), Mode: fs.ModeSymlink}
		}
	}
	return tree
}

func check(t *testing.T, base files, changes []plan.Change, want files) {
	t.Helper()
	d := draft.New(base.tree())
	if err := d.Apply(changes...); err != nil {
		t.Fatal(err)
	}
	for name, content := range want {
		got := absent
		if target, err := d.ReadLink(name); err == nil {
			got = "-> " + target
		} else if data, err := d.ReadFile(name); err == nil {
			got = string(data)
		}
		if got != content {
			t.Errorf("%s is %q, want %q", name, got, content)
		}
	}
}

func TestUnattendedReplacesTheWizard(t *testing.T) {
	base := files{
		"lib/systemd/system/userconfig.service": "", "lib/systemd/system/getty@.service": "",
		"etc/ssh/sshd_config.d/rename_user.conf": "Banner x",
	}
	check(t, base, Unattended(base.tree()), files{
		"etc/systemd/system/userconfig.service":                    "-> /dev/null",
		"etc/systemd/system/systemd-firstboot.service":             "-> /dev/null",
		"etc/systemd/system/getty.target.wants/getty@tty1.service": "-> /lib/systemd/system/getty@.service",
		"etc/ssh/sshd_config.d/rename_user.conf":                   absent,
	})
}

func TestSSH(t *testing.T) {
	const want = "etc/systemd/system/multi-user.target.wants/ssh.service"
	base := files{"usr/lib/systemd/system/ssh.service": "", "etc/systemd/system/ssh.service": "-> /dev/null"}
	check(t, base, SSH(base.tree(), true), files{
		want: "-> /usr/lib/systemd/system/ssh.service", "etc/systemd/system/ssh.service": absent,
		"etc/ssh/sshd_config.d/00-prole.conf": "PasswordAuthentication no\n",
	})
	base["etc/systemd/system/sockets.target.wants/ssh.socket"] = "-> /usr/lib/systemd/system/ssh.socket"
	check(t, base, SSH(base.tree(), false), files{want: absent, "etc/ssh/sshd_config.d/00-prole.conf": absent})
}

func TestForgetMachineID(t *testing.T) {
	const resize = "etc/systemd/system/sysinit.target.wants/rpi-resize.service"
	for name, tc := range map[string]struct{ base, want files }{
		"used": {
			files{"etc/machine-id": usedID, "var/lib/dbus/machine-id": usedID},
			files{"etc/machine-id": "", "var/lib/dbus/machine-id": "-> /etc/machine-id"},
		},
		"awaiting its first boot": {files{"etc/machine-id": "uninitialized\n"},
			files{"etc/machine-id": "uninitialized\n"}},
		"root still to grow": {files{"etc/machine-id": usedID, resize: ""},
			files{"etc/machine-id": "uninitialized\n"}},
	} {
		t.Run(name, func(t *testing.T) {
			check(t, tc.base, ForgetMachineID(tc.base.tree()), tc.want)
		})
	}
}

func TestRefuseNode(t *testing.T) {
	for _, base := range []files{
		{"var/lib/prole/data/prole/node/key.pem": ""},
		{"etc/rancher/node/password": ""},
		{"var/lib/rancher/k3s/agent/client-kubelet.key": ""},
		{"var/lib/rancher/k3s/server/tls/server-ca.key": ""},
		{"var/lib/rancher/k3s/storage/pvc-1/data": ""},
		{"var/lib/rancher/rke2/server/node-token": ""},
		{"etc/kubernetes/kubelet.conf": ""},
		{"var/lib/rook/rook-ceph/client.admin.keyring": ""},
		{"var/openebs/local/pvc-1/data": ""},
		{"var/lib/longhorn/replicas/pvc-1/volume.meta": ""},
		{"etc/prole/node.yaml": "", "etc/machine-id": usedID},
	} {
		if RefuseNode(base.tree()) == nil {
			t.Errorf("%v was accepted", base)
		}
	}
	for _, base := range []files{
		{"etc/machine-id": usedID},
		{"etc/prole/node.yaml": "", "etc/machine-id": ""},
		{"var/lib/rancher/k3s/server/manifests/a.yaml": "",
			"var/lib/rancher/k3s/agent/etc/containerd/config.toml.tmpl": ""},
	} {
		if err := RefuseNode(base.tree()); err != nil {
			t.Errorf("%v: %v", base, err)
		}
	}
}

func TestNoSwap(t *testing.T) {
	base := files{
		"etc/fstab": "LABEL=root / ext4 defaults 0 1\r\n/swap.img\tnone\tswap\tsw 0 0\r\n" +
			"#/old none swap\r\nUUID=1 none swap sw 0 0",
		"swap.img": "pages", "var/swap": "pages", "etc/rpi/swap.conf": "",
		"lib/systemd/system/dphys-swapfile.service": "",
	}
	changes, warnings, err := NoSwap(base.tree())
	if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0], "UUID=1") {
		t.Fatalf("warnings %q, %v", warnings, err)
	}
	check(t, base, changes, files{
		"etc/fstab": "LABEL=root / ext4 defaults 0 1\n# /swap.img\tnone\tswap\tsw 0 0\n" +
			"#/old none swap\n# UUID=1 none swap sw 0 0",
		"swap.img": absent, "var/swap": absent,
		"etc/rpi/swap.conf.d/90-prole.conf":         "[Main]\nMechanism=zram\n",
		"etc/systemd/system/dphys-swapfile.service": "-> /dev/null",
	})
	if changes, _, _ := NoSwap(files{"etc/fstab": "/dev/zram0 none swap sw 0 0\r\n"}.tree()); changes != nil {
		t.Errorf("a base without a swap file gets %v", changes)
	}
}

func TestTimezone(t *testing.T) {
	base := files{"usr/share/zoneinfo/Europe/Oslo": "TZif", "etc/timezone": "Etc/UTC\n"}
	changes, warnings := Timezone(base.tree(), "Europe/Oslo")
	check(t, base, changes,
		files{"etc/localtime": "-> /usr/share/zoneinfo/Europe/Oslo", "etc/timezone": "Europe/Oslo\n"})
	if _, unknown := Timezone(base.tree(), "Asia/Tokyo"); warnings != nil || len(unknown) != 1 {
		t.Errorf("warnings are %q for a known zone and %q for an unknown one", warnings, unknown)
	}
}

func TestOnlyAnotherInitSystemIsRefused(t *testing.T) {
	for _, tc := range []struct {
		base    files
		refused bool
	}{
		{files{"etc/inittab": "", "sbin/init": ""}, true},
		{files{"sbin/openrc": ""}, true},
		{files{"etc/inittab": "", "lib/systemd/systemd": ""}, false},
		{files{"sbin/init": ""}, false},
	} {
		if err := CheckInit(tc.base.tree()); (err != nil) != tc.refused {
			t.Errorf("%v: %v", tc.base, err)
		}
	}
}

func TestWarningsNameWhatIsMissing(t *testing.T) {
	base := files{"lib/systemd/systemd": "", "usr/sbin/sshd": "", "usr/bin/sudo": "", "sbin/mkfs.ext4": "",
		"sbin/e2fsck": "", "sbin/blkid": "", "bin/mount": ""}
	cfg := &config.Config{User: config.User{Name: "ada", SSHKeys: []string{"key"}}}
	if got := Warnings(base.tree(), cfg); got != nil {
		t.Errorf("a complete base gets %q", got)
	}
	delete(base, "usr/sbin/sshd")
	cfg.Storage.Mounts = []config.Mount{{Path: "/mnt/nas", Device: "nas:/export"}}
	cfg.Packages, cfg.User.SSHKeys = []string{"open-iscsi"}, nil
	got := strings.Join(Warnings(base.tree(), cfg), "\n")
	for _, want := range []string{"no sshd", "no apt-get", "no SSH key", "nfs-common"} {
		if !strings.Contains(got, want) {
			t.Errorf("no warning with %q in\n%s", want, got)
		}
	}
}
