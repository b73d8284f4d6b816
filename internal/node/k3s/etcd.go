package k3s

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s/rpc"
)

type EtcdMember struct {
	// Name is the node's name and a random suffix. It is empty until the member has started.
	Name      string   `json:"name"`
	PeerURLs  []string `json:"peerURLs"`
	IsLearner bool     `json:"isLearner"`
}

// MemberAnnotation gives a server's Node the name of its member.
const MemberAnnotation = "etcd.k3s.cattle.io/node-name"

// Node is the name of the member's Node. That need not be in the member's own, as under with-node-id.
func (m EtcdMember) Node(servers []corev1.Node) string {
	for _, node := range servers {
		if m.Name != "" && node.Annotations[MemberAnnotation] == m.Name {
			return node.Name
		}
	}
	return m.Name[:max(0, strings.LastIndex(m.Name, "-"))]
}

// Address is the one by which the other members know it.
func (m EtcdMember) Address() netip.Addr {
	for _, url := range m.PeerURLs {
		if addr, err := netip.ParseAddrPort(strings.TrimPrefix(url, "https://")); err == nil {
			return addr.Addr()
		}
	}
	return netip.Addr{}
}

// Members asks this server's k3s, as a joining server does.
func (e Etcd) Members(ctx context.Context) ([]EtcdMember, error) {
	answer, err := e.in.askSupervisor(ctx, http.MethodGet, "/db/info", nil)
	if err != nil {
		return nil, fmt.Errorf("list etcd's members: %w", err)
	}
	defer answer.Body.Close()
	var info struct {
		Members []EtcdMember `json:"members"`
	}
	err = json.NewDecoder(answer.Body).Decode(&info)
	if answer.StatusCode != http.StatusOK || err != nil || len(info.Members) == 0 {
		return nil, fmt.Errorf("list etcd's members: k3s answered %s, with none", answer.Status)
	}
	return info.Members, nil
}

// The fields of etcd's rpc.proto that are used, which spares the node etcd's client.
const (
	rangeKey, rangeEnd, rangeSerializable = 1, 2, 7
	rangeFound, foundKey, snapshotBlob    = 2, 1, 3
)

const (
	healthTimeout = 8 * time.Second
	// snapshotTimeout is for a datastore of etcd's greatest size, on a slow disk.
	snapshotTimeout = 15 * time.Minute
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// dialEtcd also tries ::1 for the loopback address, where k3s has etcd listen if the first service-cidr is of IPv6.
func dialEtcd(ctx context.Context, _, address string) (net.Conn, error) {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if host, port, _ := net.SplitHostPort(address); err != nil && host == loopback.String() {
		return dialer.DialContext(ctx, "tcp", net.JoinHostPort("::1", port))
	}
	return conn, err
}

// transport reaches etcd's port for clients, or with peer the one for its peers.
func (e Etcd) transport(peer bool) (http.RoundTripper, error) {
	if e.in.HTTP != nil {
		return e.in.HTTP, nil
	}
	authority, client := "etcd/server-ca", "etcd/client"
	if peer {
		authority, client = "etcd/peer-ca", "etcd/peer-server-client"
	}
	roots, err := e.in.pool(authority + ".crt")
	if err != nil {
		return nil, err
	}
	pair, err := tls.LoadX509KeyPair(e.in.Authority(client+".crt"), e.in.Authority(client+".key"))
	config := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
	t := &http.Transport{TLSClientConfig: config, DialContext: dialEtcd, DisableKeepAlives: true}
	t.Protocols = new(http.Protocols)
	t.Protocols.SetHTTP1(peer)
	t.Protocols.SetHTTP2(!peer)
	return t, err
}

func (e Etcd) call(ctx context.Context, at netip.Addr, method string, m rpc.Message, each func(rpc.Message) error,
) error {
	via, err := e.transport(false)
	if err != nil {
		return err
	}
	return rpc.Call(ctx, via, fmt.Sprintf("https://%s/etcdserverpb.%s", netip.AddrPortFrom(at, 2379), method), m, each)
}

// Check asks the member at an address for a read that needs the quorum, as `etcdctl endpoint health` does.
func (e Etcd) Check(ctx context.Context, member netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	request := rpc.Message{}.With(rangeKey, "health")
	return e.call(ctx, member, "KV/Range", request, func(rpc.Message) error { return nil })
}

// CheckOwn asks this server's member on the loopback address, which it has whatever its node-ip is.
func (e Etcd) CheckOwn(ctx context.Context) error { return e.Check(ctx, loopback) }

// SealedWithOther reports whether this server's member has k3s's secrets under another password than this one.
// k3s ends their key in the first hex digits of the password's hash.
func (e Etcd) SealedWithOther(ctx context.Context, password string) (other bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	own := fmt.Sprintf("%s%.6x", bootstrapKey, sha256.Sum256([]byte(password)))
	request := rpc.Message{}.With(rangeKey, bootstrapKey+"0").With(rangeEnd, bootstrapKey+"g")
	err = e.call(ctx, loopback, "KV/Range", request.WithInt(rangeSerializable, 1), func(answer rpc.Message) error {
		for found := range answer.All(rangeFound) {
			other = other || string(found.Get(foundKey)) != own
		}
		return nil
	})
	return other, err
}

// Voters lists the voting members that this server's own etcd knows of.
// It asks on the port for peers, since an etcd that has started without a quorum answers no client.
func (e Etcd) Voters(ctx context.Context) ([]EtcdMember, error) {
	via, err := e.transport(true)
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://127.0.0.1:2380/members", nil)
	if err != nil {
		return nil, err
	}
	answer, err := (&http.Client{Timeout: 10 * time.Second, Transport: via}).Do(req)
	if err != nil {
		return nil, err
	}
	defer answer.Body.Close()
	var members []EtcdMember
	err = json.NewDecoder(answer.Body).Decode(&members)
	return slices.DeleteFunc(members, func(m EtcdMember) bool { return m.IsLearner }), err
}

// Snapshot saves this server's etcd into dir, in the form that k3s restores. It asks etcd itself, since the settings
// of `k3s etcd-snapshot` can have that compress the file, put it elsewhere, send it to S3 or prune others for it.
func (e Etcd) Snapshot(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	f, err := atomicfile.Create(filepath.Join(dir, snapshotName), 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	// The last piece is the checksum of those before it.
	sum := sha256.New()
	var last []byte
	err = e.call(ctx, loopback, "Maintenance/Snapshot", nil, func(piece rpc.Message) error {
		sum.Write(last)
		last = piece.Get(snapshotBlob)
		_, err := f.Write(last)
		return err
	})
	if err == nil && !bytes.Equal(last, sum.Sum(nil)) {
		err = errors.New("it does not end in its checksum")
	}
	if err != nil {
		return fmt.Errorf("take a snapshot of etcd: %w", err)
	}
	return f.Commit()
}
