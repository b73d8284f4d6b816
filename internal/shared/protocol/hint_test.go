package protocol

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/election"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// crowd is a Network whose leads may lie. An address without a machine stalls.
type crowd struct {
	Sockets
	leads    []discovery.Lead
	machines map[netip.AddrPort]election.Machine
}

func (c *crowd) add(hint string, m *election.Machine) {
	n := len(c.leads)
	addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}), Port)
	c.leads = append(c.leads, discovery.Lead{Addr: addr, Hint: hint})
	if m != nil {
		c.machines[addr] = *m
	}
}

func (c *crowd) Ask(ctx context.Context, _ discovery.Query, _ []net.Interface, found func(discovery.Lead)) error {
	for _, l := range slices.Backward(c.leads) {
		found(l)
	}
	<-ctx.Done()
	return nil
}

func (c *crowd) Send(r *http.Request, addr netip.AddrPort, _ *trust.Credential, accept func(trust.Holder) error,
) (*http.Response, error) {
	m, there := c.machines[addr]
	if !there {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	text, _ := json.Marshal(Hello{Machine: m})
	answer := &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(bytes.NewReader(text))}
	return answer, accept(trust.Holder{Kind: trust.KindImage})
}

func TestHintsSpareGreetingsAndHideNobodyWhoMatters(t *testing.T) {
	key, err := trust.NewClusterKey()
	if err != nil {
		t.Fatal(err)
	}
	cred, err := key.ImageCredential(config.RoleAuto, 1)
	if err != nil {
		t.Fatal(err)
	}
	auto := func(id string) *election.Machine { return &election.Machine{ID: id, MayInit: true, Ready: true} }
	hint := func(m *election.Machine) string { return Hint(*m, trust.KindImage) }
	pinned := &election.Machine{ID: "z", ClusterID: "c"}
	for name, tc := range map[string]struct {
		more func(*crowd)
		want []string
	}{
		"the first two":       {func(*crowd) {}, []string{"m10", "m11"}},
		"and another kind":    {func(c *crowd) { c.add(hint(pinned), pinned) }, []string{"m10", "m11", "z"}},
		"and one without any": {func(c *crowd) { c.add("", auto("old")) }, []string{"m10", "m11", "old"}},
		"at one address each": {func(c *crowd) { c.add(hint(auto("m10")), auto("m10")) }, []string{"m10", "m11"}},
		"past a lie":          {func(c *crowd) { c.add(hint(auto("a")), auto("y")) }, []string{"m10", "m11", "y"}},
		"past many that stall": {func(c *crowd) {
			for i := range 500 {
				c.add(hint(&election.Machine{ID: fmt.Sprint("a", i), ClusterID: "c"}), nil)
			}
			c.add(hint(pinned), pinned)
		}, []string{"m10", "m11", "z"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := &crowd{machines: map[netip.AddrPort]election.Machine{}}
			for i := range 50 {
				m := auto(fmt.Sprint("m", 10+i))
				c.add(hint(m), m)
			}
			tc.more(c)
			var got []string
			began := time.Now()
			for p := range (Search{Network: c, Credential: cred, Few: 2}).Peers(t.Context()) {
				got = append(got, p.Hello.ID)
			}
			if slices.Sort(got); !slices.Equal(got, tc.want) || time.Since(began) > time.Minute {
				t.Errorf("%s: it has greeted %q in %v, want %q", name, got, time.Since(began), tc.want)
			}
		})
	}
}
