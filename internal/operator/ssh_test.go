package operator

import (
	"testing"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestWhoIsAmongAll(t *testing.T) {
	enrolled, image := trust.Holder{Kind: trust.KindNode}, trust.Holder{Kind: trust.KindImage, Generation: 2}
	blocked := func(code reason.Code) Entry {
		return Entry{Status: protocol.Status{Reason: &protocol.Problem{Code: code}}}
	}
	type counts struct{ machines, unlisted, outside int }
	for name, tc := range map[string]struct {
		holder  trust.Holder
		cluster string
		entry   Entry
		want    counts
	}{
		"a member":           {enrolled, "ours", Entry{Node: &protocol.Member{}}, counts{machines: 1}},
		"a new machine":      {image, "", Entry{}, counts{machines: 1}},
		"k3s is not up yet":  {enrolled, "ours", Entry{}, counts{unlisted: 1}},
		"removed":            {enrolled, "ours", blocked(reason.Removed), counts{outside: 1}},
		"of another cluster": {enrolled, "other", Entry{}, counts{outside: 1}},
		"not approved":       {image, "", blocked(reason.NeedsApproval), counts{outside: 1}},
		"a revoked image":    {trust.Holder{Kind: trust.KindImage, Generation: 1}, "", Entry{}, counts{outside: 1}},
	} {
		p := protocol.Peer{Holder: tc.holder}
		p.Hello.ClusterID = tc.cluster
		all := Report{Machines: []Entry{tc.entry}}.all([]protocol.Peer{p}, "ours", 2)
		if got := (counts{len(all.Machines), len(all.Unlisted), len(all.Outside)}); got != tc.want {
			t.Errorf("%s: got %+v, want %+v", name, got, tc.want)
		}
	}
}
