//go:build linux

package blockdev

import (
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/kmsg"
)

// busNews is how the kernel's messages begin about a disk or a way to one, also one that is lost or fails to answer.
var busNews = regexp.MustCompile(`^(usb|hub |uas|[eox]hci|dwc|scsi|sd |ahci|ata\d|nvme|mmc|sdhci|virtio_blk|blkfront|` +
	`pci |brcm-pcie|mpt|megaraid|sas|hpsa|smartpqi|aacraid)`)

// youngBoot is how long the log's clock is trusted to agree with the uptime.
const youngBoot = 10 * time.Minute

// QuietFor is how long no disk has come or gone, or has begun to. It is zero where the kernel's log does not prove it.
func (s *System) QuietFor() time.Duration {
	// While udev has work, the driver of a bus may be yet to load.
	if _, err := os.Stat(s.host("/run/udev/queue")); err == nil {
		return 0
	}
	text, _ := os.ReadFile(s.host("/proc/uptime"))
	seconds, _, _ := strings.Cut(string(text), " ")
	uptime, err := time.ParseDuration(seconds + "s")
	if err != nil || uptime > youngBoot {
		return 0
	}
	log, err := kmsg.Open(s.host("/dev/kmsg"))
	if err != nil {
		return 0
	}
	defer log.Close()
	var last time.Duration
	err = log.Read(func(at time.Duration, text []byte) {
		if busNews.Match(text) {
			last = max(last, at)
		}
	})
	if err != nil || last == 0 {
		return 0
	}
	return max(0, uptime-last)
}
