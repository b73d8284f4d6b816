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

// BenchmarkApplyFiles changes two files on five nodes. The peer is ansible-playbook, with five hosts of its own.
func BenchmarkApplyFiles(b *testing.B) {
	labtest.Root(b)
	roles := append([]config.Role{config.RoleInit}, slices.Repeat([]config.Role{config.RoleAgent}, 4)...)
	settings := "nodes:\n"
	for i := range roles {
		settings += fmt.Sprintf("- {match: node%d, name: node%[1]d}\n", i)
	}
	s := scenario.New(b, settings)
	var nodes []*scenario.Native
	for i, role := range roles {
		nodes = append(nodes, s.Native(fmt.Sprint("node", i), role).Provision())
		nodes[i].Start("-pause", "5s")
	}
	for _, n := range nodes {
		s.AwaitJoined(n.Addr)
	}
	s.Configure(settings + "files: [{path: /srv/one, source: one}, {path: /srv/two, source: two}]")
	apply := func() time.Duration {
		began := time.Now()
		_, err := s.CLI("apply", "--yes")
		s.Must(err)
		return time.Since(began).Round(time.Millisecond)
	}
	peer := newAnsible(s, len(nodes))
	for _, size := range []int{1 << 10, 4 << 20} {
		var ours, theirs []time.Duration
		for round := range 6 {
			content := map[string]string{}
			for _, name := range []string{"one", "two"} {
				content[name] = strings.Repeat(fmt.Sprint(name, round), size/4)
				for _, dir := range []string{filepath.Dir(s.Config), peer.project} {
					s.Must(os.WriteFile(filepath.Join(dir, name), []byte(content[name]), 0o644))
				}
			}
			ours = append(ours, apply())
			theirs = append(theirs, peer.play())
			for name, want := range content {
				for i, n := range nodes {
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
