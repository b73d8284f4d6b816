package fakek3s

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// latency lets the requests of several nodes overtake each other.
	latency = time.Millisecond
	// etcdTimeout is how long a request waits for a leader.
	etcdTimeout = 7 * time.Second
	arpTimeout  = 3 * time.Second
	tcpTimeout  = 15 * time.Minute
)

// An answer is what comes of a request, and after how long.
type answer struct {
	status  int
	body    []byte
	trailer http.Header
	err     error
	delay   time.Duration
	// from is a process whose end cuts the delay short.
	from *process
}

func ok(body []byte) answer { return answer{status: http.StatusOK, body: body} }

func netError(op string, errno syscall.Errno) error {
	return &net.OpError{Op: op, Net: "tcp", Err: errno}
}

var (
	refused     = answer{err: netError("dial", syscall.ECONNREFUSED)}
	unreachable = answer{err: netError("dial", syscall.EHOSTUNREACH), delay: arpTimeout}
	untrusted   = answer{err: errors.New("tls: x509: certificate signed by unknown authority")}
)

func (p *process) silence() answer {
	return answer{err: netError("read", syscall.ETIMEDOUT), delay: tcpTimeout, from: p}
}

func (p *process) timeOut() answer {
	a := refusal(apierrors.NewInternalError(errNoQuorum))
	a.delay, a.from = etcdTimeout, p
	return a
}

// Serves reports whether a request is for k3s, etcd or the Kubernetes API.
func Serves(r *http.Request) bool {
	return slices.Contains([]string{"6443", "2379", "2380", "2381"}, r.URL.Port())
}

// RoundTrip takes a request of a program on this machine.
func (m *Machine) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		defer r.Body.Close()
		var err error
		if body, err = io.ReadAll(r.Body); err != nil {
			return nil, err
		}
	}
	if err := (answer{delay: latency}).await(r); err != nil {
		return nil, err
	}
	a := m.serve(r, body)
	if err := a.await(r); err != nil {
		return nil, err
	}
	return &http.Response{
		StatusCode: a.status, Status: fmt.Sprint(a.status, " ", http.StatusText(a.status)), Request: r,
		Header: http.Header{"Content-Type": {"application/json"}}, Trailer: a.trailer,
		Body: io.NopCloser(bytes.NewReader(a.body)), ContentLength: int64(len(a.body)),
	}, nil
}

func (a answer) await(r *http.Request) error {
	if a.delay == 0 {
		return a.err
	}
	var ended <-chan struct{}
	if a.from != nil {
		ended = a.from.ctx.Done()
	}
	select {
	case <-r.Context().Done():
		return r.Context().Err()
	case <-ended:
		return netError("read", syscall.ECONNRESET)
	case <-time.After(a.delay):
		return a.err
	}
}

func (m *Machine) serve(r *http.Request, body []byte) answer {
	defer m.World.lock()()
	a := m.route(r, body)
	if a.err == nil && m.World.Lose != nil && m.World.Lose(m, r) {
		return answer{err: netError("read", syscall.ETIMEDOUT), delay: time.Second}
	}
	return a
}

func (m *Machine) route(r *http.Request, body []byte) answer {
	if strings.HasSuffix(r.URL.Hostname(), hostSuffix) {
		return m.running().proxyAPI(r, body)
	}
	at, err := netip.ParseAddr(r.URL.Hostname())
	if err != nil {
		return answer{err: err}
	}
	to := m.reach(at)
	p, supervisor := to.running(), r.URL.Port() == "6443"
	switch {
	case to == nil:
		return unreachable
	case p == nil, !p.listening, !supervisor && p.member == nil:
		return refused
	case p.ca != m.authority:
		return untrusted
	case supervisor:
		return p.serveSupervisor(r, body)
	}
	return p.serveEtcd(r, body)
}

// proxyAPI takes a request that was made with one of this machine's kubeconfigs.
func (p *process) proxyAPI(r *http.Request, body []byte) answer {
	if p == nil || p.server && !p.listening {
		return refused
	}
	if p.hung&API != 0 {
		return p.silence()
	}
	user, _, _ := strings.Cut(r.URL.Hostname(), ".")
	s, kubelet := p.upstream(), ""
	if user == kubeletHost {
		kubelet = p.node
	}
	switch {
	case s == nil, user == adminHost && !p.server:
		return refused
	case s.ca.host(user) != r.URL.Hostname():
		return untrusted
	case !s.apiUp:
		return refusal(apierrors.NewServiceUnavailable("apiserver not ready"))
	case !p.certifiedUntil.IsZero() && s.now().After(p.certifiedUntil):
		return refusal(apierrors.NewUnauthorized("Unauthorized"))
	case !s.hasDatastore():
		return s.timeOut()
	}
	return s.cluster.serveAPI(parseCall(r, body, kubelet))
}

func (p *process) serveSupervisor(r *http.Request, body []byte) answer {
	var rotation struct{ NewToken string }
	switch user, password, _ := r.BasicAuth(); {
	case p.hung&API != 0:
		return p.silence()
	case user != "server" || password != p.password:
		return answer{status: http.StatusUnauthorized}
	case r.URL.Path == "/db/info" && p.member != nil:
		if !p.hasDatastore() {
			return p.timeOut()
		}
		return ok(must(json.Marshal(map[string][]listedMember{"members": p.cluster.listMembers()})))
	case r.URL.Path != "/v1-k3s/token" || r.Method != http.MethodPut:
		return answer{status: http.StatusNotFound}
	case json.Unmarshal(body, &rotation) != nil || rotation.NewToken == "":
		return answer{status: http.StatusBadRequest}
	}
	switch err := p.rotateToken(parseToken(rotation.NewToken).password); {
	case !p.alive():
		return answer{err: netError("read", syscall.ECONNRESET)}
	case err != nil:
		return refusal(apierrors.NewInternalError(err))
	}
	return ok(nil)
}

func (p *process) serveEtcd(r *http.Request, body []byte) answer {
	switch {
	case p.hung&Etcd != 0:
		return p.silence()
	case r.URL.Port() == "2380" && r.URL.Path == "/members":
		return ok(must(json.Marshal(p.member.known)))
	case r.URL.Port() == "2381":
		return ok([]byte(`etcd_disk_wal_fsync_duration_seconds_bucket{le="+Inf"} 0`))
	// An etcd that has started without a quorum answers no client.
	case !p.etcdUp:
		return p.silence()
	case r.URL.Path == "/etcdserverpb.Maintenance/Snapshot":
		file := []byte(p.World.newImage(p.cluster, new(p.cluster.clone())))
		sum := sha256.Sum256(file)
		return grpcMessages(field(snapshotBlob, file), field(snapshotBlob, sum[:]))
	case r.URL.Path != "/etcdserverpb.KV/Range":
		return answer{status: http.StatusNotFound}
	// The key of the bootstrap data names the token.
	case bytes.Contains(body, []byte("/bootstrap/")):
		key := fmt.Appendf(nil, "/bootstrap/%.6x", sha256.Sum256([]byte(p.member.sealedWith)))
		return grpcMessages(field(rangeKeyValues, field(keyValueKey, key)))
	case !p.hasDatastore():
		failure := http.Header{"Grpc-Status": {"14"}, "Grpc-Message": {errNoQuorum.Error()}}
		return answer{status: http.StatusOK, trailer: failure, delay: etcdTimeout, from: p}
	}
	return grpcMessages(nil)
}

// The fields of etcd's answers.
const keyValueKey, rangeKeyValues, snapshotBlob = 1, 2, 3

// field is a message that has only one.
func field(number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), value)
}

func grpcMessages(messages ...[]byte) answer {
	a := answer{status: http.StatusOK, trailer: http.Header{"Grpc-Status": {"0"}}}
	for _, message := range messages {
		a.body = append(binary.BigEndian.AppendUint32(append(a.body, 0), uint32(len(message))), message...)
	}
	return a
}
