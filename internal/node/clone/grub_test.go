//go:build linux

package clone

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
)

func TestGrubIsInstalledForTheCopysOwnBootDirectory(t *testing.T) {
	for point, want := range map[string][]string{
		"/boot/efi": {"mount -t ext4 /dev/sda1 /run/prole/install/sda1", "/run/prole/install/sda1/boot"},
		"/boot":     {"mount -t ext4 /dev/sda15 /run/prole/install/sda15", "/run/prole/install/sda15"},
	} {
		var ran []string
		root, ext4 := t.TempDir(), identity{Type: "ext4"}
		run := func(_ context.Context, name string, args ...string) ([]byte, error) {
			ran = append(ran, strings.ReplaceAll(name+" "+strings.Join(args, " "), root, ""))
			return nil, nil
		}
		j := Job{host: Host{root, run}, target: blockdev.Device{Name: "sda"}, biosGrub: true, parts: []part{
			{copy: "/dev/sda14"}, {mountPoint: point, copy: "/dev/sda15", old: ext4},
			{mountPoint: "/", copy: "/dev/sda1", old: ext4},
		}}
		want[1] = "grub-install --target=i386-pc --boot-directory=" + want[1] + " /dev/sda"
		if err := j.installGrub(t.Context()); err != nil || !slices.Equal(ran, want) {
			t.Errorf("ran %q (%v), want %q", ran, err, want)
		}
	}
}
