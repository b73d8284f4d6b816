//go:build linux

package uplink

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/nodetest"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
)

func TestWhenTheTailnetCanCarryTheCluster(t *testing.T) {
	type status = tailnet.Status
	const running, starting, login = tailnet.Running, tailnet.Starting, tailnet.NeedsLogin
	online, expired := tailnet.Machine{Online: true}, tailnet.Machine{KeyExpiry: time.Now().Add(-time.Hour)}
	unreachable, refused := reason.TailscaleUnreachable, reason.TailscaleKeyRefused
	unauthorised := []string{"… was: register request: http 401: no"}
	for name, tc := range map[string]struct {
		status
		enrolled bool
		want     reason.Code
	}{
		"a newcomer who sees others":  {status{BackendState: running, Self: online}, false, ""},
		"a newcomer who may not":      {status{BackendState: running}, false, unreachable},
		"a newcomer with no relay":    {status{BackendState: starting, Self: online}, false, unreachable},
		"a member with no control":    {status{BackendState: running}, true, ""},
		"a member that cannot log in": {status{BackendState: login, HaveNodeKey: true}, true, unreachable},
		"no approval": {status{BackendState: tailnet.NeedsMachineAuth}, false,
			reason.TailscaleApproval},
		"a login page":        {status{BackendState: login, AuthURL: "https://example.com/a"}, false, refused},
		"a refusal by status": {status{BackendState: login, Health: unauthorised}, false, refused},
		"a past expiry":       {status{BackendState: login, Self: expired}, true, reason.TailscaleExpired},
	} {
		own := newUplink(nodetest.New(t), true).Tailnet
		own.login.key = "key"
		if err := own.check(tc.status, tc.enrolled); (err != nil || tc.want != "") && !reason.Is(err, tc.want) {
			t.Errorf("%s: %v, want %q", name, err, tc.want)
		}
	}
}

func TestTheAuthKeyIsTriedSparinglyAndNeverShown(t *testing.T) {
	m, logins := nodetest.New(t), 0
	m.Run = func(_ context.Context, _ string, args ...string) ([]byte, error) {
		logins++
		if strings.Contains(strings.Join(args, " "), "SECRET") {
			t.Errorf("the key is among the arguments %q", args)
		}
		return nil, errors.New("exit status 1: backend error: " + m.Read(paths.TailscaleKey) + " has expired")
	}
	own := newUplink(m, true).Tailnet
	for _, step := range []struct {
		key    string
		after  time.Duration
		logins int
	}{{"old-SECRET", 0, 1}, {"old-SECRET", time.Second, 1}, {"new-SECRET", 0, 2}, {"new-SECRET", loginEvery, 3}} {
		m.Put(paths.TailscaleKey, step.key)
		m.Time = m.Time.Add(step.after)
		own.logIn(t.Context())
		err := own.check(tailnet.Status{BackendState: tailnet.NeedsLogin}, true)
		if logins != step.logins || !reason.Is(err, reason.TailscaleKeyRefused) ||
			!strings.Contains(err.Error(), `"(the key) has expired"`) {
			t.Errorf("%+v: %d logins, and %v", step, logins, err)
		}
	}
}

func TestTheLANNeverStandsInForTheTailnet(t *testing.T) {
	m := nodetest.New(t)
	m.Enrol(config.RoleServer,
		state.Member{Address: netip.MustParseAddr("100.64.0.1"), Settings: protocol.Settings{Servers: 3}})
	u := newUplink(m, true)
	u.link.Addr = netip.MustParsePrefix("192.0.2.10/24")
	if u.CheckAddress(t.Context()) == nil {
		t.Error("k3s may use the LAN's address")
	}
	u.link.Addr = netip.MustParsePrefix("100.64.0.9/32")
	err := u.KeepAddress(t.Context())
	if !reason.Is(err, reason.AddressChanged) || !strings.Contains(err.Error(), "tailnet") {
		t.Errorf("a server with a new tailnet address: %v", err)
	}
}
