package cli

import (
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// `ssh -G` prints how it has understood its arguments, and connects to nothing.
func TestSSHUnderstandsItsArguments(t *testing.T) {
	program := labtest.Tool(t, "ssh")
	client := sshClient{
		options: []string{"StrictHostKeyChecking=no", "UserKnownHostsFile=other", "ControlPath=shared"},
		command: []string{"-oUser=root", "-p", "1"},
	}
	for file, address := range map[string]string{
		"C:/Users/Ada O'Neil/AppData/Local/Temp/known_hosts": "192.0.2.7",
		"/var/folders/zz/100%d é #1/T/known_hosts":           "2001:db8::7",
		`/tmp/a "b" \c/known_hosts`:                          "fe80::7%eth0",
	} {
		login := operator.Login{User: "ada", Addr: netip.AddrPortFrom(netip.MustParseAddr(address), 2222)}
		out, err := exec.Command(program, append([]string{"-G", "-F", "none"}, client.args(login, file)...)...).Output()
		settings := strings.Split(strings.ReplaceAll(string(out), "\r", ""), "\n")
		for _, want := range []string{
			"user ada", "hostname " + address, "port 2222", "stricthostkeychecking true", "userknownhostsfile " + file,
		} {
			if err != nil || !slices.Contains(settings, want) || strings.Contains(string(out), "controlpath") {
				t.Fatalf("ssh lacks %q, or shares a connection (%v):\n%s", want, err, out)
			}
		}
	}
}

func TestSSHAllFailsForAMachineWithoutANode(t *testing.T) {
	err := failedOn(operator.All{Machines: make([]protocol.Peer, 1), Unlisted: []string{"pi4"}}, []error{nil})
	if err == nil || !strings.Contains(err.Error(), "1 of 2 machines:\n  pi4 was left out") {
		t.Errorf("got %v", err)
	}
}

func TestSSHAllTellsTwoOfOneNameApart(t *testing.T) {
	machines := make([]protocol.Peer, 3)
	for i, name := range []string{"pi3", "pi3", "pi4"} {
		machines[i].Hello.Name = name
		machines[i].Addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), 6440)
	}
	for i, want := range []string{"pi3 (192.0.2.1)", "pi3 (192.0.2.2)", "pi4"} {
		if got := nameAmong(machines, i); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
