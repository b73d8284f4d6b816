package k3s

import (
	"net"
	"testing"
)

func TestEtcdIsReachedOnEitherLoopback(t *testing.T) {
	v4, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer v4.Close()
	_, port, _ := net.SplitHostPort(v4.Addr().String())
	v6, err := net.Listen("tcp", net.JoinHostPort("::1", port))
	if err != nil {
		t.Skip(err)
	}
	for _, etcd := range []net.Listener{v4, v6} {
		conn, err := dialEtcd(t.Context(), "tcp", v4.Addr().String())
		if err != nil || conn.RemoteAddr().String() != etcd.Addr().String() {
			t.Fatalf("an etcd on %s is not reached: %v", etcd.Addr(), err)
		}
		conn.Close()
		etcd.Close()
	}
}
