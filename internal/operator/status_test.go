package operator

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestReportMatchesMachinesToMembers(t *testing.T) {
	var f findings
	var statuses []protocol.Status
	add := func(name, address string, kind trust.Kind, cluster string, state protocol.State) {
		addr := netip.AddrPortFrom(netip.MustParseAddr(address), protocol.Port)
		p := protocol.Peer{Addr: addr, Holder: trust.Holder{Kind: kind}}
		p.Hello.Name, p.Hello.ClusterID = name, cluster
		if kind == trust.KindNode {
			p.Holder.ClusterID = cluster
		}
		f.peers, statuses = append(f.peers, p), append(statuses, protocol.Status{Name: name, State: state})
	}
	add("moved", "192.0.2.4", trust.KindNode, "ours", protocol.StateJoined)
	add("nameless", "192.0.2.2", trust.KindImage, "ours", protocol.StateBlocked)
	add("wiped", "192.0.2.3", trust.KindImage, "", protocol.StateJoined)
	add("off", "192.0.2.8", trust.KindNode, "theirs", protocol.StateJoined)
	add("other", "192.0.2.9", trust.KindNode, "theirs", protocol.StateJoined)
	members := []protocol.Member{
		{Name: "moved", Address: "192.0.2.1", Cordoned: true}, {Name: "diskless", Address: "192.0.2.2"},
		{Name: "wiped", Address: "192.0.2.3"}, {Name: "off", Address: "192.0.2.4", Ready: true},
	}

	for _, fresh := range []bool{true, false} {
		f.rosters = rosters{"ours": {members, fresh}}
		r := f.report(statuses, "ours")
		want := []protocol.Member{{Name: "off", Address: "192.0.2.4", Ready: fresh}, members[2]}
		if !slices.Equal(r.Silent, want) || r.Joined != 1 || r.NoRoster == fresh ||
			(r.Machines[0].Node != nil) != fresh || r.Machines[3].Node != nil {
			t.Errorf("with a roster that is fresh=%t: %#v", fresh, r)
		}
	}
	if joined := f.report(statuses, "").Joined; joined != 2 {
		t.Errorf("of two clusters with 1 and 2 machines, %d count as joined", joined)
	}
}

func TestReportTakesTheAddonsFromTheServerThatWorksOnThem(t *testing.T) {
	var f findings
	var statuses []protocol.Status
	add := func(name string, role config.Role, cluster string) {
		holder := trust.Holder{Kind: trust.KindNode, Name: name, Role: role, ClusterID: cluster}
		f.peers = append(f.peers, protocol.Peer{Holder: holder})
		statuses = append(statuses, protocol.Status{State: protocol.StateJoined,
			Addons: []protocol.Addon{{Name: "as " + name + " says", Server: "b"}}})
	}
	add("a", config.RoleServer, "ours")
	add("b", config.RoleServer, "ours")
	add("c", config.RoleServer, "ours")
	add("b", config.RoleAgent, "ours")
	add("d", config.RoleServer, "theirs")
	statuses[3].Addons[0].Name = "as an agent says"
	for pinned, want := range map[string]string{"": "as b says", "theirs": "as d says"} {
		if got := f.report(statuses, pinned).Addons; len(got) != 1 || got[0].Name != want {
			t.Errorf("with %q pinned: %v", pinned, got)
		}
	}
}
