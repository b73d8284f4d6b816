//go:build linux

package service

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"syscall"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/units"
)

const walFile = k3s.DefaultDataDir + "/server/db/etcd/member/wal/0.wal"

// testK3s is a member's. Its API answers every request with an error.
type testK3s struct {
	*K3s
	m *nodetest.Machine
	// etcd has a letter for each member, a capital for one that is up. It is empty while this server's is dead.
	etcd string
}

func newK3s(t *testing.T, role config.Role, record state.Member) *testK3s {
	k := &testK3s{m: nodetest.New(t)}
	k.m.Enrol(role, record)
	k.m.HTTP = k
	k.K3s = nodetest.Must(Load(k.m.Host))
	return k
}

func (k *testK3s) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	switch port := r.URL.Port(); {
	case port != "2379" && port != "2380":
		w.WriteHeader(http.StatusInternalServerError)
	case k.etcd == "" || r.URL.Hostname() != "127.0.0.1":
		return nil, syscall.ECONNREFUSED
	case port == "2379":
		w.Header().Set("Grpc-Status", "0")
	default:
		var members []k3s.EtcdMember
		for _, name := range k.etcd {
			at := "https://192.0.2.1:2380"
			if name < 'a' {
				at = "https://127.0.0.1:2380"
			}
			members = append(members, k3s.EtcdMember{Name: string(name), PeerURLs: []string{at}})
		}
		_ = json.NewEncoder(w).Encode(members)
	}
	return w.Result(), nil
}

// serving is one of three servers. Its API has passed the last probe, and has failed since.
func serving(t *testing.T) *testK3s {
	k := newK3s(t, config.RoleServer, state.Member{Settings: protocol.Settings{Servers: 3}})
	nodetest.Must(atomicfile.Write(k.Files.AdminKubeconfig(), []byte("{current-context: c, contexts: [{name: c, "+
		"context: {cluster: c}}], clusters: [{name: c, cluster: {server: 'https://127.0.0.1:6443'}}]}"), 0o600))
	k.API.client = nodetest.Must(kube.Open(k.Files.AdminKubeconfig(), k))
	k.API.server, k.API.watched = &admit.Server{Client: k.API.client, Now: k.Host.Now}, true
	if err := k.Files.Tokens().Save(k3s.Tokens{Token: "old"}); err != nil {
		t.Fatal(err)
	}
	return k
}

func (k *testK3s) restarts() int { return len(k.m.Units.Calls()) }
func (k *testK3s) warnsOf(code reason.Code) bool {
	return reason.Is(errors.Join(k.Warnings()...), code)
}

func (k *testK3s) changeConfig() {
	k.m.Put(walFile, "")
	k.m.Put(launchedWith, "old")
	k.Config.digest = "new"
}

func TestAServerNeverStartsAnEmptyCluster(t *testing.T) {
	const token, datastore = "/etc/rancher/k3s/prole-token", k3s.DefaultDataDir + "/server/db/state.db"
	const tombstone = k3s.DefaultDataDir + "/server/db/etcd/tombstone"
	for name, tc := range map[string]struct {
		record state.Member
		files  []string
		want   reason.Code
	}{
		"an unspent decision":    {state.Member{Initialising: true}, []string{token}, ""},
		"a live datastore":       {state.Member{}, []string{token, datastore}, ""},
		"a server to join":       {state.Member{URL: "https://192.0.2.1:6443"}, []string{token}, ""},
		"a removed first server": {state.Member{}, []string{token, walFile, tombstone}, reason.DatastoreLost},
		"a lost datastore":       {state.Member{}, []string{token}, reason.DatastoreLost},
		"a server, but no token": {state.Member{URL: "https://192.0.2.1:6443"}, nil, reason.TokenDrift},
	} {
		k := newK3s(t, config.RoleServer, tc.record)
		for _, file := range tc.files {
			k.m.Put(file, "x")
		}
		if err := k.Unit.MayStart(config.RoleServer); (err != nil || tc.want != "") && !reason.Is(err, tc.want) {
			t.Errorf("%s: %v, want %q", name, err, tc.want)
		}
		if k.Unit.MayStart(config.RoleAgent) == nil {
			t.Errorf("%s: a server may start as an agent", name)
		}
	}
}

func TestServersShareTheFirstOnesSettings(t *testing.T) {
	shared := config.K3sKeys{
		"cluster-cidr": config.Scalar("10.1.0.0/16"), "tls-san": config.List("k3s.example", "both.example"),
	}
	k := newK3s(t, config.RoleServer, state.Member{})
	k.State.Manifest.K3s.Server = config.K3sKeys{
		"cluster-cidr": config.Scalar("10.2.0.0/16"), "service-cidr": config.Scalar("10.3.0.0/16"),
		"tls-san": config.List("both.example", "own.example"),
	}
	keys := k.Config.under(k.State.Manifest, config.Node{}, shared).Keys
	if len(keys) != 2 || keys["cluster-cidr"].Items[0] != "10.1.0.0/16" ||
		!slices.Equal(keys["tls-san"].Items, []string{"k3s.example", "both.example", "own.example"}) {
		t.Errorf("the server gets %v", keys)
	}
}

// No pass runs here, as none reaches k3s on a node that is blocked at an earlier step.
func TestSQLiteBackupStartsK3sAgain(t *testing.T) {
	for _, readable := range []bool{true, false} {
		k := newK3s(t, config.RoleServer, state.Member{})
		k.Config.digest = "a config"
		if readable {
			k.m.Put(k3s.DefaultDataDir+"/server/db/state.db", "")
		}
		err := k.Datastore.copySQLite(t.Context(), k.Files.Scratch(state.BackupDir))
		want := []string{"stop " + units.K3sServer, "start " + units.K3sServer}
		if got := k.m.Units.Calls(); (err == nil) != readable || !slices.Equal(got, want) {
			t.Errorf("with readable %t: %v, after %q", readable, err, got)
		}
	}
}

func TestAServerWhosePassEndsEarlyDoesNotServe(t *testing.T) {
	k := serving(t)
	k.API.EndPass()
	if err := k.Token.Rotate(t.Context()); k.API.Admit() != nil || err == nil || k.restarts() > 0 {
		t.Errorf("a rotation gives %v, and stops a k3s that no step would start %d times", err, k.restarts())
	}
}

func TestTokenStaysUnderAK3sThatHasNotStopped(t *testing.T) {
	k := serving(t)
	k.m.Units.Refusals = 1
	if err := k.Token.replace(t.Context(), "new"); err == nil || k.Files.Tokens().Password() != "old" {
		t.Errorf("got %v, and the token %q", err, k.Files.Tokens().Password())
	}
}

func TestTheProbeNeedsNoWriteToTheBootDisk(t *testing.T) {
	k := newK3s(t, config.RoleServer, state.Member{})
	k.m.Put("/etc/rancher", "") // below a file, as on a read-only filesystem, every write and every removal fails
	if err := k.Token.settle(t.Context()); err != nil {
		t.Errorf("with no rotation open: %v", err)
	}
}
