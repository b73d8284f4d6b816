//go:build linux

package firstboot

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// stubborn is a service manager that stops nothing, and reboots only when asked for the third time.
type stubborn struct {
	host.Services
	asked chan struct{}
}

func (stubborn) Stop(context.Context, string) error { return errors.New("no answer") }

func (s stubborn) Reboot(context.Context) error {
	if s.asked <- struct{}{}; len(s.asked) < 3 {
		return errors.New("no answer")
	}
	return nil
}

func TestRebootIsAskedForUntilItIsTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, services := testNode(t, new(time.Now())), stubborn{asked: make(chan struct{}, 100)}
		n.Services = services
		ctx, hangUp := context.WithCancel(t.Context())
		n.rebootSoon(ctx)
		hangUp()
		if time.Sleep(time.Hour); len(services.asked) != 3 {
			t.Errorf("it asked %d times, want 3", len(services.asked))
		}
	})
}

func TestRevocationThatWasNotWrittenIsWrittenLater(t *testing.T) {
	n := testNode(t, new(time.Now()))
	obstacle := n.path(paths.Known)
	if err := os.MkdirAll(filepath.Join(obstacle, "in the way"), 0o755); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if err := n.revoke("former"); err == nil || len(n.trusted().RevokedOperators) != 1 {
			t.Fatalf("with a card that takes no write: %v, and %q are revoked", err, n.trusted().RevokedOperators)
		}
	}
	if err := errors.Join(os.RemoveAll(obstacle), n.revoke("former")); err != nil || !strings.Contains(n.read(paths.Known), "former") {
		t.Errorf("got %v, and the card has %q", err, n.read(paths.Known))
	}
}

func TestTokenStaysUnderAK3sThatHasNotStopped(t *testing.T) {
	n := testNode(t, new(time.Now()))
	n.Services, n.image = stubborn{}, n.cred
	if err := n.k3s.Tokens().Save(k3s.Tokens{Token: "old"}); err != nil {
		t.Fatal(err)
	}
	if err := n.replaceToken(t.Context(), "new"); err == nil || n.password() != "old" {
		t.Errorf("got %v, and the token %q", err, n.password())
	}
}
