package protocol

import (
	"maps"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// The limits for each address keep a flood from one machine from using up the
// connections, or the time that handshakes take.
const (
	maxConns        = 512
	maxConnsPerAddr = 8
	connsPerSecond  = 10
	connBurst       = 40
	// maxRates bounds the memory that many addresses can take.
	maxRates = 4096
)

// limiter is a listener that closes the connections past the limits at once.
type limiter struct {
	net.Listener
	mu    sync.Mutex
	total int
	open  map[netip.Addr]int
	rates map[netip.Addr]*rate.Limiter
}

func newLimiter(l net.Listener) *limiter {
	return &limiter{Listener: l, open: map[netip.Addr]int{}, rates: map[netip.Addr]*rate.Limiter{}}
}

func (l *limiter) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		from := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
		if l.take(from, time.Now()) {
			return &countedConn{conn, sync.OnceFunc(func() { l.release(from) })}, nil
		}
		_ = conn.Close()
	}
}

func (l *limiter) take(from netip.Addr, now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.total >= maxConns || l.open[from] >= maxConnsPerAddr {
		return false
	}
	allowed := l.rateOf(from, now).AllowN(now, 1)
	if allowed {
		l.total++
		l.open[from]++
	}
	return allowed
}

func (l *limiter) rateOf(from netip.Addr, now time.Time) *rate.Limiter {
	if r := l.rates[from]; r != nil {
		return r
	}
	if len(l.rates) >= maxRates {
		// Those that are forgotten get a fresh burst. A newcomer is never turned away for want of room.
		maps.DeleteFunc(l.rates, func(_ netip.Addr, r *rate.Limiter) bool { return r.TokensAt(now) > connBurst/2 })
		if len(l.rates) > maxRates/2 {
			clear(l.rates)
		}
	}
	l.rates[from] = rate.NewLimiter(connsPerSecond, connBurst)
	return l.rates[from]
}

func (l *limiter) release(from netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total--
	l.open[from]--
	if l.open[from] == 0 {
		delete(l.open, from)
	}
}

type countedConn struct {
	net.Conn
	release func()
}

func (c *countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}
