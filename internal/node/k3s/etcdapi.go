package k3s

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// snapshotBlob is the one field of etcd's rpc.proto that is read, which spares the node etcd's client.
const snapshotBlob protowire.Number = 3

// snapshotTimeout is for a datastore of etcd's greatest size, on a slow disk.
const snapshotTimeout = 15 * time.Minute

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// dialEtcd also tries ::1 for the loopback address, where k3s has etcd listen if the first service-cidr is of IPv6.
func dialEtcd(ctx context.Context, address string) (net.Conn, error) {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if host, port, _ := net.SplitHostPort(address); err != nil && host == loopback.String() {
		return dialer.DialContext(ctx, "tcp", net.JoinHostPort("::1", port))
	}
	return conn, err
}

func (i Install) etcdTLS(authority, client string) (*tls.Config, error) {
	ca, err := os.ReadFile(i.Authority("etcd/" + authority + ".crt"))
	if err != nil {
		return nil, err
	}
	pair, err := tls.LoadX509KeyPair(i.Authority("etcd/"+client+".crt"), i.Authority("etcd/"+client+".key"))
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	config.RootCAs.AppendCertsFromPEM(ca)
	return config, err
}

// callEtcd calls a method of the member at an address with an encoded request, and passes on each encoded answer.
func (i Install) callEtcd(ctx context.Context, member netip.Addr, method string, request []byte,
	each func([]byte) error) error {
	config, err := i.etcdTLS("server-ca", "client")
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+netip.AddrPortFrom(member, 2379).String(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithContextDialer(dialEtcd))
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, "/etcdserverpb."+method)
	if err != nil {
		return err
	}
	// To an Empty every field is unknown, and so is carried as it is.
	var message emptypb.Empty
	message.ProtoReflect().SetUnknown(request)
	if err := errors.Join(stream.SendMsg(&message), stream.CloseSend()); err != nil {
		return err
	}
	for {
		if err := stream.RecvMsg(&message); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := each(message.ProtoReflect().GetUnknown()); err != nil {
			return err
		}
	}
}

// bytesField returns a field of an encoded message, or nil.
func bytesField(message []byte, want protowire.Number) []byte {
	for {
		number, _, length := protowire.ConsumeField(message)
		if length < 0 {
			return nil
		}
		if number == want {
			value, _ := protowire.ConsumeBytes(message[protowire.SizeTag(number):])
			return value
		}
		message = message[length:]
	}
}

// EtcdVoters lists the voting members that this server's own etcd knows of.
// It asks on the port for peers, since an etcd that has started without a quorum answers no client.
func (i Install) EtcdVoters(ctx context.Context) ([]EtcdMember, error) {
	config, err := i.etcdTLS("peer-ca", "peer-server-client")
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://127.0.0.1:2380/members", nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{TLSClientConfig: config, DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return dialEtcd(ctx, address) }}
	client := http.Client{Timeout: 10 * time.Second, Transport: transport}
	answer, err := client.Do(req)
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
func (i Install) Snapshot(ctx context.Context, dir string) error {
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
	err = i.callEtcd(ctx, loopback, "Maintenance/Snapshot", nil, func(piece []byte) error {
		sum.Write(last)
		last = bytesField(piece, snapshotBlob)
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
