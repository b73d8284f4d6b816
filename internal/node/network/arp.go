//go:build linux

package network

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// arpRequest begins a request on Ethernet for an IPv4 address. The sender's MAC and IP follow, then the target's.
	arpRequest = "\x00\x01\x08\x00\x06\x04\x00\x01"
	macSize    = 6
	// probes are spread over the wait, since one may be lost.
	probes = 8
)

// Free reports whether no other machine on link's network answers ARP for addr, which takes all of wait to say. As
// in RFC 5227 it asks from no address, so link needs none, and may even have addr. It fails while link has no carrier.
func Free(ctx context.Context, link Link, addr netip.Addr, wait time.Duration) (bool, error) {
	own, err := net.Interfaces()
	if err != nil {
		return false, err
	}
	i := slices.IndexFunc(own, func(n net.Interface) bool { return n.Name == link.Name })
	if i < 0 || own[i].Flags&net.FlagRunning == 0 {
		return false, noLink("")
	}
	free, err := probe(ctx, own[i], own, addr, wait)
	if err != nil {
		return false, fmt.Errorf("ask who has %s: %w", addr, err)
	}
	return free, nil
}

func probe(ctx context.Context, on net.Interface, own []net.Interface, addr netip.Addr, wait time.Duration,
) (free bool, _ error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	socket := os.NewFile(uintptr(fd), "arp")
	defer socket.Close()
	everyone := &unix.SockaddrLinklayer{
		Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP)), Ifindex: on.Index,
		Halen: macSize, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
	}
	if err := unix.Bind(fd, everyone); err != nil {
		return false, err
	}
	request := slices.Concat([]byte(arpRequest), on.HardwareAddr, make([]byte, net.IPv4len+macSize), addr.AsSlice())
	heard := make([]byte, len(arpRequest)+macSize+net.IPv4len)
	mac, ip := heard[len(arpRequest):][:macSize], heard[len(arpRequest)+macSize:]
	// Another of this machine's links may be on the same network.
	isOwn := func(n net.Interface) bool { return bytes.Equal(n.HardwareAddr, mac) }
	for range probes {
		err := errors.Join(ctx.Err(), unix.Sendto(fd, request, 0, everyone),
			socket.SetReadDeadline(time.Now().Add(wait/probes)))
		for err == nil {
			var n int
			n, err = socket.Read(heard)
			if n == len(heard) && bytes.Equal(ip, addr.AsSlice()) && !slices.ContainsFunc(own, isOwn) {
				return false, nil
			}
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return false, err
		}
	}
	return true, nil
}
