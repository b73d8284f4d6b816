package operator

import (
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func memberOf(cluster string, role config.Role) (p protocol.Peer) {
	p.Holder = trust.Holder{Kind: trust.KindNode, Role: role, ClusterID: cluster}
	p.Hello.Role, p.Hello.ClusterID, p.Hello.Ready, p.Hello.Serving = role, cluster, true, role == config.RoleServer
	return p
}

func imageOf(cluster string, ready bool) (p protocol.Peer) {
	p.Holder = trust.Holder{Kind: trust.KindImage, Role: config.RoleAuto}
	p.Hello.Role, p.Hello.ClusterID, p.Hello.Ready = config.RoleAuto, cluster, ready
	return p
}

func TestStatusOffersFoundOnlyWhereNoDiskHasTheCluster(t *testing.T) {
	type machine struct {
		protocol.Peer
		code reason.Code
	}
	server := func(code reason.Code) machine { return machine{memberOf("ours", config.RoleServer), code} }
	agent := machine{memberOf("ours", config.RoleAgent), reason.NoServer}
	blank := machine{imageOf("ours", true), reason.NoServer}
	for name, tc := range map[string]struct {
		servers  int
		machines []machine
		offers   bool
	}{
		"the server is off":         {1, []machine{agent}, false},
		"two of three are off":      {3, []machine{server(reason.NoQuorum), agent, blank}, false},
		"the server's disk is full": {1, []machine{server(reason.DataDiskFull), blank}, false},
		"the server's disk is unplugged": {1,
			[]machine{{imageOf("ours", false), reason.DataDiskMissing}, blank}, false},
		"one of three has lost its data":  {3, []machine{server(reason.DatastoreLost), agent}, false},
		"the only one has lost its data":  {1, []machine{server(reason.DatastoreLost), agent}, true},
		"all is blank":                    {3, []machine{blank, blank}, true},
		"all is blank, and one lacks SSD": {1, []machine{blank, {imageOf("ours", false), reason.DataOnSD}}, true},
	} {
		var peers []protocol.Peer
		entries := make([]Entry, len(tc.machines))
		for i, m := range tc.machines {
			// As a node of the first release says it.
			peers = append(peers, m.Peer)
			entries[i].Reason = &protocol.Problem{Code: m.code, Next: "Run `prole-image found NODE`."}
		}
		advise(entries, peers, "ours", tc.servers)
		var all string
		for _, e := range entries {
			all += e.Reason.Next + "\n"
		}
		if strings.Contains(all, "prole-image found") != tc.offers {
			t.Errorf("when %s, status says:\n%s", name, all)
		}
	}
}

// The name of the machine that has the reason takes the place of NODE.
func TestAHealthyServersWarningDoesNotNameIt(t *testing.T) {
	for _, code := range []reason.Code{reason.SlotsEmpty, reason.TwoClusters} {
		if next := code.Reason().Next; strings.Contains(next, " NODE") {
			t.Errorf("%s: %s", code, next)
		}
	}
}

func TestOnlyAClusterThatIsAloneIsPinnedOrUsed(t *testing.T) {
	ours, agent := memberOf("ours", config.RoleServer), memberOf("ours", config.RoleAgent)
	other := memberOf("other", config.RoleServer)
	heir := memberOf("heir", config.RoleServer)
	heir.Holder.Replaces = "older ours"
	for name, tc := range map[string]struct {
		peers             []protocol.Peer
		pinned, pins, use string
	}{
		"alone":                      {[]protocol.Peer{imageOf("", true), agent, ours}, "", "ours", "ours"},
		"only images":                {[]protocol.Peer{imageOf("claimed", true)}, "", "", ""},
		"two":                        {[]protocol.Peer{other, ours}, "", "", ""},
		"two, and our server is off": {[]protocol.Peer{other, agent}, "", "", ""},
		"two, pinned":                {[]protocol.Peer{other, ours}, "ours", "", "ours"},
		"ours is off":                {[]protocol.Peer{other}, "ours", "", ""},
		"ours has been given up":     {[]protocol.Peer{ours, heir}, "ours", "heir", "heir"},
	} {
		o := Operator{Lock: &lock.Lock{ClusterID: tc.pinned}}
		server, err := o.serverAmong(tc.peers)
		pins := clusterToPin(tc.peers, tc.pinned)
		if pins != tc.pins || server.Holder.ClusterID != tc.use || (err == nil) != (tc.use != "") {
			t.Errorf("%s: pins %q, and uses %q (%v)", name, pins, server.Holder.ClusterID, err)
		}
	}
}
