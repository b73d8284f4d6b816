//go:build linux

// Command flannel does the job of flannel's CNI plugin, which is not to be had as a module: it hands each pod to the
// real bridge plugin, with the range that flannel has leased and the options that k3s sets.
package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const bridgeConfig = `{"cniVersion": "1.0.0", "name": "cbr0", "type": "bridge", "mtu": %s, "ipMasq": false,
  "isGateway": true, "isDefaultGateway": true, "hairpinMode": true, "forceAddress": true,
  "ipam": {"type": "host-local", "dataDir": %q, "ranges": [%s], "routes": [%s]}}
`

type config struct{ SubnetFile, DataDir string }

func main() {
	err := run()
	// A plugin that fails has printed its own error.
	if _, failed := errors.AsType[*exec.ExitError](err); err != nil && !failed {
		fmt.Printf(`{"cniVersion": "1.0.0", "code": 999, "msg": %q}`, err)
	}
	if err != nil {
		os.Exit(1)
	}
}

func run() error {
	var c config
	if err := json.NewDecoder(os.Stdin).Decode(&c); err != nil {
		return err
	}
	c.SubnetFile, c.DataDir = cmp.Or(c.SubnetFile, "/run/flannel/subnet.env"), cmp.Or(c.DataDir, "/var/lib/cni")
	// A pod is taken down with the configuration that it was set up with.
	saved := filepath.Join(c.DataDir, "flannel", os.Getenv("CNI_CONTAINERID"))
	switch os.Getenv("CNI_COMMAND") {
	case "ADD":
		text, err := c.forBridge()
		if err != nil {
			return err
		}
		if err := errors.Join(os.MkdirAll(filepath.Dir(saved), 0o700), os.WriteFile(saved, text, 0o600)); err != nil {
			return err
		}
		return bridge(text)
	case "DEL":
		text, err := os.ReadFile(saved)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err := cmp.Or(err, bridge(text)); err != nil {
			return err
		}
		return os.Remove(saved)
	case "VERSION":
		return bridge([]byte(`{"cniVersion": "1.0.0"}`))
	}
	return nil
}

func (c config) forBridge() ([]byte, error) {
	text, err := os.ReadFile(c.SubnetFile)
	if err != nil {
		return nil, fmt.Errorf("loadFlannelSubnetEnv failed: %w", err)
	}
	var mtu string
	var ranges, routes []string
	for _, line := range strings.Fields(string(text)) {
		switch key, value, _ := strings.Cut(line, "="); key {
		case "FLANNEL_MTU":
			mtu = value
		case "FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET":
			gateway, err := netip.ParsePrefix(value)
			if err != nil {
				return nil, err
			}
			ranges = append(ranges, fmt.Sprintf(`[{"subnet": %q}]`, gateway.Masked()))
		case "FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK":
			routes = append(routes, fmt.Sprintf(`{"dst": %q}`, value))
		}
	}
	leases := filepath.Join(c.DataDir, "networks")
	return fmt.Appendf(nil, bridgeConfig, mtu, leases, strings.Join(ranges, ","), strings.Join(routes, ",")), nil
}

func bridge(config []byte) error {
	cmd := exec.Command(filepath.Join(filepath.Dir(os.Args[0]), "bridge"))
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(config), os.Stdout, os.Stderr
	return cmd.Run()
}
