package operator

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// A serverKind is how a server in a test answers.
type serverKind int

const (
	older   serverKind = iota // has no lock
	stale                     // has no lock, and says that it serves though its k3s is dead
	grants                    // gives the lock
	refuses                   // does not
	fails                     // cannot decide
	starts                    // does not serve
	stopped                   // says that its k3s is stopped
)

// serversOf starts servers named a, b and so on, on loopback, and looks at them.
func serversOf(t *testing.T, kinds ...serverKind) (*Operator, cluster) {
	key := must(trust.NewClusterKey())
	image := must(key.ImageCredential(config.RoleInit, 1))
	identity := must(image.NewIdentity())
	o := &Operator{Network: protocol.Sockets{}, Credential: must(key.OperatorCredential())}
	o.Project = &project.Project{Config: &config.Config{Servers: len(kinds)}}
	c := cluster{id: identity.ID()}
	for i, kind := range kinds {
		name, own := string(rune('a'+i)), must(trust.NewKey())
		cred := must(image.Adopt(own, must(identity.SignNode(own.Public(), name, config.RoleServer))))
		s := &protocol.Server{Credential: func() *trust.Credential { return cred }}
		answerWith(s, protocol.SayHello, protocol.Hello{Serving: kind < starts}, false)
		answerWith(s, protocol.ListMembers, nil, kind == stale)
		if kind == stopped {
			problem := protocol.NewProblem(&reason.Blocked{Code: reason.K3sStopped})
			answerWith(s, protocol.GetStatus, protocol.Status{Reason: &problem}, false)
		}
		if kind >= grants {
			answer := protocol.StopAnswer{Granted: kind == grants, Refusal: "it says no", Next: "wait"}
			answerWith(s, protocol.LockStop, answer, kind == fails)
		}
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		go func() { _ = s.Serve(t.Context(), listener) }()
		addr := listener.Addr().(*net.TCPAddr).AddrPort()
		c.peers = append(c.peers, must(protocol.Greet(t.Context(), protocol.Sockets{}, o.Credential, addr)))
		c.members = append(c.members, protocol.Member{Name: name, Role: config.RoleServer, Ready: true, Voter: true})
	}
	return o, c
}

func answerWith[Request, Response any](s *protocol.Server, e protocol.Endpoint[Request, Response],
	resp Response, fail bool,
) {
	e.Handle(s, func(context.Context, trust.Holder, Request) (Response, error) {
		if fail {
			return resp, errors.New("its API is down")
		}
		return resp, nil
	})
}

func TestWhoDecidesAStop(t *testing.T) {
	const noAnswer = "no server says whether etcd can do without a"
	for name, tc := range map[string]struct {
		servers       []serverKind
		force, locked bool
		refusal       string
	}{
		"a server":                       {servers: []serverKind{grants, grants, grants}, locked: true},
		"the first that can":             {servers: []serverKind{fails, older, grants}, locked: true},
		"a refusal stands":               {servers: []serverKind{refuses, grants, grants}, refusal: "it says no"},
		"one that does not serve itself": {servers: []serverKind{starts, refuses, refuses}, refusal: "it says no"},
		"no answer":                      {servers: []serverKind{fails, older, older}, refusal: noAnswer},
		"no server is up":                {servers: []serverKind{starts, starts, starts}, refusal: noAnswer},
		"no answer, by force":            {servers: []serverKind{fails, fails, fails}, force: true},
		"the only server":                {servers: []serverKind{starts}},
		"a k3s that is stopped":          {servers: []serverKind{stopped, starts, starts}},
		"first release":                  {servers: []serverKind{older, older, older}},
		"first release, alone":           {servers: []serverKind{older}},
		"first release, one down":        {servers: []serverKind{older, older, starts}, refusal: "as c is down"},
		"first release, one dead":        {servers: []serverKind{older, older, stale}, refusal: "as c is down"},
		"first release, two":             {servers: []serverKind{older, older}, refusal: "two voters"},
		"first release, two by force":    {servers: []serverKind{older, older}, force: true},
	} {
		o, c := serversOf(t, tc.servers...)
		var lookErr error
		if len(c.serving()) == 0 {
			c.members, lookErr = nil, errors.New("no server is up")
		}
		locked, err := o.decideStop(t.Context(), c, lookErr, c.peers[0], protocol.Stop{Force: tc.force})
		switch {
		case locked != tc.locked || (err == nil) != (tc.refusal == ""):
			t.Errorf("%s: locked is %t, with %v", name, locked, err)
		case err == nil:
		case !strings.Contains(err.Error(), tc.refusal), !strings.Contains(hint.Next(err), "; or add --force"):
			t.Errorf("%s: got %q, and then %q", name, err, hint.Next(err))
		}
	}
}
