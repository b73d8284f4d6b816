//go:build linux

package host

import (
	"strings"
	"testing"
)

func TestOnlyADiskThatComesOrGoesWakesTheNode(t *testing.T) {
	for event, want := range map[string]bool{
		"add@/devices/x/block/sda ACTION=add DEVPATH=/devices/x/block/sda SUBSYSTEM=block DEVNAME=sda ":       true,
		"remove@/devices/x/block/sda ACTION=remove DEVPATH=/devices/x/block/sda SUBSYSTEM=block DEVNAME=sda ": true,
		"change@/devices/x/block/sda ACTION=change DEVPATH=/devices/x/block/sda SUBSYSTEM=block DEVNAME=sda ": false,
		"add@/devices/virtual/net/veth0 ACTION=add DEVPATH=/devices/virtual/net/veth0 SUBSYSTEM=net ":         false,
	} {
		if got := changesDisks([]byte(strings.ReplaceAll(event, " ", "\x00"))); got != want {
			t.Errorf("%s: got %t", event, got)
		}
	}
}
