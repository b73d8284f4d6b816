//go:build linux && e2e

package e2e

import (
	"errors"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

func TestAddonsVirtualIPLeavesWithThePods(t *testing.T) {
	s := newAddonScene(t)
	vip := s.LAN.Nth(200).String()
	bundle := s.render("k3s: {server: {" + noControllers + "}}\naddons: {vip: {address: " + vip + "}}")
	server := s.Native("server", config.RoleInit)
	server.Put(addonfile.Path, bundle)
	server.Start(fast...)
	s.AwaitStatus(server.Addr, "has its add-ons", func(m protocol.Status) bool { return len(m.Addons) > 0 })
	_, err := server.Output("ip", "address", "add", vip+"/32", "dev", "eth0") // as kube-vip does
	s.Must(err)

	server.Put("/disk-pulled", "")
	s.AwaitBlocked(server.Addr, reason.DataDiskMissing)
	s.Await("the virtual IP has gone, and the server's own has not", func() error {
		addresses, err := server.Output("ip", "-brief", "address")
		if strings.Contains(addresses, vip+"/") || !strings.Contains(addresses, server.Addr.String()+"/") {
			return errors.New(addresses)
		}
		return err
	})
}
