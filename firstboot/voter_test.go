//go:build linux

package firstboot

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/trial"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func giveDatastore(n *node) {
	sure(atomicfile.Write(n.path(k3s.DefaultDataDir+"/server/db/etcd/member/wal/0.wal"), nil, 0o600))
}

// runEtcd answers on the loopback address alone, and has a member for each letter. A capital is one that is up.
func runEtcd(t *testing.T, n *node, letters string) {
	var members []k3s.EtcdMember
	for _, name := range letters {
		m := k3s.EtcdMember{Name: string(name), PeerURLs: []string{"nowhere"}}
		if name < 'a' {
			m.PeerURLs[0] = "https://127.0.0.1:2380"
		}
		members = append(members, m)
	}
	for port, handler := range map[int]http.Handler{
		2379: grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return nil })),
		2380: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(members) }),
	} {
		listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
		if err != nil {
			t.Skip("etcd's port is taken:", err)
		}
		s := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}, EnableHTTP2: port == 2379}
		s.StartTLS()
		t.Cleanup(s.Close)
		key := sure(x509.MarshalPKCS8PrivateKey(s.TLS.Certificates[0].PrivateKey))
		for _, name := range []string{"server-ca", "client", "peer-ca", "peer-server-client"} {
			for suffix, block := range map[string]*pem.Block{
				".crt": {Type: "CERTIFICATE", Bytes: s.Certificate().Raw}, ".key": {Type: "PRIVATE KEY", Bytes: key},
			} {
				sure(atomicfile.Write(n.k3s.Authority("etcd/"+name+suffix), pem.EncodeToMemory(block), 0o600))
			}
		}
	}
	giveDatastore(n)
}

func TestACommandOnTheMachineAsksTheRule(t *testing.T) {
	for _, c := range []struct {
		etcd   string
		member bool
		want   string
	}{
		{"A", false, ""}, {"ABC", false, ""}, {"AB", false, "two voters"}, {"aBC", false, "as a is down"},
		{"A", true, ""}, {"ABC", true, "no server says"}, {"", true, ""},
	} {
		t.Run(fmt.Sprint(c.etcd, c.member), func(t *testing.T) {
			n, _ := servingNode(t, new(time.Now()))
			if giveDatastore(n); c.etcd != "" {
				runEtcd(t, n, c.etcd)
			}
			if !c.member {
				n.member = nil
			}
			err := n.lockStopByHand(t.Context(), "a move")
			if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
			if err != nil && !strings.Contains(hint.Next(err), "systemctl stop k3s") {
				t.Errorf("the next step is %q", hint.Next(err))
			}
		})
	}
}

func TestAVoterIsFoundWhateverItsAddress(t *testing.T) {
	n, _ := servingNode(t, new(time.Now()))
	n.health = health{}
	if err := n.mayTakeToken(t.Context()); err != nil {
		t.Errorf("with etcd dead: %v", err)
	}
	if runEtcd(t, n, "ABC"); n.mayTakeToken(t.Context()) == nil {
		t.Error("a working etcd is taken for dead")
	}
}

func TestAConfigThatChangedWhileK3sWasNotWatched(t *testing.T) {
	for name, c := range map[string]struct {
		event    func(*node)
		restarts int
	}{
		"the first pass": {func(n *node) { n.health = health{} }, 0},
		"no lock":        {func(*node) {}, 0},
		"a dead etcd":    {func(n *node) { n.health = health{watched: true} }, 1},
		"a trial":        {func(n *node) { n.health, n.trial = health{}, &trial.Journal{} }, 1},
		"an undoing":     {func(n *node) { n.health = health{undone: true} }, 1},
	} {
		n, services := servingNode(t, new(time.Now()))
		giveDatastore(n)
		sure(atomicfile.Write(n.path(launchedWith), []byte("old"), 0o600))
		n.digest = "new"
		c.event(n)
		if err := n.start(t.Context()); err != nil || services.count != c.restarts {
			t.Errorf("%s: %d restarts (%v)", name, services.count, err)
		}
	}
}

func TestAServerThatGetsNoLockReleasesNone(t *testing.T) {
	now := time.Now()
	n, _ := servingNode(t, &now)
	n.progress, n.health.unlocked = progress{state: protocol.StateJoined, since: now.Add(-time.Hour)}, true
	if err := n.lockStop(t.Context(), "a new config"); err == nil || !n.health.unlocked {
		t.Errorf("after %v it takes the lock for its own", err)
	}
}
