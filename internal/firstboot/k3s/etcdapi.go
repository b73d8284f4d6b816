package k3s

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/prole-image/prole-image/internal/atomicfile"
)

// The few fields of etcd's rpc.proto that are needed, which spare the node etcd's client and all that it links.
const (
	snapshotBlob    protowire.Number = 3
	listedMembers   protowire.Number = 2
	memberIsLearner protowire.Number = 5
)

// snapshotTimeout is for a datastore of etcd's greatest size, on a slow disk.
const snapshotTimeout = 15 * time.Minute

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// callEtcd calls a method of the member at an address with an encoded request, and passes on each encoded answer.
func (i Install) callEtcd(ctx context.Context, member netip.Addr, method string, request []byte, each func([]byte) error) error {
	ca, err := os.ReadFile(i.Authority("etcd/server-ca.crt"))
	if err != nil {
		return err
	}
	pair, err := tls.LoadX509KeyPair(i.Authority("etcd/client.crt"), i.Authority("etcd/client.key"))
	if err != nil {
		return err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	config.RootCAs.AppendCertsFromPEM(ca)
	conn, err := grpc.NewClient("passthrough:///"+netip.AddrPortFrom(member, 2379).String(),
		grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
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

// fields returns the values that a field has in a message which gRPC has found well formed.
func fields(message []byte, want protowire.Number) (values [][]byte) {
	for {
		number, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return values
		}
		if value := message[protowire.SizeTag(number):length]; number == want {
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			values = append(values, value)
		}
		message = message[length:]
	}
}

// EtcdVoters counts the voting members that this server's own etcd knows of. It needs neither k3s's API nor a quorum.
func (i Install) EtcdVoters(ctx context.Context) (voters int, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	err = i.callEtcd(ctx, loopback, "Cluster/MemberList", nil, func(list []byte) error {
		for _, member := range fields(list, listedMembers) {
			if fields(member, memberIsLearner) == nil {
				voters++
			}
		}
		return nil
	})
	return voters, err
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
		last = bytes.Join(fields(piece, snapshotBlob), nil)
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
