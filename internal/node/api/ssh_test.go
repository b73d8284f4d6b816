//go:build linux

package api

import (
	"reflect"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestReadSSH(t *testing.T) {
	m := nodetest.New(t)
	keys := []string{"ssh-ed25519 AAAA root@pi"}
	for _, step := range []struct {
		file, text string
		want       protocol.SSH
	}{
		{"/etc/ssh/ssh_host_ed25519_key", "private", protocol.SSH{}},
		{"/usr/sbin/sshd", "", protocol.SSH{Port: 22}},
		{"/etc/ssh/ssh_host_rsa_key.pub", "", protocol.SSH{Port: 22}},
		{"/etc/ssh/ssh_host_ed25519_key.pub", keys[0] + "\n", protocol.SSH{Port: 22, HostKeys: keys}},
		{"/etc/ssh/sshd_config", "#Port 23\nGatewayPorts no\n", protocol.SSH{Port: 22, HostKeys: keys}},
		{"/etc/ssh/sshd_config.d/a.conf", "# mine\r\n port=2222\r\n", protocol.SSH{Port: 2222, HostKeys: keys}},
	} {
		m.Put(step.file, step.text)
		if got := readSSH(m.Host, ""); !reflect.DeepEqual(got, step.want) {
			t.Errorf("after %s: %+v, want %+v", step.file, got, step.want)
		}
	}
}
