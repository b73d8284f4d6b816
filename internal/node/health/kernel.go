//go:build linux

package health

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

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
	file    nonblocking
	records *bufio.Reader
	closed  bool
	seen    map[incident]tally
}

// nonblocking is a descriptor that ends where a read would wait. An os.File would wait for the next record.
type nonblocking int

func (fd nonblocking) Read(p []byte) (int, error) {
	n, err := unix.Read(int(fd), p)
	if errors.Is(err, unix.EAGAIN) || n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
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
		fd, err := unix.Open(k.host.Path("/dev/kmsg"), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		// Each read gives one record, and fails unless there is room for all of it.
		const longestRecord = 8 << 10
		k.file, k.seen, uptime = nonblocking(fd), map[incident]tally{}, k.host.Uptime()
		k.records = bufio.NewReaderSize(k.file, longestRecord)
	}
	const mostAtOnce = 100_000
	for range mostAtOnce {
		switch line, err := k.records.ReadSlice('\n'); {
		case err == nil:
			k.note(line, uptime)
		case errors.Is(err, io.EOF):
			return nil
		case !errors.Is(err, unix.EPIPE): // that says that old records have been overwritten
			return err
		}
	}
	return nil
}

// note takes a line such as "2,845,5140900,-;text", whose third field is the microseconds since the boot.
func (k *kernelLog) note(line []byte, uptime time.Duration) {
	head, text, _ := bytes.Cut(line, []byte(";"))
	fields := bytes.Split(head, []byte(","))
	if len(fields) < 4 {
		return
	}
	micros, _ := strconv.ParseInt(string(fields[2]), 10, 64) // without a time it is as old as the boot
	age := max(0, uptime-time.Duration(micros)*time.Microsecond)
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
		unix.Close(int(k.file))
	}
	k.records, k.closed = nil, true
}
