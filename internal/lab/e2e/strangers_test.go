//go:build linux

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func imageCredential(s *scenario.Scene, role config.Role) *trust.Credential {
	p, err := project.Open(s.Config)
	s.Must(err)
	cred, err := p.Key.ImageCredential(role, p.Lock.Generation)
	s.Must(err)
	return cred
}

// credulous shows cred, and believes whoever is at the other end.
func credulous(cred *trust.Credential) *tls.Config {
	cfg := cred.TLSConfig(nil)
	cfg.VerifyConnection = nil
	return cfg
}

// enrolment is a request with a new node key.
func enrolment(s *scenario.Scene, name string, role config.Role, clusterID string) protocol.Enrolment {
	key, err := trust.NewKey()
	s.Must(err)
	csr, err := key.Request(clusterID)
	s.Must(err)
	return protocol.Enrolment{Name: name, Role: role, CSR: csr}
}

type dialer func(ctx context.Context, network, address string) (net.Conn, error)

// post calls a machine with none of the client's own checks, and returns the answer's body.
func post(dial dialer, cred *trust.Credential, to netip.Addr, path, request string) (string, error) {
	client := http.Client{Transport: &http.Transport{DialContext: dial, TLSClientConfig: credulous(cred)}}
	resp, err := client.Post(fmt.Sprintf("https://%s:%d%s", to, protocol.Port, path), "application/json",
		strings.NewReader(request))
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return string(body), err
}

func bootstrapTokens(s *scenario.Scene) string {
	return s.MustKubectl("-n", "kube-system", "get", "secrets",
		"--field-selector", "type=bootstrap.kubernetes.io/token", "-o", "name")
}

func TestJoinRefusesAnotherKey(t *testing.T) {
	s := newScene(t, "")
	server := startServer(s)

	// The stranger is even told where the server is.
	other := scenario.On(t, s.Lab, s.LAN, fmt.Sprintf("peers: [%s]", server.Addr))
	stranger := other.Native("stranger", config.RoleAgent)
	stranger.Start(fast...)
	other.AwaitBlocked(stranger.Addr, reason.NoServer)
	if _, err := os.Stat(stranger.Path("/etc/rancher/k3s/prole-token")); err == nil {
		t.Error("the stranger has a token")
	}

	// That was the stranger's own distrust. The server must refuse one that has none.
	request := enrolment(s, "asker", config.RoleAgent, s.AwaitJoined(server.Addr).ClusterID)
	enrol := func(cred *trust.Credential) (string, error) {
		return post(stranger.DialContext, cred, server.Addr, "/v1/enrol", toJSON(t, request))
	}
	if body, err := enrol(imageCredential(other, config.RoleAgent)); err == nil {
		t.Errorf("another key's credential was answered: %s", body)
	}
	if made := bootstrapTokens(s); made != "" {
		t.Errorf("the server made %s", made)
	}
	if body, err := enrol(imageCredential(s, config.RoleAgent)); !strings.Contains(body, `"token":"K10`) {
		t.Errorf("the same request with the right key got %q, %v", body, err)
	}
}

func TestJoinDespiteFalseAnswers(t *testing.T) {
	s := newScene(t, "")
	foreign := imageCredential(scenario.On(t, s.Lab, s.LAN, ""), config.RoleInit)

	// Both claim to be servers of this key, whose hint is public. One has a certificate; the other says nothing.
	var forged, stalled, learnt atomic.Int32
	for name, answer := range map[string]func(net.Conn){
		"forger": func(conn net.Conn) {
			secure := tls.Server(conn, credulous(foreign))
			if secure.Handshake() == nil || len(secure.ConnectionState().PeerCertificates) > 0 {
				learnt.Add(1)
			}
			forged.Add(1)
		},
		"staller": func(conn net.Conn) {
			stalled.Add(1)
			_, _ = io.Copy(io.Discard, conn)
		},
	} {
		var responder discovery.Responder
		var listener net.Listener
		s.Must(s.LAN.Host(name).Do(func() error {
			eth0, err := net.InterfaceByName("eth0")
			if err != nil {
				return err
			}
			listener, err = net.Listen("tcp", fmt.Sprint(":", protocol.Port))
			if err != nil {
				return err
			}
			ad := discovery.Advert{
				Name: "server", KeyFingerprint: imageCredential(s, config.RoleAgent).KeyFingerprint(), Server: true,
				Port: protocol.Port,
			}
			return responder.Update(ad, []net.Interface{*eth0})
		}))
		t.Cleanup(func() { responder.Close(); _ = listener.Close() })
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go func() { answer(conn); _ = conn.Close() }()
			}
		}()
	}

	agent, server := s.Native("agent", config.RoleAgent), s.Native("server", config.RoleInit)
	agent.Start()
	s.Await("the agent has followed both false answers", func() error {
		if forged.Load() == 0 || stalled.Load() == 0 {
			return fmt.Errorf("the forger had %d calls and the staller %d", forged.Load(), stalled.Load())
		}
		return nil
	})
	server.Start(fast...)
	if s.AwaitJoined(agent.Addr).ClusterID != s.AwaitJoined(server.Addr).ClusterID {
		t.Error("the agent is in another cluster")
	}
	if learnt.Load() > 0 {
		t.Error("a machine showed its certificate to the forger")
	}
}
