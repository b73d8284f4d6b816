//go:build linux

package firstboot

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/tailnet"
)

func tailnetNode(t *testing.T, now *time.Time) *node {
	n := testNode(t, now)
	n.manifest.Tailscale = &manifest.Tailscale{}
	return n
}

func TestWhenTheTailnetCanCarryTheCluster(t *testing.T) {
	type status = tailnet.Status
	now := time.Now()
	for name, tc := range map[string]struct {
		status
		member bool
		want   reason.Code
	}{
		"a newcomer who sees the others": {status{BackendState: tailnet.Running, Self: tailnet.Machine{Online: true}}, false, ""},
		"a newcomer who may not":         {status{BackendState: tailnet.Running}, false, reason.TailscaleUnreachable},
		"a newcomer with no relay":       {status{BackendState: tailnet.Starting, Self: tailnet.Machine{Online: true}}, false, reason.TailscaleUnreachable},
		"a member with no control":       {status{BackendState: tailnet.Running}, true, ""},
		"a member that cannot log in":    {status{BackendState: tailnet.NeedsLogin, HaveNodeKey: true}, true, reason.TailscaleUnreachable},
		"no approval":                    {status{BackendState: tailnet.NeedsMachineAuth}, false, reason.TailscaleApproval},
		"a login page":                   {status{BackendState: tailnet.NeedsLogin, AuthURL: "https://example.com/a"}, false, reason.TailscaleKeyRefused},
		"a refusal by status":            {status{BackendState: tailnet.NeedsLogin, Health: []string{"… was: register request: http 401: no"}}, false, reason.TailscaleKeyRefused},
		"a past expiry":                  {status{BackendState: tailnet.NeedsLogin, Self: tailnet.Machine{KeyExpiry: now.Add(-time.Hour)}}, true, reason.TailscaleExpired},
	} {
		n := tailnetNode(t, &now)
		if n.tailnet.login.key = "key"; !tc.member {
			n.member = nil
		}
		if err := n.judgeTailnet(tc.status); (err != nil || tc.want != "") && !reason.Is(err, tc.want) {
			t.Errorf("%s: %v, want %q", name, err, tc.want)
		}
	}
}

func TestTheAuthKeyIsTriedSparinglyAndNeverShown(t *testing.T) {
	now := time.Now()
	n := tailnetNode(t, &now)
	var logins int
	n.Run = func(_ context.Context, _ string, args ...string) ([]byte, error) {
		if logins++; strings.Contains(strings.Join(args, " "), "SECRET") {
			t.Errorf("the key is among the arguments %q", args)
		}
		return nil, errors.New("exit status 1: backend error: " + n.read(paths.TailscaleKey) + " has expired")
	}
	for _, step := range []struct {
		key    string
		after  time.Duration
		logins int
	}{{"old-SECRET", 0, 1}, {"old-SECRET", time.Second, 1}, {"new-SECRET", 0, 2}, {"new-SECRET", loginEvery, 3}} {
		if _, err := atomicfile.Write(n.path(paths.TailscaleKey), []byte(step.key), 0o600); err != nil {
			t.Fatal(err)
		}
		now = now.Add(step.after)
		n.logIn(t.Context())
		err := n.judgeTailnet(tailnet.Status{BackendState: tailnet.NeedsLogin})
		if logins != step.logins || !reason.Is(err, reason.TailscaleKeyRefused) || !strings.Contains(err.Error(), `"(the key) has expired"`) {
			t.Errorf("%+v: %d logins, and %v", step, logins, err)
		}
	}
}

func TestTheLANNeverStandsInForTheTailnet(t *testing.T) {
	n := tailnetNode(t, new(time.Now()))
	n.link.Addr = netip.MustParsePrefix("192.0.2.10/24")
	if n.checkAddress() == nil {
		t.Error("k3s may use the LAN's address")
	}
	n.link.Addr, n.member = netip.MustParsePrefix("100.64.0.9/32"), &state.Member{Address: netip.MustParseAddr("100.64.0.1")}
	n.member.Settings.Servers = 3
	if err := n.keepAddress(t.Context()); !reason.Is(err, reason.AddressChanged) || !strings.Contains(err.Error(), "tailnet") {
		t.Errorf("a server with a new tailnet address: %v", err)
	}
}
