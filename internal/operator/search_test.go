package operator

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// box is a machine on a lan. One without a cluster has not joined.
type box struct {
	name, cluster string
	role          config.Role
	addr          netip.Addr
	restored      *protocol.Restored
	// distance is the time for an answer of the kernel or of mDNS, and load that of the node's program.
	distance, load      time.Duration
	off, notReady, wifi bool
}

// lan is a protocol.Network on fake time, with a pinned cluster "ours" of the server a and the agents b and c.
type lan struct {
	protocol.Network
	t           *testing.T
	cred        *trust.Credential
	hints       string
	pinned      string
	a, b, c     *box
	noMulticast bool

	boxes []*box
}

func onLAN(t *testing.T, name string, test func(*testing.T, *lan)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			n := &lan{t: t, cred: must(must(trust.NewClusterKey()).OperatorCredential()), pinned: "ours",
				hints: filepath.Join(t.TempDir(), "cache", "hints")}
			n.a, n.b, n.c = n.add("a", "ours"), n.add("b", "ours"), n.add("c", "ours")
			n.a.role = config.RoleServer
			test(t, n)
		})
	})
}

func (n *lan) add(name, cluster string) *box {
	b := &box{name: name, cluster: cluster, role: config.RoleAgent, distance: time.Millisecond,
		load: 5 * time.Millisecond, addr: netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + len(n.boxes))})}
	n.boxes = append(n.boxes, b)
	return b
}

func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (n *lan) Ask(ctx context.Context, q discovery.Query, _ []net.Interface, found func(discovery.Lead)) error {
	for _, b := range n.boxes {
		lead := discovery.Lead{Addr: netip.AddrPortFrom(b.addr, protocol.Port), Server: b.role == config.RoleServer,
			Name: b.name}
		if !b.off && !n.noMulticast && (lead.Server || !q.ServersOnly) {
			defer time.AfterFunc(b.distance, func() { found(lead) }).Stop()
		}
	}
	<-ctx.Done()
	return nil
}

func (n *lan) Send(r *http.Request, addr netip.AddrPort, _ *trust.Credential, accept func(trust.Holder) error,
) (*http.Response, error) {
	ctx := r.Context()
	i := slices.IndexFunc(n.boxes, func(b *box) bool { return b.addr == addr.Addr() && !b.off })
	if i < 0 || !pause(ctx, n.boxes[i].distance) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	b := n.boxes[i]
	if trace := httptrace.ContextClientTrace(ctx); trace != nil {
		trace.ConnectDone("tcp", addr.String(), nil)
	}
	if !pause(ctx, b.load) {
		return nil, ctx.Err()
	}
	holder := trust.Holder{Kind: trust.KindImage}
	if b.cluster != "" {
		holder = trust.Holder{Kind: trust.KindNode, Name: b.name, Role: b.role, ClusterID: b.cluster, KeyID: b.name}
	}
	hello := protocol.Hello{Name: b.name, Serving: holder.IsServer(), Restored: b.restored}
	hello.ID, hello.Wired, hello.ClusterID = fmt.Sprint(i), !b.wifi, "ours" // as a pinned image says
	body := must(json.Marshal(hello))
	if r.URL.Path == "/v1/members" {
		var roster []protocol.Member
		for _, m := range n.boxes {
			if m.cluster == b.cluster {
				roster = append(roster,
					protocol.Member{Name: m.name, Role: m.role, Address: m.addr.String(), Ready: !m.notReady})
			}
		}
		body = must(json.Marshal(roster))
	}
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(bytes.NewReader(body))}, accept(holder)
}

// operator is that of a new command.
func (n *lan) operator() *Operator {
	o := New(&project.Project{Config: &config.Config{}, Lock: &lock.Lock{ClusterID: n.pinned}}, n.cred, nil)
	o.Network, o.HintFile, o.Interfaces = n, n.hints, func() ([]net.Interface, error) { return nil, nil }
	o.SeenAlone = func(id string) { n.pinned = id }
	return o
}

// want runs a command, which must give a result that begins so, within a time.
func (n *lan) want(result string, within time.Duration, command func(context.Context, *Operator) string) {
	n.t.Helper()
	began := time.Now()
	got := command(n.t.Context(), n.operator())
	if took := time.Since(began); !strings.HasPrefix(got, result) || took > within {
		n.t.Errorf("got %q after %v, want %q within %v", got, took, result, within)
	}
	synctest.Wait()
}

func status(ctx context.Context, o *Operator) string {
	r, err := o.Report(ctx)
	var names []string
	for _, m := range r.Machines {
		names = append(names, m.Name)
	}
	for _, m := range r.Silent {
		names = append(names, "-"+m.Name)
	}
	return fmt.Sprint(names, err)
}

func describe(p protocol.Peer, err error) string {
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(p.Hello.Name, " at ", p.Addr.Addr())
}

func server(ctx context.Context, o *Operator) string { return describe(o.Server(ctx)) }

func one(find func(*Operator, context.Context, string) (protocol.Peer, error), name string,
) func(context.Context, *Operator) string {
	return func(ctx context.Context, o *Operator) string { return describe(find(o, ctx, name)) }
}

const (
	atOnce   = 20 * time.Millisecond
	soon     = 150 * time.Millisecond
	briefly  = 500 * time.Millisecond
	sometime = 10 * time.Second
)

func TestSearchForOneMachine(t *testing.T) {
	reach := func(name string) func(context.Context, *Operator) string { return one((*Operator).Reach, name) }
	onLAN(t, "beside dead ones", func(_ *testing.T, n *lan) {
		second := n.add("d", "ours")
		second.role = config.RoleServer
		n.want("a at", atOnce, server)
		n.want("b at 192.0.2.2", atOnce, reach("b"))
		n.want("[a b c d]", soon, status)
		n.a.off, n.c.off, n.noMulticast = true, true, true
		n.want("d at", atOnce, server)
		n.want("b at 192.0.2.2", atOnce, reach("b"))
		n.want("b at 192.0.2.2", soon, one((*Operator).Machine, "b"))
		n.want("c is a member of the cluster, but does not answer", sometime, reach("c"))
	})
	onLAN(t, "whose address has passed to another", func(_ *testing.T, n *lan) {
		n.want("[a b c]", soon, status)
		n.b.addr, n.c.addr = n.c.addr, n.b.addr
		n.want("b at 192.0.2.3", briefly, reach("b"))
		n.b.addr, n.c.addr = n.c.addr, n.b.addr
		n.want("b at 192.0.2.2", soon, one((*Operator).Machine, "b"))
	})
	onLAN(t, "whose name another has taken", func(_ *testing.T, n *lan) {
		n.want("[a b c]", soon, status)
		twin := n.add("b", "")
		twin.distance = 2 * time.Second
		n.want("2 machines answer to b", sometime, one((*Operator).MachineToErase, "b"))
		n.want("2 machines answer to b", sometime, reach("b"))
		twin.distance, twin.load = time.Millisecond, 2*time.Second
		_ = os.Remove(n.hints)
		n.want("2 machines answer to b", sometime, one((*Operator).Machine, "b"))
		n.want("b at 192.0.2.2", atOnce, reach("192.0.2.2"))
	})
	onLAN(t, "after a restore", func(_ *testing.T, n *lan) {
		n.b.role, n.b.restored = config.RoleServer, new(protocol.SignRestored(n.cred, "ours", 7))
		n.b.load = time.Second
		n.want("b at", sometime, server)
		n.noMulticast = true
		n.want("b at", sometime, server)
	})
	onLAN(t, "with no cluster pinned", func(t *testing.T, n *lan) {
		other := n.add("d", "theirs")
		n.pinned, other.distance = "", 2*time.Second
		n.want("two clusters", sometime, server)
		other.off = true
		if n.want("b at", sometime, reach("b")); n.pinned != "ours" {
			t.Errorf("the lock names %q", n.pinned)
		}
	})
}

func TestSearchForAllMachines(t *testing.T) {
	onLAN(t, "with strangers", func(_ *testing.T, n *lan) {
		n.want("[a b c]", soon, status)
		blank := n.add("blank", "")
		n.add("spare", "theirs")
		n.want("[a b blank c spare]", soon, status)
		blank.off = true
		n.want("[a b c spare]", briefly, status)
		n.want("[a b c spare]", soon, status)
	})
	onLAN(t, "with a dead member", func(_ *testing.T, n *lan) {
		n.c.off = true
		n.want("[a b -c]", sometime, status)
		n.want("[a b -c]", briefly, status)
		time.Sleep(time.Hour)
		n.b.off, n.b.notReady, n.c.notReady = true, true, true
		n.want("[a -b -c]", briefly, status)
		n.b.off = false
		n.want("[a b -c]", briefly, status)
	})
	for name, slow := range map[string]func(*lan){
		"far away":           func(n *lan) { n.c.distance = 2 * time.Second },
		"not ready and busy": func(n *lan) { n.c.notReady, n.c.load = true, 5*time.Second },
		"not ready and on Wi-Fi": func(n *lan) {
			n.c.wifi = true
			n.want("[a b c]", soon, status)
			n.c.notReady, n.c.distance = true, 2*time.Second
		},
	} {
		onLAN(t, "with a member that is "+name, func(_ *testing.T, n *lan) {
			n.want("[a b c]", soon, status)
			n.noMulticast = true
			slow(n)
			n.want("[a b c]", 2*sometime, status)
		})
	}
	onLAN(t, "to act on", func(_ *testing.T, n *lan) {
		answering := func(ctx context.Context, o *Operator) string {
			c, err := o.current(ctx)
			return fmt.Sprint(len(c.peers), err)
		}
		n.want("3 <nil>", soon, answering)
		n.c.off, n.c.notReady = true, true
		n.want("2 <nil>", sometime, answering)
		n.c.off, n.c.distance = false, 3*time.Second
		n.want("3 <nil>", sometime, answering)
		n.add("c", "")
		n.want("4 <nil>", sometime, answering)
	})
	onLAN(t, "in a watch without a server", func(t *testing.T, n *lan) {
		n.a.off = true
		o := n.operator()
		before := status(t.Context(), o)
		synctest.Wait()
		n.c.off = true
		if after := status(t.Context(), o); before != "[b c] <nil>" || after != "[b -c] <nil>" {
			t.Errorf("it shows %s, and then %s", before, after)
		}
	})
}

func TestBadHintsCostOnlyTime(t *testing.T) {
	for name, text := range map[string]string{
		"torn": `[{"address":"192.0.2.1:64`, "other JSON": `{"a":1}`, "empty hints": `[{},null]`,
		"false": `[{"address":"192.0.2.3:6440","name":"b","server":true},{"address":"192.0.2.99:6440","name":"ghost"},
			{"address":"192.0.2.2:6440","name":"a","silent":"2999-01-01T00:00:00Z"}]`,
	} {
		onLAN(t, name, func(t *testing.T, n *lan) {
			for result, command := range map[string]func(context.Context, *Operator) string{
				"a at 192.0.2.1": server, "b at 192.0.2.2": one((*Operator).Reach, "b"), "[a b c]": status,
			} {
				err := errors.Join(os.MkdirAll(filepath.Dir(n.hints), 0o755),
					os.WriteFile(n.hints, []byte(text), 0o600))
				if n.want(result, briefly, command); err != nil {
					t.Fatal(err)
				}
			}
		})
	}
	onLAN(t, "unwritable", func(_ *testing.T, n *lan) {
		n.hints = filepath.Join(os.DevNull, "hints")
		n.want("[a b c]", soon, status)
	})
}

func FuzzParseHints(f *testing.F) {
	f.Add([]byte(`[{"address":"192.0.2.1:6440","name":"a"},{"address":"224.0.0.251:6440"},{}]`))
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, h := range parseHints(text) {
			if addr := h.Addr.Addr(); !addr.IsValid() || addr.IsMulticast() {
				t.Errorf("a search would greet %s", h.Addr)
			}
		}
	})
}
