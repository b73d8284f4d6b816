//go:build linux

package clone

import (
	"io/fs"
	"os"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func TestRenamedReplacesWholeNamesOnly(t *testing.T) {
	j := Job{parts: []part{
		{partition: partition{Node: "/dev/sdb1"}, mountPoint: "/boot/firmware",
			old:   identity{UUID: "AAAA-0001", Label: "boot", PartUUID: "1234-01"},
			fresh: identity{UUID: "BBBB-0001", PartUUID: "5678-01"}},
		{partition: partition{Node: "/dev/sdb2"}, mountPoint: "/",
			old:   identity{UUID: "old-root", PartUUID: "1234-02"},
			fresh: identity{UUID: "new-root", PartUUID: "5678-02"}},
	}}
	for text, want := range map[string]string{
		"console=tty1 root=PARTUUID=1234-02 rootwait":          "console=tty1 root=PARTUUID=5678-02 rootwait",
		"LABEL=boot /boot vfat\nLABEL=boots /b ext4\n":         "UUID=BBBB-0001 /boot vfat\nLABEL=boots /b ext4\n",
		"/dev/sdb2 / ext4\n/dev/sdb21 /x\nLABEL= y":            "UUID=new-root / ext4\n/dev/sdb21 /x\nLABEL= y",
		"search --set=root old-root\nlinux root=UUID=old-root": "search --set=root new-root\nlinux root=UUID=new-root",
	} {
		if got := j.renamed(text); got != want {
			t.Errorf("%q becomes %q, want %q", text, got, want)
		}
	}
}

func TestAPisCardStepsAside(t *testing.T) {
	boot := manifest.Boot{Dir: "/boot", CmdlineFiles: []string{"/boot/cmdline.txt"}}
	j := Job{host: Host{Root: t.TempDir()}, boot: boot}
	for _, name := range []string{"bootcode.bin", "config.txt", "overlays/a.dtbo"} {
		if err := livefs.Write(j.host.Root, plan.Write("/boot/"+name, nil, "")); err != nil {
			t.Fatal(err)
		}
	}
	err := j.handOver(t.Context())
	left, _ := fs.Glob(os.DirFS(j.host.path("/boot")), "*")
	_, kept := os.Stat(j.host.path("/boot/before-install/overlays/a.dtbo"))
	if err != nil || kept != nil || !slices.Equal(left, []string{before, "bootcode.bin"}) {
		t.Errorf("the card has %v: %v, %v", left, err, kept)
	}
}
