//go:build linux

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestClusterRevokesImagesAndKeepsMembers(t *testing.T) {
	s := newScene(t, "")
	server, member, stolen := startServer(s), s.Native("member", config.RoleAgent), s.Native("stolen", config.RoleAuto)
	member.Start("-speed", "3")
	cluster := s.AwaitJoined(member.Addr).ClusterID

	if _, err := s.CLI("revoke", "1"); err == nil || !strings.Contains(err.Error(), "nothing was changed") {
		t.Errorf("revoke with nobody to ask: %v", err)
	}
	for range 2 {
		_, err := s.CLI("revoke", "1", "--yes")
		s.Must(err)
	}
	p, err := project.Open(s.Config)
	s.Must(err)
	if p.Lock.Generation != 2 || p.Lock.ClusterID != cluster {
		t.Errorf("the lock has generation %d and cluster %q", p.Lock.Generation, p.Lock.ClusterID)
	}

	server.PowerCut()
	server.Start()
	s.AwaitJoined(server.Addr)
	tokens := bootstrapTokens(s)
	stolen.Start()
	s.AwaitBlocked(stolen.Addr, reason.Revoked)
	if now := bootstrapTokens(s); now != tokens {
		t.Errorf("the tokens were %q, and are %q", tokens, now)
	}

	s.MustKubectl("delete", "node", "member")
	awaitLog(s, member, `enrolling again[\s\S]*joined as agent`)

	stolen.PowerCut()
	stolen.Wipe()
	stolen.Start()
	s.AwaitReady("stolen")
}

// recorder keeps what a client has sent.
type recorder struct {
	net.Conn
	sent *bytes.Buffer
}

func (r recorder) Write(p []byte) (int, error) {
	r.sent.Write(p)
	return r.Conn.Write(p)
}

func TestClusterGivesImpostorsNothing(t *testing.T) {
	s := newScene(t, "")
	server, agent := startServer(s), s.Native("agent", config.RoleAgent)
	agent.Start()
	cluster, card := s.AwaitJoined(agent.Addr).ClusterID, imageCredential(s, config.RoleAgent)
	key, err := trust.ParseKey([]byte(readFile(t, agent.Path(paths.NodeDir+"/node.key"))))
	s.Must(err)
	member, err := card.Adopt(key, []byte(fromJSON[state.Member](t, agent.Path(memberFile)).Chain))
	s.Must(err)
	csr, err := key.Request(cluster)
	s.Must(err)

	var sent bytes.Buffer
	answer, err := post(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := agent.DialContext(ctx, network, address)
		return recorder{conn, &sent}, err
	}, card, server.Addr, "/v1/enrol", toJSON(t, enrolment(s, "honest", config.RoleAgent, cluster)))
	s.Must(err)
	wantContains(t, "the answer to an honest image", answer, `"token":"K10`)
	tokens, uid := bootstrapTokens(s), nodeUID(s, "agent")

	for _, c := range []struct {
		what    string
		cred    *trust.Credential
		request protocol.Enrolment
		want    string
	}{
		{"an agent's image asks to serve", card, enrolment(s, "new", config.RoleServer, cluster), "for agents only"},
		{"an agent's image asks for any role", card, enrolment(s, "new", config.RoleAuto, cluster), "for agents only"},
		{"an image asks for a member's name", card, enrolment(s, "agent", config.RoleAgent, cluster),
			string(reason.NameTaken)},
		{"an image passes on a request to another cluster", card, enrolment(s, "new", config.RoleAgent, "another"),
			"made for another cluster"},
		{"an agent's key asks to serve, with an auto image", imageCredential(s, config.RoleAuto),
			protocol.Enrolment{Name: "agent", Role: config.RoleServer, CSR: csr}, string(reason.NeedsApproval)},
		{"an agent asks to serve", member, protocol.Enrolment{Name: "agent", Role: config.RoleServer, CSR: csr},
			"for agents only"},
		{
			"an agent asks for the server's name", member,
			protocol.Enrolment{Name: "server", Role: config.RoleAgent, CSR: csr}, "only as itself",
		},
	} {
		answer, err := post(agent.DialContext, c.cred, server.Addr, "/v1/enrol", toJSON(t, c.request))
		s.Must(err)
		wantContains(t, "the answer when "+c.what, answer, c.want)
	}
	for _, path := range []string{
		"/v1/approve", "/v1/revoke", "/v1/claim", "/v1/found", "/v1/park", "/v1/reboot", "/v1/upgrade",
	} {
		answer, err := post(agent.DialContext, member, server.Addr, path, "{}")
		s.Must(err)
		wantContains(t, "the answer to an agent that poses as the operator", answer, "may not call "+path)
	}

	answer, err = post(agent.DialContext, member, server.Addr, "/v1/removal/finish", `{"name": "honest"}`)
	s.Must(err)
	wantContains(t, "the answer to an agent that removes another", answer, "only itself")

	conn, err := agent.DialContext(t.Context(), "tcp", fmt.Sprintf("%s:%d", server.Addr, protocol.Port))
	s.Must(err)
	defer conn.Close()
	s.Must(conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = conn.Write(bytes.Clone(sent.Bytes()))
	s.Must(err)
	_, _ = io.Copy(io.Discard, conn) // until the server has hung up on the replay

	if now := bootstrapTokens(s); now != tokens {
		t.Errorf("the tokens were %q, and are %q", tokens, now)
	}
	s.AwaitReady("agent")
	if nodeUID(s, "agent") != uid || strings.Contains(agent.Process.Log(), "enrolling again") {
		t.Error("the agent was disturbed")
	}
}
