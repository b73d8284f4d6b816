//go:build linux

package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// watchDisks calls changed whenever the kernel has added or removed a block device.
func watchDisks(ctx context.Context, changed func()) error {
	const kernelGroup = 1
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK,
		unix.NETLINK_KOBJECT_UEVENT)
	if err == nil {
		socket := os.NewFile(uintptr(fd), "uevents")
		context.AfterFunc(ctx, func() { _ = socket.Close() })
		if err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: kernelGroup}); err == nil {
			go readUevents(socket, changed)
			return nil
		}
	}
	return fmt.Errorf("watch the disks: %w", err)
}

func readUevents(socket *os.File, changed func()) {
	for event := make([]byte, 4096); ; {
		// ENOBUFS means that events were lost.
		switch n, err := socket.Read(event); {
		case errors.Is(err, unix.ENOBUFS), err == nil && changesDisks(event[:n]):
			changed()
		case err != nil:
			return
		}
	}
}

// changesDisks leaves out the action "change", which the node's own work on a disk brings.
func changesDisks(event []byte) bool {
	has := func(field string) bool { return bytes.Contains(event, []byte("\x00"+field+"\x00")) }
	return has("SUBSYSTEM=block") && (has("ACTION=add") || has("ACTION=remove"))
}

// watchClock calls changed whenever the time of day has been set, which cancels a timer that never expires.
func watchClock(ctx context.Context, changed func()) error {
	fd, err := unix.TimerfdCreate(unix.CLOCK_REALTIME, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err == nil {
		timer := os.NewFile(uintptr(fd), "timer")
		context.AfterFunc(ctx, func() { _ = timer.Close() })
		never := unix.ItimerSpec{Value: unix.NsecToTimespec(math.MaxInt64)}
		if err = unix.TimerfdSettime(fd, unix.TFD_TIMER_ABSTIME|unix.TFD_TIMER_CANCEL_ON_SET, &never, nil); err == nil {
			go readCancellations(timer, changed)
			return nil
		}
	}
	return fmt.Errorf("watch the clock: %w", err)
}

func readCancellations(timer *os.File, changed func()) {
	for {
		if _, err := timer.Read(make([]byte, 8)); !errors.Is(err, unix.ECANCELED) {
			return
		}
		changed()
	}
}
