//go:build linux

package apt

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
)

func TestOnlyANewerKernelOfTheSameFlavourNeedsAReboot(t *testing.T) {
	for _, c := range []struct{ running, installed, want string }{
		{"6.1.0-9-amd64", "6.1.0-10-amd64 6.1.0-8-amd64", "6.1.0-10-amd64"},
		{"6.12.43+deb13-amd64", "6.12.48+deb13-cloud-amd64 6.12.48+deb13-rt-amd64", ""},
		{"6.12.57+deb13-arm64", "6.12.57+deb13+1-arm64", "6.12.57+deb13+1-arm64"},
		{"6.12.25+rpt-rpi-v8", "6.12.34+rpt-rpi-2712", ""},
		{"6.1.0-rpi7-rpi-2712", "6.6.20+rpt-rpi-2712 6.6.31+rpt-rpi-v8", "6.6.20+rpt-rpi-2712"},
		{"6.8.0-1010-raspi", "6.8.0-1009-raspi 6.8.0-1011-raspi.dpkg-new", ""},
		{"6.8.0-45-generic", "6.11.0-9-generic 6.14.0-1-generic-64k", "6.11.0-9-generic"},
		{"6.6.31-v8+", "6.12.34+rpt-rpi-v8", ""},
	} {
		m := nodetest.New(t)
		m.Put("/proc/sys/kernel/osrelease", c.running+"\n")
		for release := range strings.FieldsSeq(c.installed) {
			m.Put("/boot/vmlinuz-"+release, "kernel")
		}
		if _, got, _ := strings.Cut(System{Host: m.Host}.WhyReboot(nil), ", not "); got != c.want {
			t.Errorf("%s with %s reboots for %q", c.running, c.installed, got)
		}
	}
}
