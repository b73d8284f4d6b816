//go:build linux

package lab

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// Untagged stands for the frames that have no VLAN's tag.
const Untagged = 0

const (
	// tagAt is where a frame has its tag, after the two MAC addresses.
	tagAt   = 12
	tagSize = 4
)

// Trunk is a switch's port, through which some VLANs lead to a card's LAN. It tags frames by itself, since this
// machine's kernel may have no VLAN links.
type Trunk struct {
	card *NIC

	mu      sync.Mutex
	carried []uint16
	// tag is that of the machine's last frame, and so of those that it is sent.
	tag uint16
}

// Trunk plugs the card of a machine that is off into a port that carries these VLANs.
func (nic *NIC) Trunk(tags ...uint16) *Trunk {
	l := nic.vm.lab
	l.t.Helper()
	t := &Trunk{card: nic}
	nic.cable = l.LAN(LANConfig{Prefix: "198.51.100.0/24"})
	t.Carry(tags...)
	open := func(on *LAN) *os.File {
		tap, err := on.openTap(l.newPort(), 0)
		l.must("make a trunk", err)
		l.onClose(func() { _ = tap.Close() })
		return tap
	}
	inner, outer := open(nic.lan), open(nic.cable)
	go relay(outer, inner, t.fromMachine)
	go relay(inner, outer, t.toMachine)
	return t
}

// Carry replaces the VLANs that the port carries.
func (t *Trunk) Carry(tags ...uint16) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.carried = tags
}

func (t *Trunk) fromMachine(frame []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	tag := uint16(Untagged)
	if binary.BigEndian.Uint16(frame[tagAt:]) == unix.ETH_P_8021Q {
		tag = binary.BigEndian.Uint16(frame[tagAt+2:]) & 0xfff
		frame = slices.Delete(frame, tagAt, tagAt+tagSize)
	}
	if !slices.Contains(t.carried, tag) || !slices.Equal(frame[6:tagAt], t.card.MAC) {
		return nil
	}
	t.tag = tag
	return frame
}

func (t *Trunk) toMachine(frame []byte) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tag == Untagged {
		return frame
	}
	return slices.Insert(frame, tagAt, unix.ETH_P_8021Q>>8, unix.ETH_P_8021Q&0xff, byte(t.tag>>8), byte(t.tag))
}

// relay passes on what change returns for each frame, until the lab ends.
func relay(from, to *os.File, change func(frame []byte) []byte) {
	buffer := make([]byte, 2048)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if frame := change(buffer[:n]); frame != nil {
			_, _ = to.Write(frame) // a switch drops frames too
		}
	}
}
