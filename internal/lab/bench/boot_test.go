//go:build linux && e2e

package bench

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// BenchmarkBoot times VMs from their DHCP lease to the start of k3s's process. The peer is the first release.
func BenchmarkBoot(b *testing.B) {
	labtest.Root(b)
	ours := func(s *scenario.Scene, role config.Role) string { return s.Build("x86", role) }
	releases := []struct {
		name  string
		build func(*scenario.Scene, config.Role) string
	}{{"first-release", (*scenario.Scene).BuildFirstRelease}, {"ours", ours}}

	b.Run("agent", func(b *testing.B) {
		s := scenario.New(b, "")
		s.Server()
		var fresh, again []float64
		for _, r := range releases {
			vm := s.Boot(lab.VMConfig{Name: r.name, Image: r.build(s, config.RoleAgent), CardBus: lab.Virtio})
			fresh = append(fresh, linkToK3s(s, vm, "a new agent"))
			boot := vm.Boots() + 1
			// With no drain. The connection may end before the command does.
			_, _ = vm.Run("systemctl stop prole-firstboot k3s-agent; systemctl reboot --force")
			s.Must(vm.WaitBoot(boot, s.Timeout))
			again = append(again, linkToK3s(s, vm, "a member's reboot"))
			vm.PowerCut()
		}
		fmt.Printf("a new agent: %.1f s, %.2f times the first release's %.1f s\n",
			fresh[1], fresh[1]/fresh[0], fresh[0])
		fmt.Printf("a member's reboot: %.1f s, and %.1f s in the first release\n", again[1], again[0])
		b.ReportMetric(0, "ns/op")
	})
	for _, r := range releases {
		b.Run("server/"+r.name, func(b *testing.B) {
			s := scenario.New(b, "")
			vm := s.Boot(lab.VMConfig{Name: r.name, Image: r.build(s, config.RoleAuto), CardBus: lab.Virtio})
			took := linkToK3s(s, vm, "the first server")
			fmt.Printf("the first server, %s: %.1f s, %.2f times the window\n", r.name, took,
				took/election.Window.Seconds())
			b.ReportMetric(0, "ns/op")
		})
	}
}

var (
	journalLine = regexp.MustCompile(`(?m)^\[ *([\d.]+)\] \S+ (.*)$`)
	lease       = regexp.MustCompile(`\[ *([\d.]+)\] .*\{add\} address \S+ label \S+ family 2\n`)
)

// linkToK3s waits until a machine has started k3s, prints its steps, and returns the seconds since its lease.
func linkToK3s(s *scenario.Scene, vm *lab.VM, what string) float64 {
	s.AwaitStatus(vm.Addr, "has started k3s", func(m protocol.Status) bool {
		return m.Step == "watch" || m.State == protocol.StateJoined
	})
	const started = "systemctl show -P ExecMainStartTimestampMonotonic k3s k3s-agent | grep '^[1-9]'"
	micros := number(s.Run(vm, "until "+started+"; do sleep 1; done"))
	const journal = "journalctl -b --no-hostname -o short-monotonic "
	leased := lease.FindStringSubmatch(s.Run(vm, journal+"-u connman") + "\n")
	if leased == nil {
		s.T.Fatalf("%s has logged no lease", vm.Name)
	}
	up := number(leased[1])
	took := micros/1e6 - up
	var steps strings.Builder
	for _, line := range journalLine.FindAllStringSubmatch(s.Run(vm, journal+"-u prole-firstboot -u '*.mount'"), -1) {
		if at := number(line[1]) - up; at > -6 && at <= took {
			fmt.Fprintf(&steps, "%7.2f %.100s\n", at, line[2])
		}
	}
	fmt.Printf("%s, %s, in seconds since the lease:\n%s%7.2f k3s runs\n", vm.Name, what, &steps, took)
	return took
}

func number(text string) float64 {
	n, _ := strconv.ParseFloat(text, 64) // the patterns admit only numbers
	return n
}
