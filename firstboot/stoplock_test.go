//go:build linux

package firstboot

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/admit"
	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func sure[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// restartCounter is a service manager that only counts.
type restartCounter struct {
	host.Services
	count int
}

func (r *restartCounter) Stop(context.Context, string) error   { r.count++; return nil }
func (r *restartCounter) Launch(context.Context, string) error { r.count++; return nil }

func serverCredential(key trust.Key) (card, server *trust.Credential) {
	card = sure(sure(trust.NewClusterKey()).ImageCredential(config.RoleInit, 1))
	return card, sure(card.Adopt(key, sure(sure(card.NewIdentity()).SignNode(key.Public(), "a", config.RoleServer))))
}

// servingNode is one of three servers. Its API has passed the last probe, and has failed since.
func servingNode(t *testing.T, now *time.Time) (*node, *restartCounter) {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusInternalServerError)
	}))
	t.Cleanup(api.Close)
	n, services := testNode(t, now), &restartCounter{}
	sure(atomicfile.Write(n.k3s.AdminKubeconfig(), fmt.Appendf(nil, "{current-context: c, "+
		"contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", api.URL), 0o600))
	n.image, n.cred = serverCredential(sure(n.store.Key()))
	n.Services, n.name, n.member.Chain, n.member.Settings.Servers = services, "a", string(n.cred.Chain()), 3
	n.health.client = sure(kube.Open(n.k3s.AdminKubeconfig(), n.HTTP))
	n.health.desk, n.health.probed, n.health.watched = &admit.Server{Client: n.health.client, Now: n.Now}, time.Now(), true
	if err := n.k3s.Tokens().Save(k3s.Tokens{Token: "old"}); err != nil {
		t.Fatal(err)
	}
	n.publish()
	return n, services
}

func (n *node) warnsOf(code reason.Code) bool { return reason.Is(errors.Join(n.warnings()...), code) }

func TestABlockedServerDoesNotServe(t *testing.T) {
	n, services := servingNode(t, new(time.Now()))
	n.reporter = &report.Reporter{Root: n.Root, Log: n.Log, Notify: func(string) {}}
	defer n.reporter.Close()
	defer func(all []step) { steps = all }(steps)
	steps = []step{{name: "settings", run: func(*node, context.Context) error { return errors.New("the card fails") }}}
	if _, err := n.viewDesk(); err != nil {
		t.Fatal(err)
	}
	_ = n.pass(t.Context())
	if _, err := n.viewDesk(); err == nil {
		t.Error("it serves after a pass that did not come as far as k3s")
	}
	if err := n.rotateToken(t.Context()); err == nil || services.count > 0 {
		t.Errorf("a rotation gives %v, and stops a k3s that no step would start %d times", err, services.count)
	}
}

func TestServingEndsWhileTheStepsAreHeldUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		v := view{desk: &admit.Server{}, probed: time.Now()}
		before := v.serving()
		if time.Sleep(time.Minute); !before || v.serving() {
			t.Errorf("serving is %t after the probe, and %t a minute later", before, v.serving())
		}
	})
}

func TestRenewalWaitsForTheLock(t *testing.T) {
	now := time.Now()
	n, services := servingNode(t, &now)
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{NotAfter: now.Add(20 * 24 * time.Hour)}
	der := sure(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	sure(atomicfile.Write(n.k3s.Authority("client-admin.crt"), text, 0o600))

	if err := n.renew(t.Context()); err != nil || services.count > 0 || !n.warnsOf(reason.RenewalWaiting) {
		t.Errorf("with no answer: %v, %d restarts, and the warnings %v", err, services.count, n.warnings())
	}
	now, n.member.Settings.Servers = now.Add(renewRetry), 1
	if _ = n.renew(t.Context()); services.count != 1 || n.warnsOf(reason.RenewalWaiting) {
		t.Errorf("as the only server: %d restarts, and the warnings %v", services.count, n.warnings())
	}
}

func TestAVoterThatIsNotJoinedNeedsTheLockForANewToken(t *testing.T) {
	n, services := servingNode(t, new(time.Now()))
	n.progress = progress{state: protocol.StateBlocked, err: errors.New("the data disk is full")}
	err := n.takeToken(t.Context(), protocol.CheckInResponse{Trust: protocol.Trust{Token: "new", Rotations: 1}})
	if err != nil || services.count > 0 || n.password() != "old" || !n.warnsOf(reason.TokenBehind) {
		t.Errorf("got %v, %d stops, the token %q and the warnings %v", err, services.count, n.password(), n.warnings())
	}
}

func TestAFailedDownloadIsNotHiddenByTheNext(t *testing.T) {
	_, cred := serverCredential(sure(trust.NewKey()))
	good := revision.Sum([]byte("good"))
	s := &protocol.Server{Credential: func() *trust.Credential { return cred }}
	protocol.FetchFile.Handle(s, func(_ context.Context, _ caller, f protocol.File, w io.Writer) error {
		if f.Digest != good {
			return errors.New("input/output error")
		}
		_, err := io.WriteString(w, "good")
		return err
	})
	listener := sure(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = s.Serve(t.Context(), listener) }()
	servers := []protocol.Peer{{Addr: listener.Addr().(*net.TCPAddr).AddrPort(), Holder: cred.Holder}}
	store := revision.Store(t.TempDir())
	err := fetch(t.Context(), cred, servers, store, []revision.Digest{revision.Sum(nil), good})
	if err == nil || !strings.Contains(err.Error(), "input/output error") {
		t.Errorf("got %v", err)
	}
	err = fetch(t.Context(), cred, servers, store, []revision.Digest{good})
	if err != nil || len(store.Lacks(good)) > 0 {
		t.Errorf("the good file alone: %v", err)
	}
}
