package protocol

import (
	"net/netip"
	"testing"
	"time"
)

var (
	flooder = netip.MustParseAddr("192.0.2.66")
	joiner  = netip.MustParseAddr("192.0.2.7")
)

// admitted makes a number of attempts at one moment, and counts those that get in.
func admitted(l *limiter, from netip.Addr, now time.Time, attempts int, hangUp bool) (n int) {
	for range attempts {
		if l.take(from, now) {
			if n++; hangUp {
				l.release(from)
			}
		}
	}
	return n
}

func TestFloodStarvesOnlyItsSender(t *testing.T) {
	now := time.Unix(1e9, 0)
	for name, c := range map[string]struct {
		hangUp      bool
		first, next int
	}{
		"holds its connections": {false, maxConnsPerAddr, 0},
		"hangs up at once":      {true, connBurst, connsPerSecond},
	} {
		l := newLimiter(nil)
		first := admitted(l, flooder, now, 1000, c.hangUp)
		next := admitted(l, flooder, now.Add(time.Second), 1000, c.hangUp)
		if first != c.first || next != c.next {
			t.Errorf("a flood that %s got %d in, and %d a second later; want %d and %d",
				name, first, next, c.first, c.next)
		}
		if !l.take(joiner, now.Add(time.Second)) {
			t.Errorf("a flood that %s keeps a joiner out", name)
		}
	}
}

func TestManyAddressesTakeBoundedMemory(t *testing.T) {
	l, now := newLimiter(nil), time.Unix(1e9, 0)
	admitted(l, flooder, now, connBurst, true)
	addr := netip.MustParseAddr("2001:db8::")
	for range 3 * maxRates {
		addr = addr.Next()
		if admitted(l, addr, now, 1, true) != 1 {
			t.Fatalf("%s is turned away", addr)
		}
	}
	if len(l.rates) > maxRates || len(l.open) > 0 {
		t.Errorf("%d rates and %d counts are kept", len(l.rates), len(l.open))
	}
	if l.take(flooder, now) {
		t.Error("the crowd has made the limiter forget the flood")
	}
}
