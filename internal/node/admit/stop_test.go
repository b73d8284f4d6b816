package admit

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// letterEtcd has a member for each letter. A capital is one that is up. With none, it does not answer.
type letterEtcd string

func (e letterEtcd) Members(context.Context) (members []k3s.EtcdMember, _ error) {
	if e == "" {
		return nil, errors.New("no answer")
	}
	for i, name := range strings.ToLower(string(e)) {
		url := fmt.Sprintf("https://192.0.2.%d:2380", i)
		members = append(members, k3s.EtcdMember{Name: string(name) + "-1a2b3c4d", PeerURLs: []string{url}})
	}
	return members, nil
}

func (e letterEtcd) Check(_ context.Context, member netip.Addr) error {
	if e[member.As4()[3]] >= 'a' {
		return errors.New("no answer")
	}
	return nil
}

// configMapAPI keeps ConfigMaps by compare-and-swap. It has no Nodes and no pods.
type configMapAPI struct {
	mu      sync.Mutex
	stored  map[string]corev1.ConfigMap
	version int
}

func (api *configMapAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	api.mu.Lock()
	defer api.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	name := path.Base(r.URL.Path)
	held, found := api.stored[name]
	var object corev1.ConfigMap
	switch {
	case name == "nodes" || name == "pods":
		fmt.Fprint(w, "{}")
	case r.Method == http.MethodGet && found:
		_ = json.NewEncoder(w).Encode(held)
	case r.Method == http.MethodGet || !strings.Contains(r.URL.Path, "/configmaps"):
		w.WriteHeader(http.StatusNotFound)
	case json.NewDecoder(r.Body).Decode(&object) != nil,
		object.ResourceVersion != api.stored[object.Name].ResourceVersion:
		w.WriteHeader(http.StatusConflict)
	default:
		api.version++
		object.ResourceVersion = fmt.Sprint(api.version)
		api.stored[object.Name] = object
		_ = json.NewEncoder(w).Encode(object)
	}
}

// serverOf is a server of a cluster in which each member of etcd has had a slot for a day.
func serverOf(t *testing.T, etcd letterEtcd) *Server {
	server := httptest.NewServer(&configMapAPI{stored: map[string]corev1.ConfigMap{}})
	t.Cleanup(server.Close)
	file := filepath.Join(t.TempDir(), "kubeconfig")
	text := fmt.Sprintf("{current-context: c, contexts: [{name: c, context: {cluster: c}}], "+
		"clusters: [{name: c, cluster: {server: %q}}]}", server.URL)
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	client, err := kube.Open(file, nil)
	if err != nil {
		t.Fatal(err)
	}
	store(t, client, clusterRecordName, func(c *clusterRecord) {
		for _, name := range strings.Split(strings.ToLower(string(etcd)), "") {
			c.Slots = append(c.Slots, election.Slot{Name: name, Key: "old", Taken: time.Now().Add(-24 * time.Hour)})
		}
	})
	return &Server{Client: client, Now: time.Now, Etcd: etcd, Settings: protocol.Settings{Servers: max(3, len(etcd))}}
}

func store[T any](t *testing.T, client *kube.Client, name string, change func(*T)) {
	t.Helper()
	update := func(value *T) error { change(value); return nil }
	if _, err := kube.Update(t.Context(), client, name, update); err != nil {
		t.Fatal(err)
	}
}

func operatorNamed(name string) trust.Holder {
	return trust.Holder{Kind: trust.KindOperator, Name: name}
}

func askToStop(t *testing.T, s *Server, operator string, stop protocol.Stop) error {
	stop.Why, stop.For = "a reboot", time.Hour
	answer, err := s.LockStop(t.Context(), operatorNamed(operator), stop)
	if err != nil {
		return err
	}
	return answer.Err()
}

// wantOutcome takes "" for success.
func wantOutcome(t *testing.T, what string, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want %q", what, err, want)
	}
}

func TestTheLockGoesByEtcd(t *testing.T) {
	for etcd, want := range map[letterEtcd]string{
		"A": "", "ABC": "", "aBC": "", "AB": "two voters", "ABc": "as c is down", "": "no answer",
	} {
		wantOutcome(t, string(etcd), askToStop(t, serverOf(t, etcd), "ada", protocol.Stop{Server: "a"}), want)
	}
	wantOutcome(t, "by force", askToStop(t, serverOf(t, "AB"), "ada", protocol.Stop{Server: "a", Force: true}), "")
}

func TestOneOfManyGetsTheLock(t *testing.T) {
	s := serverOf(t, "ABCDE")
	for range 20 {
		var granted atomic.Int32
		var asked sync.WaitGroup
		for _, server := range "abcde" {
			asked.Go(func() {
				if askToStop(t, s, "owner", protocol.Stop{Server: string(server)}) == nil {
					granted.Add(1)
				}
			})
		}
		if asked.Wait(); granted.Load() != 1 {
			t.Fatalf("%d servers may stop at once", granted.Load())
		}
		store(t, s.Client, stopLockName, func(l *stopLock) { *l = stopLock{} })
	}
}

func TestWhatEndsTheLock(t *testing.T) {
	const held = "a has the lock for a reboot by ada"
	a, b := protocol.Stop{Server: "a"}, protocol.Stop{Server: "b"}
	shift := func(by time.Duration) func(*Server) error {
		return func(s *Server) error {
			store(t, s.Client, stopLockName, func(l *stopLock) { l.Taken = l.Taken.Add(by) })
			return nil
		}
	}
	for name, tc := range map[string]struct {
		event func(*Server) error
		want  string
	}{
		"half its time":     {shift(-30 * time.Minute), held},
		"its time":          {shift(-time.Hour), ""},
		"a clock far ahead": {shift(5 * 365 * 24 * time.Hour), ""},
		"its renewal":       {func(s *Server) error { return askToStop(t, s, "ada", a) }, held},
		"its return":        {func(s *Server) error { return s.UnlockStop(t.Context(), operatorNamed("ada"), a) }, ""},
		"another's return": {func(s *Server) error {
			return s.UnlockStop(t.Context(), operatorNamed("ada"), b)
		}, held},
		"the server's going": {func(s *Server) error { s.Etcd = letterEtcd("BCD"); return nil }, ""},
	} {
		s := serverOf(t, "ABC")
		wantOutcome(t, "a dry run", askToStop(t, s, "bob", protocol.Stop{Server: "c", DryRun: true}), "")
		if err := errors.Join(askToStop(t, s, "ada", a), tc.event(s)); err != nil {
			t.Fatal(err)
		}
		wantOutcome(t, "after "+name, askToStop(t, s, "ada", b), tc.want)
	}
}

func TestALockThatAServerHasTakenByItself(t *testing.T) {
	for _, etcd := range []letterEtcd{"ABC", "aBC"} {
		s := serverOf(t, etcd)
		store(t, s.Client, stopLockName, func(l *stopLock) {
			*l = stopLock{Server: "a", By: "a", Taken: time.Now(), For: time.Hour}
		})
		ask := func(server string, want protocol.StopAnswer) {
			t.Helper()
			got, err := s.LockStop(t.Context(), operatorNamed("ada"), protocol.Stop{Server: server, For: time.Hour})
			if err != nil || got.Granted != want.Granted || got.Passing != want.Passing {
				t.Errorf("%s, for %s: got %+v (%v)", etcd, server, got, err)
			}
		}
		ask("b", protocol.StopAnswer{Passing: true})
		ask("a", protocol.StopAnswer{Granted: true})
		ask("b", protocol.StopAnswer{})
	}
}

func TestAMemberAsksOnlyForItsOwnStop(t *testing.T) {
	s := serverOf(t, "ABC")
	for _, tc := range []struct {
		role config.Role
		stop protocol.Stop
	}{
		{config.RoleAgent, protocol.Stop{Server: "a"}},
		{config.RoleServer, protocol.Stop{Server: "b"}},
		{config.RoleServer, protocol.Stop{Server: "a", Force: true}},
	} {
		member := trust.Holder{Kind: trust.KindNode, Role: tc.role, Name: "a"}
		_, err := s.LockStop(t.Context(), member, tc.stop)
		wantOutcome(t, "lock", err, "only for its own")
		wantOutcome(t, "unlock", s.UnlockStop(t.Context(), member, tc.stop), "only for its own")
	}
}

func TestRemovalTakesTheLock(t *testing.T) {
	remove := func(s *Server, name string) error {
		return s.lockRemoval(t.Context(), operatorNamed("bob"), protocol.Removal{Name: name})
	}
	s := serverOf(t, "ABCDe")
	wantOutcome(t, "a reboot", askToStop(t, s, "ada", protocol.Stop{Server: "a"}), "")
	_, err := s.PlanRemoval(t.Context(), operatorNamed("bob"), protocol.Removal{Name: "b"})
	wantOutcome(t, "the plan of a removal during it", err, "a has the lock")
	_, err = s.BeginRemoval(t.Context(), operatorNamed("bob"), protocol.Removal{Name: "b"})
	wantOutcome(t, "a removal during it", err, "a has the lock")
	wantOutcome(t, "that of a dead server", remove(s, "e"), "")

	s = serverOf(t, "ABC")
	wantOutcome(t, "a removal", remove(s, "b"), "")
	wantOutcome(t, "a reboot during it", askToStop(t, s, "ada", protocol.Stop{Server: "a"}),
		"b has the lock for its removal")
	wantOutcome(t, "one of two", remove(serverOf(t, "AB"), "b"), "")
	wantOutcome(t, "beside a dead one", remove(serverOf(t, "ABc"), "b"), "as c is down")
}

// No server has a Node here, as after `kubectl delete node`.
func TestApprovalTakesNoWorkingServerOutOfEtcd(t *testing.T) {
	for name, want := range map[string]string{"new": "run `prole-image remove`", "b": "still votes in etcd"} {
		s := serverOf(t, "ABC")
		store(t, s.Client, nodeRecordName(name), func(n *nodeRecord) {
			n.Waiting = &applicant{Key: "key", Role: config.RoleServer}
		})
		shown := protocol.Applicant{Name: name, Key: "key", Role: config.RoleServer}
		wantOutcome(t, name, s.Approve(t.Context(), shown), want)
		cluster, err := loadCluster(t.Context(), s.Client)
		if err != nil || cluster.Slots[0].Key+cluster.Slots[1].Key != "oldold" {
			t.Errorf("%s: the slots are %v (%v)", name, cluster.Slots, err)
		}
	}
}

// k3s may give it a vote between the plan and the stop, which would then take one of two voters.
func TestASecondServerThatIsStillJoiningRunsUntilItIsOut(t *testing.T) {
	s := serverOf(t, "A")
	store(t, s.Client, clusterRecordName, func(c *clusterRecord) {
		c.Slots = append(c.Slots, election.Slot{Name: "b", Key: "new"})
	})
	plan, err := s.PlanRemoval(t.Context(), operatorNamed("ada"), protocol.Removal{Name: "b"})
	if err != nil || !plan.Needed || plan.Voters != 1 {
		t.Errorf("got %+v, %v", plan, err)
	}
}
