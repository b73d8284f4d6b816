package fakek3s_test

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// A machine is driven with the node's own packages, but by no node.
type machine struct {
	*fakek3s.Machine
	t       *testing.T
	k3s     k3s.Install
	address netip.Addr
	cutOff  atomic.Bool
	stop    func()
	exit    atomic.Pointer[error]
}

var tokens = k3s.Tokens{Token: "secret", Agent: "agent-secret"}

// simulate runs a test on four machines, named a to d.
func simulate(t *testing.T, test func(t *testing.T, a, b, c, d *machine)) {
	synctest.Test(t, func(t *testing.T) {
		world := &fakek3s.World{Log: func(m *fakek3s.Machine, text string) { t.Log(m.Name, text) }}
		all := make([]*machine, 4)
		for i := range all {
			m := &machine{t: t, address: netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)})}
			m.Machine = &fakek3s.Machine{World: world, Name: string(rune('a' + i)), Root: t.TempDir()}
			m.Reach = func(at netip.Addr) *fakek3s.Machine {
				if to := all[at.As4()[3]-1]; to.cutOff.Load() == m.cutOff.Load() {
					return to.Machine
				}
				return nil
			}
			m.k3s = k3s.Install{Root: m.Root, HTTP: m.Machine, Run: m.Exec}
			_, err := atomicfile.Write(filepath.Join(m.Root, paths.K3sBinary), fakek3s.Binary("v1.34.1+k3s1"), 0o755)
			must(t, err)
			must(t, m.k3s.Tokens().Save(tokens))
			all[i] = m
		}
		test(t, all[0], all[1], all[2], all[3])
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (m *machine) configure(c k3s.Config, joins *machine) {
	c.Name, c.Address = m.Name, m.address
	if joins != nil {
		c.URL = fmt.Sprintf("https://%s:6443", joins.address)
	}
	_, err := m.k3s.Write(c)
	must(m.t, err)
}

// run starts k3s once, and lets a minute pass.
func (m *machine) run(role config.Role) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	m.exit.Store(nil)
	running.Go(func() {
		if err := m.Run(ctx, role); err != nil {
			m.exit.Store(&err)
		}
	})
	m.stop = func() { cancel(); running.Wait() }
	m.t.Cleanup(m.stop)
	m.pass(time.Minute)
}

// pass lets time go by with someone asking, as nodes do.
func (m *machine) pass(d time.Duration) {
	for range d / (5 * time.Second) {
		time.Sleep(5 * time.Second)
		m.Ready()
	}
}

func (m *machine) serve(joins *machine) {
	m.configure(k3s.Config{Role: config.RoleServer, Etcd: true, Init: joins == nil}, joins)
	m.run(config.RoleServer)
}

func (m *machine) exitedWith(text string) {
	m.t.Helper()
	if err := m.exit.Load(); err == nil || !strings.Contains((*err).Error(), text) {
		m.t.Fatalf("the k3s of %s has not exited with %q", m.Name, text)
	}
}

func (m *machine) client(kubeconfig string) *kube.Client {
	client, err := kube.Open(kubeconfig, m.Machine)
	must(m.t, err)
	return client
}

func (m *machine) admin() *kube.Client { return m.client(m.k3s.AdminKubeconfig()) }

func (m *machine) condition(node string, kind corev1.NodeConditionType) corev1.ConditionStatus {
	object, err := m.admin().Node(m.t.Context(), node)
	must(m.t, err)
	return kube.Condition(object, kind)
}

func (m *machine) create(name string) *kube.Record[string] {
	record, err := kube.Load[string](m.t.Context(), m.admin(), name)
	must(m.t, err)
	must(m.t, record.Swap(m.t.Context()))
	return record
}

func threeServers(a, b, c *machine) *fakek3s.Cluster {
	a.serve(nil)
	b.serve(a)
	c.serve(a)
	return a.Cluster()
}

func TestAServerWithoutDataOrURLStartsAnotherCluster(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, _, _ *machine) {
		a.serve(nil)
		b.serve(a)
		a.stop()
		must(t, os.RemoveAll(filepath.Join(a.Root, k3s.DefaultDataDir)))
		a.run(config.RoleServer)
		if clusters := a.World.Clusters(); len(clusters) != 2 || a.Cluster() != clusters[1] {
			t.Errorf("there are %d clusters", len(clusters))
		}
	})
}

func TestAJoinNeedsTheTokenAndEveryVoter(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, c, d *machine) {
		cluster := threeServers(a, b, c)
		must(t, d.k3s.Tokens().Save(k3s.Tokens{Token: "guess"}))
		d.serve(a)
		d.exitedWith("not authorized")

		must(t, d.k3s.Tokens().Save(tokens))
		c.stop()
		d.serve(a)
		if n := len(cluster.Members()); n != 3 {
			t.Errorf("with a voter down, etcd has grown to %d", n)
		}
		c.run(config.RoleServer)
		if got := a.condition("d", "EtcdIsVoter"); got != corev1.ConditionTrue {
			t.Errorf("with all up, d's EtcdIsVoter is %q", got)
		}
	})
}

func TestOnlyTheMajorityServes(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, c, _ *machine) {
		threeServers(a, b, c)
		if a.Needed() {
			t.Error("one of three is needed")
		}
		c.cutOff.Store(true)
		ctx, etcd := t.Context(), a.k3s.Etcd()
		if c.admin().Ready(ctx) == nil || c.k3s.Etcd().CheckOwn(ctx) == nil || etcd.Check(ctx, c.address) == nil {
			t.Error("the minority answers")
		}
		if voters, err := c.k3s.Etcd().Voters(ctx); len(voters) != 3 {
			t.Errorf("the minority knows of %v, %v", voters, err)
		}
		must(t, etcd.Check(ctx, b.address))
		if got := a.condition("c", corev1.NodeReady); got != corev1.ConditionTrue {
			t.Errorf("at first, the Node is %s", got)
		}
		a.pass(time.Minute)
		if got := a.condition("c", corev1.NodeReady); got != corev1.ConditionUnknown || !a.Needed() || c.Needed() {
			t.Errorf("the Node is %s; a is needed: %v; c is: %v", got, a.Needed(), c.Needed())
		}
	})
}

func TestDeletingANodeRemovesItsMember(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, c, _ *machine) {
		cluster := threeServers(a, b, c)
		c.stop()
		cluster.DeleteNode("b")
		a.pass(time.Minute)
		if n := len(cluster.Members()); n != 3 {
			t.Fatalf("etcd has let a member go that it needs, and has %d", n)
		}
		c.run(config.RoleServer)
		b.exitedWith("removed from the cluster")
		if members, err := a.k3s.Etcd().Members(t.Context()); len(members) != 2 || !b.k3s.Etcd().Left() {
			t.Errorf("the members are %v, %v; the tombstone is there: %v", members, err, b.k3s.Etcd().Left())
		}
	})
}

func TestAStaleWriteConflicts(t *testing.T) {
	simulate(t, func(t *testing.T, a, _, _, _ *machine) {
		a.serve(nil)
		first := a.create("record")
		second, err := kube.Load[string](t.Context(), a.admin(), "record")
		must(t, err)
		first.Value, second.Value = "first", "second"
		must(t, first.Swap(t.Context()))
		if err := second.Swap(t.Context()); !apierrors.IsConflict(err) {
			t.Errorf("the second write gives %v", err)
		}
	})
}

func TestAnAgentNeedsALiveTokenOrItsNode(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, _, _ *machine) {
		a.serve(nil)
		secret := &corev1.Secret{Type: corev1.SecretTypeBootstrapToken, StringData: map[string]string{
			"token-id": "abcdef", "token-secret": "0123456789abcdef", "usage-bootstrap-authentication": "true",
			"expiration": time.Now().Add(time.Minute).Format(time.RFC3339),
		}}
		secret.Name = "bootstrap-token-abcdef"
		must(t, a.admin().CreateSecret(t.Context(), secret))
		must(t, b.k3s.Tokens().Save(k3s.Tokens{Token: "abcdef.0123456789abcdef"}))
		b.configure(k3s.Config{Role: config.RoleAgent}, a)
		b.run(config.RoleAgent)
		b.stop()
		b.run(config.RoleAgent)

		kubelet := b.client(b.k3s.Kubelet().Kubeconfig())
		_, err := kubelet.Node(t.Context(), "b")
		must(t, err)
		var patch kube.NodePatch
		patch.Metadata.Labels = map[string]string{k3s.RolePrefix + "worker": ""}
		_, otherNode := kubelet.Node(t.Context(), "a")
		_, record := kube.Load[string](t.Context(), kubelet, "record")
		for i, err := range []error{otherNode, record, kube.Merge(t.Context(), kubelet, kube.NodeRef("b"), patch)} {
			if !apierrors.IsForbidden(err) {
				t.Errorf("the kubelet's request %d gives %v", i, err)
			}
		}

		b.stop()
		a.Cluster().DeleteNode("b")
		b.run(config.RoleAgent)
		if b.Ready() {
			t.Error("it has joined with neither")
		}
	})
}

func TestSQLiteMovesIntoEtcdAndCopiesStayAsTheyWere(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, _, _ *machine) {
		for _, m := range []*machine{a, b} {
			m.configure(k3s.Config{Role: config.RoleServer}, nil)
		}
		a.run(config.RoleServer)
		cluster, backup := a.Cluster(), t.TempDir()
		a.create("before")
		a.stop()
		must(t, a.k3s.SQLite().Copy(backup))
		a.serve(nil)
		a.create("after")
		if a.Cluster() != cluster || len(cluster.Members()) != 1 || a.k3s.Etcd().Unfinished() {
			t.Errorf("the move has left %v", cluster.Members())
		}
		must(t, b.k3s.SQLite().Restore(backup))
		b.run(config.RoleServer)
		if restored := b.Cluster(); restored.RestoredFrom != cluster || len(restored.ConfigMaps()) != 1 {
			t.Errorf("the copy has %v", restored.ConfigMaps())
		}
	})
}

func TestAnEtcdThatWasCutShortNeverStarts(t *testing.T) {
	simulate(t, func(t *testing.T, a, _, _, _ *machine) {
		ctx, cut := context.WithCancel(t.Context())
		a.Before = func(step string) {
			if step == "bootstrap data" {
				cut()
			}
		}
		a.configure(k3s.Config{Role: config.RoleServer, Etcd: true, Init: true}, nil)
		must(t, a.Run(ctx, config.RoleServer))
		cut()
		a.run(config.RoleServer)
		a.exitedWith("no bootstrap data")
	})
}

func TestOnlyTheNewTokenOpensARotatedDatastore(t *testing.T) {
	simulate(t, func(t *testing.T, a, b, c, d *machine) {
		cluster, snapshot := threeServers(a, b, c), t.TempDir()
		must(t, a.k3s.Tokens().Reseal(t.Context(), "new"))
		must(t, b.k3s.Etcd().Snapshot(t.Context(), snapshot))
		b.stop()
		b.run(config.RoleServer)
		b.exitedWith("different token")

		d.configure(k3s.Config{Role: config.RoleServer, Etcd: true}, nil)
		staged := d.k3s.Scratch("restore")
		must(t, os.CopyFS(staged, os.DirFS(snapshot)))
		must(t, d.k3s.Tokens().Replace("secret"))
		if d.k3s.Etcd().Restore(t.Context(), staged, time.Now()) == nil {
			t.Fatal("the old token opens the snapshot")
		}
		must(t, d.k3s.Tokens().Replace("new"))
		must(t, d.k3s.Etcd().Restore(t.Context(), staged, time.Now()))
		d.run(config.RoleServer)
		if restored := d.Cluster(); restored.RestoredFrom != cluster || len(restored.Nodes()) != 4 {
			t.Errorf("the restored cluster has %d Nodes", len(restored.Nodes()))
		}
	})
}
