//go:build linux

package apt

import (
	"context"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
)

// Whatever apt and dpkg print, the running kernel is not purged, and is no reason for a reboot.
func FuzzOutput(f *testing.F) {
	const running = "6.12.48+deb13-arm64"
	m := nodetest.New(f)
	m.Put("/proc/sys/kernel/osrelease", running+"\n")
	f.Add("Inst libc6 [2.41-6] (2.41-12 Debian:13.1/stable [arm64])\nConf libc6 (2.41-12 Debian [arm64])\n" +
		"Inst linux-image-6.12.57+deb13-arm64 (6.12.57-1 Debian [arm64])\n")
	f.Add("Remv linux-image-6.12.43+deb13-arm64 [6.12.43-1]\nRemv linux-image-" + running + " [6.12.48-1]\n")
	f.Add("iH  linux-headers-6.12.43+deb13-common 6.12.43-1 all\nSize: 1024\nInstalled-Size: 7\n")
	f.Fuzz(func(t *testing.T, out string) {
		s := System{Host: m.Host}
		s.Run = func(context.Context, string, ...string) ([]byte, error) { return []byte(out), nil }
		for _, name := range s.oldKernels([]byte(out), `(?:Remv|[ipr]H)`) {
			if strings.TrimLeft(name, "abcdefghijklmnopqrstuvwxyz-") == running {
				t.Errorf("%s is purged", name)
			}
		}
		pending, _, _ := s.Pending(t.Context())
		if why := s.WhyReboot(pending); strings.HasSuffix(why, ", not "+running) {
			t.Errorf("it reboots because %s", why)
		}
		_, _ = s.simulate(t.Context())
		_, _ = s.sizes(t.Context(), []string{"a=1"})
	})
}
