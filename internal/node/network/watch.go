//go:build linux

package network

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// burst is how long changes are gathered into one signal. A DHCP lease brings several.
const burst = 200 * time.Millisecond

// Watch signals after links, addresses or routes have changed. Changes that come
// while a signal is unread join it. The channel is never closed.
func Watch(ctx context.Context) (<-chan struct{}, error) {
	// The messages are not parsed, so one plain socket does for the library's three subscriptions.
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("watch the network: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("watch the network: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	changes := make(chan struct{}, 1)
	go func() {
		for awaitBurst(socket) {
			select {
			case changes <- struct{}{}:
			default:
			}
		}
	}()
	return changes, nil
}

// awaitBurst returns true at the end of a burst of messages, and false once the socket is closed.
func awaitBurst(socket *os.File) bool {
	var message [64]byte // the kernel drops the rest of each
	var deadline time.Time
	for socket.SetReadDeadline(deadline) == nil {
		_, err := socket.Read(message[:])
		// ENOBUFS means that messages were lost, which is news of a change too.
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(burst)
		}
	}
	return false
}
