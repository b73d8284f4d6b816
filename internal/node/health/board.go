//go:build linux

package health

import (
	"context"
	"os"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/node/api"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// isPi reports whether the machine must have both sensors. On another, the lack of one is no finding.
func isPi(h host.Host) bool {
	return strings.HasPrefix(h.Read("/proc/device-tree/model"), "Raspberry Pi")
}

// entries lists the paths in a directory that need not exist.
func entries(h host.Host, dir string) (found []string) {
	listed, _ := os.ReadDir(h.Path(dir))
	for _, entry := range listed {
		found = append(found, path.Join(dir, entry.Name()))
	}
	return found
}

// hwmon finds the directory of a driver's sensors, or returns "".
func hwmon(h host.Host, driver string) string {
	for _, dir := range entries(h, "/sys/class/hwmon") {
		if h.Read(dir+"/name") == driver {
			return dir
		}
	}
	return ""
}

type power struct {
	host host.Host
	log  *kernelLog
}

// check has dips from the kernel's log, since the alarm covers only the last 2 seconds.
func (p power) check(context.Context, *api.Snapshot) findings {
	incidents, err := p.log.incidents()
	sensor, alarm := hwmon(p.host, "rpi_volt"), ""
	if sensor != "" {
		alarm = p.host.Read(sensor + "/in0_lcrit_alarm")
	}
	switch dips := incidents[incident{kind: dip}]; {
	case alarm == "1":
		return findings{protocol.Wrong(reason.UnderVoltage, "It is low now.")}
	case dips.count > 0:
		return findings{protocol.Wrong(reason.UnderVoltage, "It has dipped %s.", dips.describe(p.host))}
	case sensor == "" && !isPi(p.host):
		return nil
	case alarm != "0":
		return findings{protocol.Unknown(reason.UnderVoltage, "The sensor rpi_volt is missing, or cannot be read.")}
	case err != nil:
		return findings{protocol.Unknown(reason.UnderVoltage, "Dips are not seen, as the node cannot %v.", err)}
	}
	return nil
}

// Temperatures in °C.
const (
	// piLimit is where a Pi's firmware begins to slow the cores down, which no trip point tells.
	piLimit = 80
	// otherLimit holds unless the zone has a lower trip point. One under lowestLimit is not believed.
	otherLimit, lowestLimit = 95, 70
	// cooledBy is how far under its limit a sensor must be, so that a finding does not come and go.
	cooledBy = 5
)

// processorZone leaves out radios and batteries, which do not answer while they are off.
var processorZone = regexp.MustCompile(`cpu|soc|pkg|core|acpitz`)

type heat struct {
	host host.Host
	// peaks are those of the sensors that are too hot, by file.
	peaks map[string]int
}

type thermometer struct {
	name, file string
	limit      int
}

func (t *heat) thermometers() (all []thermometer) {
	for _, dir := range entries(t.host, "/sys/class/thermal") {
		if name := t.host.Read(dir + "/type"); strings.Contains(dir, "_zone") && processorZone.MatchString(name) {
			all = append(all, thermometer{name, dir + "/temp", t.limit(dir)})
		}
	}
	// AMD's processors have no zone.
	if dir := hwmon(t.host, "k10temp"); dir != "" {
		all = append(all, thermometer{"k10temp", dir + "/temp1_input", otherLimit})
	}
	return all
}

func (t *heat) limit(zone string) int {
	if isPi(t.host) {
		return piLimit
	}
	limit := otherLimit
	for _, file := range entries(t.host, zone) {
		// An active trip point only starts a fan.
		if trip, ok := strings.CutSuffix(file, "_type"); ok && t.host.Read(file) != "active" {
			if at, err := t.degrees(trip + "_temp"); err == nil && at >= lowestLimit {
				limit = min(limit, at)
			}
		}
	}
	return limit
}

func (t *heat) degrees(file string) (int, error) {
	thousandths, err := strconv.Atoi(t.host.Read(file))
	return thousandths / 1000, err
}

func (t *heat) check(context.Context, *api.Snapshot) (found findings) {
	all, peaks := t.thermometers(), map[string]int{}
	for _, s := range all {
		switch now, err := t.degrees(s.file); {
		case err != nil:
			found = append(found, protocol.Unknown(reason.TooHot, "The sensor %s cannot be read.", s.name))
		case now >= s.limit, t.peaks[s.file] > 0 && now > s.limit-cooledBy:
			peaks[s.file] = max(now, t.peaks[s.file])
			found = append(found, protocol.Wrong(reason.TooHot, "%s has reached %d °C, and its limit is %d °C.",
				s.name, peaks[s.file], s.limit))
		}
	}
	t.peaks = peaks
	if len(all) == 0 && isPi(t.host) {
		return findings{protocol.Unknown(reason.TooHot, "The kernel has no thermal zone for the processor.")}
	}
	return found
}
