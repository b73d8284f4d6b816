package k3s

import (
	"context"
	"net/netip"
	"time"
)

const (
	healthTimeout = 8 * time.Second
	// healthRead is a RangeRequest for the key "health".
	healthRead = "\x0a\x06health"
)

// CheckEtcd asks the etcd member at an address for a read that needs the quorum, as `etcdctl endpoint health` does.
func (i Install) CheckEtcd(ctx context.Context, member netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	return i.callEtcd(ctx, member, "KV/Range", []byte(healthRead), func([]byte) error { return nil })
}

// CheckOwnEtcd asks this server's member on the loopback address, which it has whatever its node-ip is.
func (i Install) CheckOwnEtcd(ctx context.Context) error { return i.CheckEtcd(ctx, loopback) }
