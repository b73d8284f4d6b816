//go:build linux

package network

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
)

// linkFile is a path in an interface's sysfs directory.
func linkFile(root string, names ...string) string {
	return filepath.Join("/", root, "sys/class/net", filepath.Join(names...))
}

// readText returns "" for a file that is missing, as a sysfs file is once its device has gone.
func readText(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(string(data))
}

func isWireless(root, name string) bool {
	return slices.Contains(strings.Fields(readText(linkFile(root, name, "uevent"))), "DEVTYPE=wlan")
}

// HardwareLinks returns the physical Ethernet and Wi-Fi interfaces, up or not,
// with no Addr. The order does not depend on their names or on which driver
// loaded first: wired before wireless, built-in before USB, then by place on the bus.
// MAC is the permanent address; it is nil if the kernel makes one up at each boot.
func HardwareLinks(root string) ([]Link, error) {
	entries, err := os.ReadDir(linkFile(root))
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	var links []Link
	devices := map[string]string{}
	for _, e := range entries {
		const ethernet = "1"
		name := e.Name()
		device, err := filepath.EvalSymlinks(linkFile(root, name, "device"))
		if err != nil || readText(linkFile(root, name, "type")) != ethernet {
			continue
		}
		devices[name] = device
		index, _ := strconv.Atoi(readText(linkFile(root, name, "ifindex")))
		link := Link{Name: name, Index: index, MAC: permanentMAC(root, name), Wireless: isWireless(root, name)}
		links = append(links, link)
	}
	slices.SortStableFunc(links, func(a, b Link) int {
		da, db := devices[a.Name], devices[b.Name]
		usbLast := falseFirst(strings.Contains(da, "/usb"), strings.Contains(db, "/usb"))
		return cmp.Or(falseFirst(a.Wireless, b.Wireless), usbLast, cmp.Compare(da, db))
	})
	return links, nil
}

func currentMAC(root, name string) net.HardwareAddr {
	mac, _ := net.ParseMAC(readText(linkFile(root, name, "address")))
	return mac
}

func permanentMAC(root, name string) net.HardwareAddr {
	const random, setByUser = "1", "3"
	current := currentMAC(root, name)
	switch readText(linkFile(root, name, "addr_assign_type")) {
	case random:
		return nil
	case setByUser:
		// NetworkManager changes the address while it scans, and sysfs does not have the real one.
		link, err := netlink.LinkByName(name)
		if err == nil && len(link.Attrs().PermHWAddr) > 0 && linkFile(root) == linkFile("/") {
			return link.Attrs().PermHWAddr
		}
	}
	return current
}
