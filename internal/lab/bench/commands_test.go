//go:build linux && e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"filippo.io/age"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

// commandRounds is how often a command that changes nothing is timed.
const commandRounds = 7

// BenchmarkCommands times the operator's commands on a cluster of the real boot sequence and a real API server, each
// node in a namespace of this computer. The peer is `kubectl get nodes` from the same laptop.
func BenchmarkCommands(b *testing.B) {
	labtest.Root(b)
	sizes, names := []int{3, 60}, "nodes:\n- {match: server, name: server}\n"
	for i := 1; i < slices.Max(sizes); i++ {
		names += fmt.Sprintf("- {match: agent%d, name: agent%[1]d}\n", i)
	}
	s := scenario.New(b, names)
	l := laptop{b, s, s.Lab.Dir()}
	must(b, os.Symlink(s.Binary("./cmd/prole-firstboot", "amd64"), filepath.Join(l.home, "prole-firstboot-amd64")))
	identity, err := age.GenerateX25519Identity()
	must(b, err)
	server := s.Native("server", config.RoleInit).Provision()
	server.Start("-pause", "10s")
	s.AwaitJoined(server.Addr)
	s.UseNative(server)
	l.run(command{line: "kubeconfig"})
	stranger := s.Native("stranger", config.RoleAgent)
	stranger.Put("/disk-foreign", "ext4 photos")
	stranger.Start("-pause", "10s")
	s.AwaitBlocked(stranger.Addr, reason.DataDiskChoice)

	var agents []*scenario.Native
	for _, size := range sizes {
		for len(agents) < size-1 {
			agent := s.Native(fmt.Sprint("agent", len(agents)+1), config.RoleAgent).Provision()
			agent.Start("-pause", "10s")
			agents = append(agents, agent)
		}
		allJoined := command{line: fmt.Sprint("status --wait ", size)}
		l.run(allJoined)
		quick := []command{
			{line: "kubeconfig"}, {line: "logs agent1", shows: "joined"}, {line: "status", shows: "blocked"},
		}
		l.race(fmt.Sprintf("%d nodes", size), commandRounds, slices.Concat(quick, []command{
			{line: "kubeconfig", cold: true}, {line: "logs agent1", shows: "joined", cold: true},
			{line: "status", shows: "blocked", cold: true},
			{line: "version"}, {line: "--help"}, {line: "validate"}, {line: "__complete logs a", shows: "agent1"},
			{line: "health", shows: "stranger", fails: true}, {line: "support support.tar.gz"},
			{line: "backup backup.age --recipient " + identity.Recipient().String()},
			{line: "apply --dry-run", shows: "nothing to change"}, {line: "pin server"},
		}))

		l.race("once each", 1, []command{{line: "reboot agent2"}, {line: "remove agent2 --yes"}})
		s.AwaitBlocked(agents[1].Addr, reason.Removed)
		l.race("once", 1, []command{{line: "approve agent2 --yes"}})
		l.run(allJoined)
		s.AwaitReady("agent2")

		// With its cable out, nothing refuses a connection for it.
		agents[1].LinkDown()
		quick[2].shows = "silent"
		l.race("the first look after a member's death", 1, quick)
		l.race("with a dead member", commandRounds, quick)
		agents[1].LinkUp()
	}
	b.ReportMetric(0, "ns/op")
}

// laptop runs prole-image in the scene's project, with a home of its own.
type laptop struct {
	b     *testing.B
	scene *scenario.Scene
	home  string
}

type command struct {
	line string
	// shows is part of the output. A cold command remembers no addresses.
	shows       string
	cold, fails bool
}

func (l laptop) run(c command) time.Duration {
	l.b.Helper()
	project := filepath.Dir(l.scene.Config)
	for _, output := range []string{"support.tar.gz", "backup.age"} {
		must(l.b, os.RemoveAll(filepath.Join(project, output)))
	}
	cmd := l.scene.Laptop.Command(l.scene.Binary("./cmd/prole-image", "amd64"), strings.Fields(c.line)...)
	cmd.Dir, cmd.Env = project, []string{"HOME=" + l.home, "PROLE_NODE_BINARIES=" + l.home}
	if c.cold {
		cmd.Env = append(cmd.Env, "XDG_CACHE_HOME="+l.scene.Lab.Dir())
	}
	began := time.Now()
	out, err := cmd.CombinedOutput()
	took := time.Since(began)
	if err != nil != c.fails || !strings.Contains(string(out), c.shows) {
		l.b.Errorf("prole-image %s: %v, and it should show %q:\n%s", c.line, err, c.shows, out)
	}
	return took
}

// race prints the median time of each command, and its ratio to that of kubectl, which runs before every one.
func (l laptop) race(title string, rounds int, commands []command) {
	var peer []time.Duration
	times := make([][]time.Duration, len(commands))
	for range rounds {
		for i, c := range commands {
			began := time.Now()
			_, err := l.scene.Laptop.Kubectl(filepath.Join(l.home, ".kube/config"), "get", "nodes")
			must(l.b, err)
			peer = append(peer, time.Since(began))
			times[i] = append(times[i], l.run(c))
		}
	}
	slices.Sort(peer)
	kubectl := peer[len(peer)/2]
	fmt.Printf("%s; kubectl get nodes takes %d ms\n", title, kubectl.Milliseconds())
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for i, c := range commands {
		name, t := fmt.Sprintf("%.29s", c.line), slices.Sorted(slices.Values(times[i]))
		if c.cold {
			name += ", nothing remembered"
		}
		fmt.Fprintf(table, "\t%s\t%d ms\t(%d to %d)\t%.1f times\n", name, t[rounds/2].Milliseconds(),
			t[0].Milliseconds(), t[rounds-1].Milliseconds(), t[rounds/2].Seconds()/kubectl.Seconds())
	}
	must(l.b, table.Flush())
}
