//go:build linux && e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// avahiScript runs in a mount namespace of its own, with the unpacked avahi as $1, a host name as $2,
// and then a command.
const avahiScript = `cd "$1"; mount -t tmpfs none etc; mount -t tmpfs none run; mount --rbind /dev dev; mkdir run/dbus
printf 'root:x:0:0::/:\navahi:x:0:0::/:\n' >etc/passwd; printf 'root:x:0:\navahi:x:0:\n' >etc/group
printf '[server]\nhost-name=%s\n' "$2" >etc/avahi.conf
echo '<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>' >etc/bus.conf
shift 2; exec chroot . busybox sh -ec 'dbus-daemon --config-file=/etc/bus.conf --nofork &
until [ -S /run/dbus/system_bus_socket ]; do busybox sleep 0.1; done
avahi-daemon -f /etc/avahi.conf --no-drop-root --no-chroot --no-rlimits &
until "$@"; do busybox sleep 1; done; wait' sh "$@"`

func startAvahi(s *scenario.Scene, h *lab.Host, command ...string) *lab.Process {
	cache, err := lab.CacheDir()
	s.Must(err)
	p := s.Lab.Start("avahi-"+h.Name, h.Command("unshare",
		append([]string{"--mount", "sh", "-ec", avahiScript, "sh", filepath.Join(cache, "avahi"), "avahi-" + h.Name},
			command...)...))
	_, err = p.WaitLog("Server startup complete", s.Timeout)
	s.Must(err)
	return p
}

// The node shares its port with an avahi that was there first.
// Another host's avahi hears it announce itself, and a later one asks.
func TestClusterIsResolvedByAvahi(t *testing.T) {
	s := newScene(t, "")
	node := s.Native("pi", config.RoleAgent)
	startAvahi(s, node.Host, "busybox", "true")
	browse := []string{"avahi-browse", "--resolve", "--parsable", "--no-db-lookup", "_prole._tcp"}
	resolved := fmt.Sprintf(`(?m)^=;eth0;IPv4;pi[^;]*;_prole._tcp;local;[^;]+;%s;%d;.*`, node.Addr, protocol.Port)
	early := startAvahi(s, s.LAN.Host("early"), browse...)
	node.Start()
	_, err := early.WaitLog(resolved, s.Timeout)
	s.Must(err)
	line, err := startAvahi(s, s.LAN.Host("late"), browse...).WaitLog(resolved, s.Timeout)
	s.Must(err)
	s.Say("avahi-browse: %s", line[0])
	s.AwaitStatus(node.Addr, "answers the laptop", func(protocol.Status) bool { return true })
}
