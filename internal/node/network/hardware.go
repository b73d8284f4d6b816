//go:build linux

package network

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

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

// UnblockWiFi lifts the software block from every Wi-Fi radio.
func UnblockWiFi(root string) error {
	radios, _ := filepath.Glob(filepath.Join("/", root, "sys/class/rfkill/*")) // fails only on a bad pattern
	var errs []error
	for _, dir := range radios {
		soft := filepath.Join(dir, "soft")
		if readText(filepath.Join(dir, "type")) == "wlan" && readText(soft) == "1" {
			if err := os.WriteFile(soft, []byte("0"), 0o644); err != nil {
				errs = append(errs, fmt.Errorf("unblock Wi-Fi: %w", err))
			}
		}
	}
	return errors.Join(errs...)
}

// PowerSaveOff keeps every radio awake, since a dozing one misses multicast.
// The kernel does nothing if it is off already, so this may be called often.
func PowerSaveOff() error {
	radios, err := radios()
	errs := []error{err}
	for _, radio := range radios {
		err := nl80211(unix.NL80211_CMD_SET_POWER_SAVE,
			nl.NewRtAttr(unix.NL80211_ATTR_IFINDEX, nl.Uint32Attr(uint32(radio.Index))),
			nl.NewRtAttr(unix.NL80211_ATTR_PS_STATE, nl.Uint32Attr(unix.NL80211_PS_DISABLED)))
		// A driver without the setting does not save power.
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			errs = append(errs, fmt.Errorf("turn off power saving on %s: %w", radio.Name, err))
		}
	}
	return errors.Join(errs...)
}

// SetCountry tells the kernel where the radios are. The image's module option
// does not reach a cfg80211 that is built in, or loaded from the initramfs.
func SetCountry(country string) error {
	if radios, err := radios(); len(radios) == 0 {
		return err
	}
	code := nl.NewRtAttr(unix.NL80211_ATTR_REG_ALPHA2, nl.ZeroTerminated(country))
	if err := nl80211(unix.NL80211_CMD_REQ_SET_REG, code); err != nil {
		return fmt.Errorf("set the Wi-Fi country to %s: %w", country, err)
	}
	return nil
}

// radios is asked first, because merely looking nl80211 up makes the kernel try to load it.
func radios() ([]Link, error) {
	links, err := HardwareLinks("/")
	return slices.DeleteFunc(links, func(l Link) bool { return !l.Wireless }), err
}

func nl80211(command uint8, attributes ...*nl.RtAttr) error {
	family, err := netlink.GenlFamilyGet("nl80211")
	if err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(int(family.ID), unix.NLM_F_ACK)
	request.AddRawData([]byte{command, uint8(family.Version), 0, 0})
	for _, a := range attributes {
		request.AddRawData(a.Serialize())
	}
	_, err = request.Execute(unix.NETLINK_GENERIC, 0)
	return err
}
