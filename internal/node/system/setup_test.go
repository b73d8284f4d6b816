//go:build linux

package system

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/loop"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
)

func always() bool { return true }

// begin is a start of the node's program, up to its step for the host settings.
func begin(t *testing.T, m *nodetest.Machine, own manifest.Manifest) *Setup {
	s := NewSetup(m.Host, loop.New(m.Host), &own)
	if err := s.Step(t.Context()); err != nil {
		t.Fatal(err)
	}
	return s
}

// failing starts the node's program with these settings, and returns those that are not in force.
func failing(t *testing.T, m *nodetest.Machine, h config.Host) string {
	failed := begin(t, m, manifest.Manifest{Host: h}).try(t.Context(), always)
	return strings.Join(slices.Sorted(maps.Keys(failed)), ", ")
}

// playing notes each command, and gives the answer for it, if there is one. One that begins with ! is an error.
func playing(m *nodetest.Machine, answers map[string]string) (ran *[]string) {
	ran = new([]string)
	m.Run = func(_ context.Context, name string, args ...string) ([]byte, error) {
		command := strings.Join(append([]string{name}, args...), " ")
		if len(args) > 0 && args[0] == "show" {
			return []byte(strings.ReplaceAll(answers[args[len(args)-1]], " ", "\n")), nil
		}
		*ran = append(*ran, command)
		if cause, fails := strings.CutPrefix(answers[command], "!"); fails {
			return nil, errors.New(cause)
		}
		return []byte(answers[command]), nil
	}
	return ran
}

func TestNoSettingsRunAndWriteNothing(t *testing.T) {
	m := nodetest.New(t)
	ran := playing(m, nil)
	if failed := failing(t, m, config.Host{}); failed != "" || len(*ran) > 0 || m.Exists("/var/lib/prole") {
		t.Errorf("it ran %q, and failed at %q", *ran, failed)
	}
}

func TestSysctlsReturnToTheirEarlierValues(t *testing.T) {
	m := nodetest.New(t)
	playing(m, nil)
	files := []string{"vm/swappiness", "net/ipv4/ip_forward", "net/ipv4/conf/default/rp_filter",
		"net/ipv4/conf/eth0.20/rp_filter"}
	for _, file := range files {
		m.Put("/proc/sys/"+file, "0\n")
	}
	values := func() (all string) {
		for _, file := range files {
			all += m.Read("/proc/sys/" + file)
		}
		return all
	}
	failed := failing(t, m, config.Host{Sysctl: map[string]string{
		"vm.swappiness": "7", "net.ipv4.ip_forward": "1", "net.ipv4.conf.*.rp_filter": "2",
		"net.ipv4.conf.eth0/20.rp_filter": "1", "net.ipv4.conf.cni0.rp_filter": "1",
		"net.ipv4.conf.cni0.none": "1", "vm.none": "1",
	}})
	if values() != "7121" || failed != "sysctl net.ipv4.conf.cni0.none = 1, sysctl vm.none = 1" {
		t.Errorf("the values are %s, and it failed at %q", values(), failed)
	}
	failing(t, m, config.Host{Sysctl: map[string]string{"vm.swappiness": "8"}})
	// Pods still need forwarding.
	if failed := failing(t, m, config.Host{}); values() != "0100" || failed != "" {
		t.Errorf("the values are %s, and it failed at %q", values(), failed)
	}
}

func TestOnlyIdleModulesAreUnloaded(t *testing.T) {
	m := nodetest.New(t)
	ran := playing(m, map[string]string{
		"modprobe none": "!not found", "rmmod held": "!in use",
		"ip -details -json link show up": `[{}, {"linkinfo": {"info_kind": "vlan"}}]`,
	})
	m.Put("/sys/module/r8152/drivers/usb:r8152/2-1:1.0/driver", "")
	modules := []string{"idle", "held", "none", "r8152", "8021q", "br_netfilter"}
	if failed := failing(t, m, config.Host{Modules: modules}); failed != "module none" {
		t.Errorf("it failed at %q", failed)
	}
	failed := failing(t, m, config.Host{})
	unloads := slices.DeleteFunc(*ran, func(command string) bool { return !strings.HasPrefix(command, "rmmod") })
	if got := fmt.Sprint(unloads); failed != "" || got != "[rmmod idle rmmod held rmmod none rmmod held]" {
		t.Errorf("it ran %s, and failed at %q", got, failed)
	}
}

func TestUnitsAreLeftAsTheyWereFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const on, off = "LoadState=loaded UnitFileState=enabled ActiveState=active Result=success",
			"LoadState=loaded UnitFileState=disabled ActiveState=inactive Result=success"
		const gone = "LoadState=not-found ActiveState=inactive"
		m, states := nodetest.New(t), map[string]string{
			"base.service": on, "new.service": off, "none.service": gone,
			"ran.service": on + " ActiveState=inactive Type=oneshot InactiveExitTimestampMonotonic=5",
			"bad.service": on + " ActiveState=activating Result=exit-code",
		}
		ran := playing(m, states)
		failed := failing(t, m, config.Host{Units: slices.Sorted(maps.Keys(states))})
		if got := strings.ReplaceAll(fmt.Sprint(*ran), "systemctl ", ""); got != "[start bad.service "+
			"enable new.service start new.service]" || failed != "unit bad.service, unit none.service" {
			t.Errorf("it ran %s, and failed at %q", got, failed)
		}
		const link = "/etc/systemd/system/multi-user.target.wants/none.service"
		m.Put(link+"~", "")
		if err := os.Symlink("../none.service", m.Path(link)); err != nil {
			t.Fatal(err)
		}
		states["new.service"], *ran = on, nil
		failed = failing(t, m, config.Host{})
		changes := slices.DeleteFunc(*ran, func(command string) bool { return strings.Contains(command, "reset") })
		if got := fmt.Sprint(changes); got != "[systemctl stop new.service systemctl disable new.service]" ||
			failed != "" || m.Exists(link) {
			t.Errorf("it ran %s, and failed at %q", got, failed)
		}
	})
}

func TestTheStoreOfCAsIsMadeOnceForEachList(t *testing.T) {
	m := nodetest.New(t)
	ran, ca := playing(m, nil), config.Host{CACertificates: []string{"a.crt"}}
	for i, step := range []struct {
		config.Host
		runs int
	}{{ca, 1}, {ca, 1}, {config.Host{}, 2}, {config.Host{}, 2}} {
		// k3s starts right after the step.
		if begin(t, m, manifest.Manifest{Host: step.Host}); len(*ran) != step.runs {
			t.Errorf("by start %d it has run %q", i, *ran)
		}
	}
}
