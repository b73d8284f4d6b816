//go:build linux && e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// BenchmarkEnrol times the real boot sequence against a server with a real API server, all on this computer. The
// joiners have no k3s, so they stop at their token. The peer is kubectl making such a token, on the server itself.
func BenchmarkEnrol(b *testing.B) {
	labtest.Root(b)
	s := scenario.New(b, "")
	s.Server()

	var ours, peer []time.Duration
	for i := range 21 {
		began, tokens := enrol(s, fmt.Sprint("lone", i), 1)
		ours = append(ours, tokens[0].Sub(began))
		began = time.Now()
		s.MustKubectl("-n", "kube-system", "create", "secret", "generic", fmt.Sprint("peer", i),
			"--type=bootstrap.kubernetes.io/token", "--from-literal=token-id=peer")
		peer = append(peer, time.Since(began))
	}
	for name, times := range map[string][]time.Duration{
		"from the start of discovery to a token on disk": ours, "kubectl creating a token": peer,
	} {
		slices.Sort(times)
		fmt.Printf("%s: median %v, slowest %v, of %d\n",
			name, times[len(times)/2].Round(time.Millisecond), times[len(times)-1].Round(time.Millisecond), len(times))
	}

	began, tokens := enrol(s, "crowd", 200)
	fmt.Printf("%d nodes at once: half had a token after %v, and all after %v\n", len(tokens),
		tokens[len(tokens)/2].Sub(began).Round(time.Millisecond),
		tokens[len(tokens)-1].Sub(began).Round(time.Millisecond))
	b.ReportMetric(0, "ns/op")
}

// enrol starts so many new agents at one moment.
// It returns when the first began to discover, and when each had its token, in order.
func enrol(s *scenario.Scene, name string, count int) (began time.Time, tokens []time.Time) {
	gate := flock.New(filepath.Join(s.Lab.Dir(), "gate"))
	s.Must(gate.Lock())
	var nodes []*scenario.Native
	for i := range count {
		n := s.Native(fmt.Sprint(name, "-", i), config.RoleAgent)
		s.Must(os.Remove(n.Path(paths.K3sBinary)))
		n.Start("-gate", gate.Path(), "-pause", "2s")
		_, err := n.Process.WaitLog("at the gate", s.Timeout)
		s.Must(err)
		nodes = append(nodes, n)
	}
	s.Must(gate.Unlock())
	var starts []time.Time
	for _, n := range nodes {
		match, err := n.Process.WaitLog(`at (\d+) .*discover[\s\S]*enrolled`, s.Timeout)
		s.Must(err)
		micros, _ := strconv.ParseInt(match[1], 10, 64)
		// The membership is written last, after the token.
		info, err := os.Stat(n.Path(paths.NodeDir + "/member.json"))
		s.Must(err)
		starts, tokens = append(starts, time.UnixMicro(micros)), append(tokens, info.ModTime())
	}
	for _, n := range nodes {
		n.PowerCut()
	}
	slices.SortFunc(tokens, time.Time.Compare)
	return slices.MinFunc(starts, time.Time.Compare), tokens
}
