//go:build linux && e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/report"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// Three servers and an agent run the first release's code, on the files that it planned. This release's `apply`
// replaces their program, and the old one watches over each trial.
func TestDay2ApplyUpgradesTheFirstRelease(t *testing.T) {
	settings := leanServers + named("first", "second", "third", "worker")
	s := newScene(t, settings)
	nodes := []*scenario.Native{
		s.Native("first", config.RoleInit), s.Native("second", config.RoleServer),
		s.Native("third", config.RoleServer), s.Native("worker", config.RoleAgent),
	}
	for _, n := range nodes {
		n.ProvisionFirstRelease().Start("installed")
	}
	for _, n := range nodes {
		s.AwaitJoined(n.Addr)
	}
	nodes[0].AwaitEtcd("first", "second", "third")
	s.UseNative(nodes[0])
	s.MustKubectl("create", "configmap", "written")

	awaitFindings(s, "first older-release", "second older-release", "third older-release", "worker older-release")
	wantOlderReleaseSpared(t, s, "worker")
	wantRefusal(t, s, "run `prole-image apply` first", "recover", "first", "--yes")
	wantRefusal(t, s, "older release", "kubeconfig", "--read-only", "--print")
	wantRefusal(t, s, "run `prole-image apply` first", "identify", "worker")
	wantRefusal(t, s, "run `prole-image apply` first", "ssh", "worker")

	s.NodeBinary = s.Binary(scenario.LabNode, "amd64")
	const unitFile = "/etc/systemd/system/" + units.Firstboot
	shipped, oldUnit := readFile(t, s.NodeBinary), readFile(t, nodes[0].Path(unitFile))
	running := func(n *scenario.Native) string {
		return readFile(t, "/proc/"+readFile(t, n.Path("/run/prole-run.pid"))+"/exe")
	}
	uids := map[string]string{}
	for _, n := range nodes {
		uids[n.Name] = nodeUID(s, n.Name)
		if running(n) == shipped {
			t.Fatalf("%s runs this release already", n.Name)
		}
	}

	wantContains(t, "the upgrade", applyWatched(t, s, nodes), "change "+paths.NodeBinary, "Revision 1 is applied")
	for _, n := range nodes {
		awaitRevision(s, n, 1)
		if running(n) != shipped {
			t.Errorf("%s does not run the program that apply shipped", n.Name)
		}
		if readFile(t, n.Path(unitFile)) == oldUnit {
			t.Errorf("%s has the first release's %s", n.Name, units.Firstboot)
		}
	}
	if out := output(s, "apply", "--dry-run"); out != "first, second, third, worker:\n  nothing to change" {
		t.Errorf("after the upgrade, apply says:\n%s", out)
	}

	awaitFindings(s)

	s.Configure(settings + "network: {vlan: 20}")
	wantRefusal(t, s, "another VLAN would give it another lease", "apply", "--yes")

	s.Configure(settings + "registries: {mirrors: {docker.io: {endpoint: ['https://mirror.invalid']}}}")
	awaitFindings(s, " config-drift")
	wantContains(t, "the second apply", applyWatched(t, s, nodes), "restarts k3s", "Revision 2 is applied")
	for _, n := range nodes {
		awaitRevision(s, n, 2)
		wantContains(t, n.Name+"'s registries",
			readFile(t, n.Path("/etc/rancher/k3s/registries.yaml")), "mirror.invalid")
		s.AwaitReady(n.Name)
		if nodeUID(s, n.Name) != uids[n.Name] {
			t.Errorf("%s is another Node than before", n.Name)
		}
	}
	nodes[0].AwaitEtcd("first", "second", "third")
}

// applyWatched runs `apply`, during which the API must take writes, and each node must be changed while no other is.
func applyWatched(t *testing.T, s *scenario.Scene, nodes []*scenario.Native) string {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	var watchers sync.WaitGroup
	defer watchers.Wait()
	defer stop()
	watchers.Go(func() { keepWriting(ctx, t, nodes[:3]) })
	watchers.Go(func() { wantOneAtATime(ctx, t, nodes) })
	out := output(s, "apply", "--yes")
	s.Say("%s", out)
	return out
}

func keepWriting(ctx context.Context, t *testing.T, servers []*scenario.Native) {
	writes := 0
	for ; ctx.Err() == nil; time.Sleep(time.Second) {
		var refusals []error
		for _, n := range servers {
			_, err := n.Kubectl(n.Path("/etc/rancher/k3s/k3s.yaml"), "patch", "configmap/written",
				"--request-timeout=30s",
				"--patch", fmt.Sprintf(`{"data": {"at": %q}}`, time.Now()))
			if err == nil {
				writes++
				break
			}
			refusals = append(refusals, fmt.Errorf("%s: %w", n.Name, err))
		}
		if len(refusals) == len(servers) {
			t.Errorf("after %d writes, no server takes one:\n%v", writes, errors.Join(refusals...))
			return
		}
	}
	t.Logf("the API took %d writes", writes)
}

func wantOneAtATime(ctx context.Context, t *testing.T, nodes []*scenario.Native) {
	seen := map[string]bool{}
	var before []string
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		var now []string
		for _, n := range nodes {
			if why := unavailable(n); why != "" {
				now, seen[n.Name] = append(now, n.Name+" "+why), true
			}
		}
		// One look may straddle the end of one node's turn and the start of the next one's.
		if len(now) > 1 && slices.Equal(now, before) {
			t.Errorf("at %s, %s", time.Now().Format(time.TimeOnly), strings.Join(now, ", and "))
			return
		}
		before = now
	}
	if len(seen) != len(nodes) {
		t.Errorf("only these were seen to change: %v", seen)
	}
}

// unavailable says why a node cannot be counted on, if it cannot.
func unavailable(n *scenario.Native) string {
	status, _ := report.Read(n.Path("/")) // the journal tells of a trial too
	if _, err := os.Stat(n.Path(paths.TrialDir + "/journal.json")); err == nil || status.Trial != nil {
		return "is on trial"
	}
	// An agent's k3s listens there for its kubelet, and a server's API server does.
	conn, err := n.DialContext(context.Background(), "tcp", "127.0.0.1:6444")
	if err != nil {
		return "is down"
	}
	_ = conn.Close()
	return ""
}
