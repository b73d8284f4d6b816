package discovery

import (
	"net"
	"net/netip"
	"sync"
)

// Limits on open connections. The one for each address keeps a flood from one
// machine from using up the other.
const (
	maxConns        = 512
	maxConnsPerAddr = 8
)

// limiter is a listener that closes the connections past the limits at once.
type limiter struct {
	net.Listener
	mu    sync.Mutex
	total int
	open  map[netip.Addr]int
}

func newLimiter(l net.Listener) *limiter { return &limiter{Listener: l, open: map[netip.Addr]int{}} }

func (l *limiter) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		from := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
		if l.take(from) {
			return &countedConn{conn, sync.OnceFunc(func() { l.release(from) })}, nil
		}
		_ = conn.Close()
	}
}

func (l *limiter) take(from netip.Addr) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.total >= maxConns || l.open[from] >= maxConnsPerAddr {
		return false
	}
	l.total++
	l.open[from]++
	return true
}

func (l *limiter) release(from netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total--
	if l.open[from]--; l.open[from] == 0 {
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
