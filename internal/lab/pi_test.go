//go:build linux

package lab

import (
	"fmt"
	"testing"
)

func TestReadPiConfig(t *testing.T) {
	const dtb = "bcm2711-rpi-4-b.dtb"
	for name, c := range map[string]struct {
		config, extra string
		want          piBootFiles
	}{
		"defaults": {config: "# kernel=no\n", want: piBootFiles{"kernel8.img", "", dtb, "cmdline.txt"}},
		"automatic initramfs": {
			config: "auto_initramfs=1\r\n[pi5]\nkernel=kernel_2712.img\n",
			want:   piBootFiles{"kernel8.img", "initramfs8", dtb, "cmdline.txt"},
		},
		"prefix and filters": {
			config: "os_prefix=current/\n[tryboot]\n[pi4]\nos_prefix=new/\n[all]\n[pi3]\nkernel=no\n[pi4]\n" +
				"kernel=vmlinuz\ninclude extra.txt\n",
			extra: "initramfs initrd.img followkernel\ncmdline=/args.txt",
			want:  piBootFiles{"current/vmlinuz", "current/initrd.img", "current/" + dtb, "args.txt"},
		},
	} {
		got, err := readPiConfig(func(file string) (string, error) {
			if text, ok := map[string]string{"config.txt": c.config, "extra.txt": c.extra}[file]; ok {
				return text, nil
			}
			return "", fmt.Errorf("no %s", file)
		})
		if err != nil || got != c.want {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
	_, err := readPiConfig(func(string) (string, error) { return "include config.txt", nil })
	wantError(t, err, "includes config.txt twice")
}
