//go:build linux && e2e

package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
)

// watched covers thirty passes of the boot sequence, and a server's survey of the LAN.
const watched = 150 * time.Second

// BenchmarkNode watches the node binary on the demo's two machines, once they have joined. Its peer is the kubelet.
func BenchmarkNode(b *testing.B) {
	labtest.Root(b)
	s := scenario.New(b, "")
	d := s.Demo()
	const ours = "/proc/$(systemctl show -P MainPID prole-firstboot)"
	written := map[*lab.VM]float64{d.Server: 0, d.Agent: 0}
	for vm := range written {
		written[vm] = field(s.Run(vm, "touch /run/bench; cat "+ours+"/io"), "\nwrite_bytes:")
	}
	time.Sleep(watched)
	for vm, before := range written {
		status := s.Run(vm, "cat "+ours+"/status")
		fmt.Printf("%s: resident %.1f MiB, at most %.1f MiB; the kubelet %.1f MiB\n", vm.Name,
			field(status, "VmRSS:")/1024, field(status, "VmHWM:")/1024,
			field(s.Run(vm, "cat /proc/$(pidof kubelet)/status"), "VmRSS:")/1024)
		fmt.Printf("%s: in %v it wrote %.0f bytes to disks, and %s lines to the journal; "+
			"changed on the card by anyone: %q\n", vm.Name, watched,
			field(s.Run(vm, "cat "+ours+"/io"), "\nwrite_bytes:")-before,
			s.Run(vm, "journalctl -q -u prole-firstboot --since @$(stat -c %Y /run/bench) | wc -l"),
			s.Run(vm, "find / /boot/efi -xdev -type f -newer /run/bench"))
	}
	findings, err := s.CLI("health")
	fmt.Printf("health: %v\n%s\n", err, findings)
	b.ReportMetric(0, "ns/op")
}
