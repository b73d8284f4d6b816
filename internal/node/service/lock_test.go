//go:build linux

package service

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestANewAddressRestartsAServerOnlyUnderTheLock(t *testing.T) {
	k := serving(t)
	k.changeConfig()
	if err := k.Unit.Start(t.Context(), false); err != nil || k.restarts() > 0 || !k.warnsOf(reason.RestartWaiting) {
		t.Errorf("with no answer: %v, %d restarts, and the warnings %v", err, k.restarts(), k.Warnings())
	}
	err := os.RemoveAll(k.m.Path(k3s.DefaultDataDir + "/server/db/etcd"))
	err = errors.Join(err, k.Unit.Start(t.Context(), false), k.Unit.Start(t.Context(), false))
	if err != nil || k.restarts() != 1 || k.warnsOf(reason.RestartWaiting) {
		t.Errorf("before its move into etcd: %v, %d restarts, and the warnings %v", err, k.restarts(), k.Warnings())
	}
}

func TestAConfigThatChangedWhileK3sWasNotWatched(t *testing.T) {
	for name, c := range map[string]struct {
		watched, onTrial, undone bool
		restarts                 int
	}{
		"the first pass": {},
		"a dead etcd":    {watched: true, restarts: 1},
		"a trial":        {onTrial: true, restarts: 1},
		"an undoing":     {undone: true, restarts: 1},
	} {
		k := serving(t)
		k.changeConfig()
		k.API.Disconnect()
		k.API.watched = c.watched
		k.Unit.TrialEnded(c.undone)
		if err := k.Unit.Start(t.Context(), c.onTrial); err != nil || k.restarts() != c.restarts {
			t.Errorf("%s: %d restarts (%v)", name, k.restarts(), err)
		}
	}
}

func TestAHungServerWhoseEtcdVotesIsRestartedOnlyUnderTheLock(t *testing.T) {
	k := serving(t)
	k.API.Disconnect()
	k.Health.wasHealthy, k.Health.failingSince = true, k.m.Time.Add(-HungAfter)
	k.m.Put(paths.K3sBinary, "k3s version v1.36.4+k3s1")
	k.m.Put(walFile, "")
	k.State.Manifest.Peers = []string{k.m.Server("b", func(s *protocol.Server) {
		protocol.LockStop.Handle(s, func(context.Context, trust.Holder, protocol.Stop) (protocol.StopAnswer, error) {
			return protocol.StopAnswer{Refusal: "c is down"}, nil
		})
	})}
	repair := func(etcd string) error {
		k.etcd = etcd
		return k.Health.Repair(t.Context(), errors.New("the API does not answer"), func() error { return nil })
	}
	if err := repair("ABc"); k.restarts() > 0 || !strings.Contains(err.Error(), "c is down") {
		t.Errorf("while its etcd votes: %v, and %d restarts", err, k.restarts())
	}
	if err := repair(""); k.restarts() != 1 {
		t.Errorf("once its etcd is dead: %v, and %d restarts", err, k.restarts())
	}
}

func TestRenewalWaitsForTheLock(t *testing.T) {
	k, key := serving(t), ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{NotAfter: k.m.Time.Add(20 * 24 * time.Hour)}
	der := nodetest.Must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	nodetest.Must(atomicfile.Write(k.Files.Authority("client-admin.crt"), certificate, 0o600))

	err := k.Health.RenewCertificates(t.Context())
	if err != nil || k.restarts() > 0 || !k.warnsOf(reason.RenewalWaiting) {
		t.Errorf("with no answer: %v, %d restarts, and the warnings %v", err, k.restarts(), k.Warnings())
	}
	k.m.Time = k.m.Time.Add(renewRetry)
	err = k.State.Amend(func(m *state.Member) { m.Settings.Servers = 1 })
	_ = k.Health.RenewCertificates(t.Context())
	if err != nil || k.restarts() != 1 || k.warnsOf(reason.RenewalWaiting) {
		t.Errorf("as the only server: %v, %d restarts, and the warnings %v", err, k.restarts(), k.Warnings())
	}
}

func TestAVoterThatIsNotJoinedNeedsTheLockForANewToken(t *testing.T) {
	k := serving(t)
	k.Loop.Conclude("disk health", errors.New("the data disk is full"))
	err := k.Token.Take(t.Context(), protocol.CheckInResponse{Trust: protocol.Trust{Token: "new", Rotations: 1}}, false)
	if got := k.Files.Tokens().Password(); err != nil || k.restarts() > 0 || got != "old" ||
		!k.warnsOf(reason.TokenBehind) {
		t.Errorf("got %v, %d stops, the token %q and the warnings %v", err, k.restarts(), got, k.Warnings())
	}
}

func TestOnlyADeadEtcdTakesANewTokenWithNoLock(t *testing.T) {
	k := serving(t)
	k.ForgetCluster()
	if err := k.Token.mayRestart(t.Context(), false); err != nil {
		t.Errorf("with etcd dead: %v", err)
	}
	k.etcd = "ABC"
	if k.Token.mayRestart(t.Context(), false) == nil {
		t.Error("a working etcd is taken for dead")
	}
}

func TestACommandOnTheMachineAsksTheRule(t *testing.T) {
	for _, c := range []struct {
		etcd     string
		enrolled bool
		want     string
	}{
		{"A", false, ""}, {"ABC", false, ""}, {"AB", false, "two voters"}, {"aBC", false, "as a is down"},
		{"A", true, ""}, {"ABC", true, "no server says"}, {"", true, ""},
	} {
		k := serving(t)
		k.m.Put(walFile, "")
		k.etcd = c.etcd
		lock := k.Lock
		if !c.enrolled {
			lock = nil
		}
		err := MayStopByHand(t.Context(), k.Files.Etcd(), lock, "a move")
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
		if err != nil && !strings.Contains(hint.Next(err), "systemctl stop k3s") {
			t.Errorf("%+v: the next step is %q", c, hint.Next(err))
		}
	}
}

func TestAServerThatGetsNoLockReleasesNone(t *testing.T) {
	k := serving(t)
	k.Lock.released = true
	if err := k.Lock.Take(t.Context(), "a new config"); err == nil || !k.Lock.released {
		t.Errorf("after %v it takes the lock for its own", err)
	}
}
