//go:build linux

package network

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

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
