package protocol

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestStream(t *testing.T) {
	key := must(trust.NewClusterKey())
	image, operator := must(key.ImageCredential(config.RoleInit, 1)), must(key.OperatorCredential())
	stream, hungUp := Stream[string]{"/v1/test", operators}, make(chan struct{}, 2)
	s := &Server{Credential: func() *trust.Credential { return image }}
	SayHello.Handle(s, func(context.Context, trust.Holder, None) (Hello, error) { return Hello{}, nil })
	stream.Handle(s, func(ctx context.Context, _ trust.Holder, req string, w io.Writer) (err error) {
		switch req {
		case "empty":
		case "long":
			_, err = w.Write(make([]byte, 4*maxBody))
		case "refused":
			err = reason.NoSlot.Errorf("All three.")
		case "fails":
			_, _ = io.WriteString(w, "half")
			err = reason.NoSlot.Errorf("Late.\n%s", strings.Repeat("<", 9000))
		case "follows":
			_, err = io.WriteString(w, "first")
			<-ctx.Done()
			hungUp <- struct{}{}
		}
		return err
	})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	serving, stop := context.WithCancel(t.Context())
	defer stop()
	go func() { _ = s.Serve(serving, listener) }()
	p := must(Greet(t.Context(), Sockets{}, operator, listener.Addr().(*net.TCPAddr).AddrPort()))
	open := func(req string) io.ReadCloser {
		r := must(stream.Open(t.Context(), operator, p, req))
		t.Cleanup(func() { _ = r.Close() })
		return r
	}

	for req, size := range map[string]int{"empty": 0, "long": 4 * maxBody} {
		if got, err := io.ReadAll(open(req)); err != nil || len(got) != size {
			t.Errorf("%s: %d bytes, %v", req, len(got), err)
		}
	}
	if _, err := stream.Open(t.Context(), operator, p, "refused"); !reason.Is(err, reason.NoSlot) {
		t.Errorf("a refusal arrives as %v", err)
	}
	if got, err := io.ReadAll(open("fails")); string(got) != "half" || !reason.Is(err, reason.NoSlot) {
		t.Errorf("a late failure arrives as %q, %v", got, err)
	}
	if _, err := stream.Open(t.Context(), image, p, "empty"); err == nil ||
		!strings.Contains(err.Error(), "may not call") {
		t.Errorf("a call by an image: %v", err)
	}
	if _, err := stream.Open(t.Context(), operator, Peer{Addr: p.Addr}, "empty"); err == nil ||
		!strings.Contains(err.Error(), "changed its certificate") {
		t.Errorf("a call to a machine that has been swapped: %v", err)
	}

	r := open("follows")
	must(io.ReadFull(r, make([]byte, len("first"))))
	_ = r.Close()
	<-hungUp

	r = open("follows")
	stop()
	if _, err := io.ReadAll(r); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a cut arrives as %v", err)
	}
}
