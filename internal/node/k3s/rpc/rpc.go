// Package rpc makes the node's few gRPC calls, to etcd and containerd, as plain HTTP/2 requests.
// The gRPC library and the generated messages would add a third to the node's memory.
package rpc

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/url"

	"google.golang.org/protobuf/encoding/protowire"
)

// maxAnswer is the kubelet's limit for a message from its runtime.
const maxAnswer = 16 << 20

// Call sends one request to a method's URL, and passes on each answer. via must speak HTTP/2.
func Call(ctx context.Context, via http.RoundTripper, method string, request Message, each func(Message) error) error {
	// A message follows a byte that says whether it is compressed, and its length.
	framed := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request))), request...)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, method, bytes.NewReader(framed))
	if err != nil {
		return err
	}
	req.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
	resp, err := via.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	for resp.StatusCode == http.StatusOK {
		answer, err := next(resp.Body)
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = each(answer)
		}
		if err != nil {
			return err
		}
	}
	// A call that fails before its first answer has its status in the header.
	outcome := func(key string) string { return cmp.Or(resp.Trailer.Get(key), resp.Header.Get(key)) }
	if status := outcome("Grpc-Status"); status != "0" {
		text, _ := url.PathUnescape(outcome("Grpc-Message")) // the status still tells
		return fmt.Errorf("%s (gRPC status %s)", cmp.Or(text, resp.Status), cmp.Or(status, "missing"))
	}
	return nil
}

// next returns io.EOF only between messages.
func next(r io.Reader) (Message, error) {
	var prefix [5]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[1:])
	if prefix[0] != 0 || size > maxAnswer {
		return nil, errors.New("the answer is compressed, or too large")
	}
	message := make(Message, size)
	_, err := io.ReadFull(r, message)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return message, err
}

// Message is an encoded protocol buffer. A field that it lacks reads as zero.
type Message []byte

func (m Message) With(field protowire.Number, value string) Message {
	return protowire.AppendString(protowire.AppendTag(m, field, protowire.BytesType), value)
}

// WithInt adds a field that is a number, an enum or a bool.
func (m Message) WithInt(field protowire.Number, value int64) Message {
	return protowire.AppendVarint(protowire.AppendTag(m, field, protowire.VarintType), uint64(value))
}

// All yields each value of a field: the content of bytes, a string or a message, and a number as it is encoded.
func (m Message) All(field protowire.Number) iter.Seq[Message] {
	return func(yield func(Message) bool) {
		for rest := m; ; {
			number, kind, length := protowire.ConsumeField(rest)
			if length < 0 {
				return
			}
			value := rest[protowire.SizeTag(number):length]
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			if number == field && !yield(value) {
				return
			}
			rest = rest[length:]
		}
	}
}

func (m Message) Get(field protowire.Number) Message {
	for value := range m.All(field) {
		return value
	}
	return nil
}

// Text returns a field that is a string.
func (m Message) Text(field protowire.Number) string { return string(m.Get(field)) }

// Int returns a field that is a number.
func (m Message) Int(field protowire.Number) int64 {
	value, _ := protowire.ConsumeVarint(m.Get(field))
	return int64(value)
}

func (m Message) Map(field protowire.Number) map[string]string {
	all := map[string]string{}
	for entry := range m.All(field) {
		all[entry.Text(1)] = entry.Text(2)
	}
	return all
}
