//go:build linux

package health

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
)

// A device's name ends up in a finding, so it is one word whatever the kernel has logged.
func FuzzKernelLog(f *testing.F) {
	m := nodetest.New(f)
	m.Put("/dev/kmsg", "")
	m.Put("/proc/uptime", "3600.25 7000.00")
	f.Add([]byte("3,1,600000000,-;I/O error, dev sdb, sector 8 op 0x0:(READ)\n SUBSYSTEM=block\n" +
		"6,2,7,-;usb 2-1.4: reset high-speed USB device number 4\n2,3,9,-;hwmon hwmon1: Undervoltage detected!\n"))
	f.Fuzz(func(t *testing.T, records []byte) {
		if err := os.WriteFile(m.Path("/dev/kmsg"), records, 0o600); err != nil {
			t.Fatal(err)
		}
		log := &kernelLog{host: m.Host}
		defer log.close()
		seen, _ := log.incidents()
		for what, tally := range seen {
			if strings.ContainsAny(what.device, " \n\x1b") || tally.count > bytes.Count(records, []byte("\n")) {
				t.Errorf("%+v has happened %+v", what, tally)
			}
		}
	})
}

// Whatever a drive says, it is not called worn with life to spare.
func FuzzDrive(f *testing.F) {
	f.Add([]byte{5: 93}, []byte{}, "0x0b 0x01")
	f.Add([]byte{2: 177, 5: 7, 14: 5, 17: 10}, []byte{14: 5, 15: 10}, "0x01 0x01")
	f.Fuzz(func(t *testing.T, first, second []byte, lifeTime string) {
		var values, thresholds page
		copy(values[:], first)
		copy(thresholds[:], second)
		for _, fault := range []string{nvmeFault(&values), ataFault(&values, &thresholds), emmcFault(lifeTime, "")} {
			var used int
			if _, err := fmt.Sscanf(fault, "has used %d", &used); err == nil && used < wornAt {
				t.Errorf("a drive is worn that %s", fault)
			}
		}
	})
}
