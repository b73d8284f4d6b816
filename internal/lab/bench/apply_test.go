//go:build linux && e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// applyCluster is a cluster in namespaces whose nodes have all that a build plans.
type applyCluster struct {
	*scenario.Scene
	nodes []*scenario.Native
	// settings is the config, less what the benchmark changes.
	settings string
}

func newApplyCluster(b *testing.B, servers, agents int) applyCluster {
	labtest.Root(b)
	c := applyCluster{settings: fmt.Sprintf("servers: %d\nnodes:\n", servers)}
	for i := range servers + agents {
		c.settings += fmt.Sprintf("- {match: node%d, name: node%[1]d}\n", i)
	}
	c.Scene = scenario.New(b, c.settings)
	roles := slices.Concat([]config.Role{config.RoleInit}, slices.Repeat([]config.Role{config.RoleServer}, servers-1),
		slices.Repeat([]config.Role{config.RoleAgent}, agents))
	for i, role := range roles {
		n := c.Native(fmt.Sprint("node", i), role).Provision()
		n.Start("-pause", "5s")
		c.nodes = append(c.nodes, n)
	}
	for _, n := range c.nodes {
		c.AwaitJoined(n.Addr)
	}
	return c
}

// apply times the command with more settings.
func (c applyCluster) apply(more string, flags ...string) time.Duration {
	c.Configure(c.settings + more)
	began := time.Now()
	_, err := c.CLI(append([]string{"apply", "--yes"}, flags...)...)
	c.Must(err)
	return time.Since(began).Round(time.Millisecond)
}

// BenchmarkApplyRestart restarts k3s on 3 servers and 20 agents. The peer is the same command, one node at a time.
func BenchmarkApplyRestart(b *testing.B) {
	c := newApplyCluster(b, 3, 20)
	const mirror = "registries: {mirrors: {docker.io: {endpoint: ['https://%s.invalid']}}}"
	ours := c.apply(fmt.Sprintf(mirror, "one"))
	fmt.Printf("a restart of k3s on 3 servers and 20 agents: %v in batches\n", ours)
	peer := c.apply(fmt.Sprintf(mirror, "two"), "--max-unavailable", "1")
	fmt.Printf("one node at a time: %v; ratio %.2f\n", peer, ours.Seconds()/peer.Seconds())
	b.ReportMetric(0, "ns/op")
}

// BenchmarkApplyFiles changes two files on five nodes. The peer is ansible-playbook, with five hosts of its own.
func BenchmarkApplyFiles(b *testing.B) {
	c := newApplyCluster(b, 1, 4)
	peer := newAnsible(c.Scene, len(c.nodes))
	for _, size := range []int{1 << 10, 4 << 20} {
		var ours, theirs []time.Duration
		for round := range 6 {
			content := map[string]string{}
			for _, name := range []string{"one", "two"} {
				content[name] = strings.Repeat(fmt.Sprint(name, round), size/4)
				for _, dir := range []string{filepath.Dir(c.Config), peer.project} {
					c.Must(os.WriteFile(filepath.Join(dir, name), []byte(content[name]), 0o644))
				}
			}
			ours = append(ours, c.apply("files: [{path: /srv/one, source: one}, {path: /srv/two, source: two}]"))
			theirs = append(theirs, peer.play())
			for name, want := range content {
				for i, n := range c.nodes {
					for _, file := range []string{n.Path("/srv/" + name), filepath.Join(peer.hosts[i], name)} {
						if got, _ := os.ReadFile(file); string(got) != want {
							b.Fatalf("%s has not arrived", file)
						}
					}
				}
			}
		}
		first, theirFirst := ours[0], theirs[0]
		ours, theirs = slices.Sorted(slices.Values(ours[1:])), slices.Sorted(slices.Values(theirs[1:]))
		fmt.Printf("two files of %d KiB to 5 nodes: apply %v, ansible-playbook %v; ratio of the medians %.2f; "+
			"in a first round, %v and %v\n", size>>10, ours, theirs,
			ours[2].Seconds()/theirs[2].Seconds(), first, theirFirst)
	}
	b.ReportMetric(0, "ns/op")
}

// ansible is a playbook on the laptop, and hosts with sshd. Each has a directory of the lab's as its /srv.
type ansible struct {
	*scenario.Scene
	root, project string
	hosts         []string
}

// chroot runs a command in the system that scripts/install has unpacked at $1, with $2 as /srv and the SSH key $3.
const chroot = `cd "$1"; mkdir -p srv; mount --rbind /dev dev; mount -t proc none proc; mount --bind "$2" srv
for dir in etc run root tmp; do mount -t tmpfs -o mode=755 none $dir; done; mkdir run/sshd; cp "$3" root/key
printf 'root:*:0:0::/root:/bin/sh\nsshd:*:99:99::/run/sshd:\n' >etc/passwd; echo root:x:0: >etc/group
shift 3; exec chroot . env -i -C /srv HOME=/root LANG=C.UTF-8 PATH=/usr/bin:/usr/sbin "$@"`

// The fastest settings that ansible-core has. Its connections stay open from one round to the next.
const (
	ansibleConfig = `[defaults]
inventory = hosts
forks = 5
gathering = explicit
host_key_checking = false
interpreter_python = /usr/bin/python3
private_key_file = /root/key
[ssh_connection]
pipelining = true
control_path_dir = /srv
ssh_args = -o ControlMaster=auto -o ControlPersist=10m
`
	playbook = `
- hosts: all
  strategy: free
  tasks:
  - {copy: {src: "{{ item }}", dest: /srv/, mode: "0644"}, loop: [one, two]}
`
	sshdConfig = "HostKey /root/key\nAuthorizedKeysFile /srv/keys\nStrictModes no\nSubsystem sftp internal-sftp\n"
)

func newAnsible(s *scenario.Scene, hosts int) ansible {
	cache, err := lab.CacheDir()
	s.Must(err)
	a, inventory := ansible{Scene: s, root: filepath.Join(cache, "ansible"), project: s.Lab.Dir()}, ""
	put := func(dir, name, text string) { s.Must(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)) }
	for i := range hosts {
		h, dir := s.LAN.Host(fmt.Sprint("host", i)), s.Lab.Dir()
		put(dir, "keys", s.Lab.SSHKey())
		put(dir, "sshd.conf", sshdConfig)
		sshd := h.Start("unshare", a.inside(dir, "/usr/sbin/sshd", "-De", "-f", "sshd.conf")...)
		_, err := sshd.WaitLog("Server listening", time.Minute)
		s.Must(err)
		a.hosts, inventory = append(a.hosts, dir), inventory+h.Addr.String()+"\n"
	}
	put(a.project, "hosts", inventory)
	put(a.project, "ansible.cfg", ansibleConfig)
	put(a.project, "play.yaml", playbook)
	return a
}

// inside returns the arguments for unshare.
func (a ansible) inside(dir string, command ...string) []string {
	key, err := lab.SSHKeyFile()
	a.Must(err)
	return append([]string{"--mount", "sh", "-ec", chroot, "sh", a.root, dir, key}, command...)
}

func (a ansible) play() time.Duration {
	args, began := a.inside(a.project, "ansible-playbook", "play.yaml"), time.Now()
	if out, err := a.Laptop.Output("unshare", args...); err != nil {
		a.T.Fatalf("%v\n%s", err, out)
	}
	return time.Since(began).Round(time.Millisecond)
}
