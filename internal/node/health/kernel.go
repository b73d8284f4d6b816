//go:build linux

package health

import (
	"fmt"
	"maps"
	"regexp"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/prole-image/prole-image/internal/lib/kmsg"
	"github.com/prole-image/prole-image/internal/node/host"
)

// remembered is how long an incident is reported after it has last happened. A reboot ends that too.
const remembered = 24 * time.Hour

type incidentKind int

const (
	dip incidentKind = iota
	ioError
	usbReset
	usbLost
)

// incident is something that the kernel has logged, of a block device, a USB port, or for a dip of nothing.
type incident struct {
	kind   incidentKind
	device string
}

// tally has its time from Monotonic, since the node sets its own clock.
type tally struct {
	count int
	last  time.Time
}

func (t tally) describe(h host.Host) string {
	at := minute(h.Now().Add(-h.Since(t.last)))
	if t.count == 1 {
		return "once, at " + at
	}
	return fmt.Sprintf("%d times, last at %s", t.count, at)
}

// messages have the device as their first group. Many good disks refuse a discard, so "critical target
// error" and "operation not supported" are not among them.
var messages = sync.OnceValue(func() map[*regexp.Regexp]incidentKind {
	return map[*regexp.Regexp]incidentKind{
		regexp.MustCompile(`^(?:\S+ \S+: )?Under-?voltage detected()`):                                    dip,
		regexp.MustCompile(`^(?:\w+: )?(?:I/O|critical medium|timeout|device offline) error, dev (\w+),`): ioError,
		regexp.MustCompile(`^usb ([\d.-]+): reset .*USB device`):                                          usbReset,
		regexp.MustCompile(`^usb ([\d.-]+): USB disconnect`):                                              usbLost,
	}
})

// kernelLog follows /dev/kmsg, from the oldest record that the kernel still has.
type kernelLog struct {
	host host.Host

	mu      sync.Mutex
	records *kmsg.Log
	closed  bool
	seen    map[incident]tally
}

// incidents returns those that are still remembered, also with an error.
func (k *kernelLog) incidents() (map[incident]tally, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.seen, func(_ incident, t tally) bool { return k.host.Since(t.last) > remembered })
	err := k.read()
	if err != nil {
		err = fmt.Errorf("read the kernel's log: %w", err)
	}
	return maps.Clone(k.seen), err
}

func (k *kernelLog) read() error {
	// A record's own time drifts over months, so it counts only for those from before the first read.
	var uptime time.Duration
	if k.closed {
		return unix.EBADF
	}
	if k.records == nil {
		records, err := kmsg.Open(k.host.Path("/dev/kmsg"))
		if err != nil {
			return err
		}
		k.records, k.seen, uptime = records, map[incident]tally{}, k.host.Uptime()
	}
	return k.records.Read(func(at time.Duration, text []byte) { k.note(text, max(0, uptime-at)) })
}

func (k *kernelLog) note(text []byte, age time.Duration) {
	for pattern, kind := range messages() {
		if match := pattern.FindSubmatch(text); match != nil && age < remembered {
			what := incident{kind, string(match[1])}
			k.seen[what] = tally{k.seen[what].count + 1, k.host.Monotonic().Add(-age)}
		}
	}
}

func (k *kernelLog) close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.records != nil {
		k.records.Close()
	}
	k.records, k.closed = nil, true
}
