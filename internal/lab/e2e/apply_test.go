//go:build linux && e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	secondKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB second"
	keysFile  = "/home/" + lab.DefaultUser + "/.ssh/authorized_keys"
)

// named lists native nodes in a config. An entry may go on after its name.
func named(entries ...string) (text string) {
	for _, entry := range entries {
		text += fmt.Sprintf("\n  - {match: %s, name: %s}", strings.Split(entry, ",")[0], entry)
	}
	return "\nnodes:" + text + "\n"
}

// addSecondKey edits the config that Configure has written.
func addSecondKey(t *testing.T, s *scenario.Scene) {
	s.Must(os.WriteFile(s.Config, []byte(strings.Replace(readFile(t, s.Config), "ssh-keys: [",
		fmt.Sprintf("ssh-keys: [%q, ", secondKey), 1)), 0o644))
}

func output(s *scenario.Scene, args ...string) string {
	s.T.Helper()
	out, err := s.CLI(args...)
	s.Must(err)
	return out
}

// copyProject copies the config, the lock and more files into a directory of their own, and returns that config.
func copyProject(t *testing.T, s *scenario.Scene, more ...string) string {
	dir := s.Lab.Dir()
	for _, name := range append(more, project.DefaultConfig, lock.FileName) {
		s.Must(os.WriteFile(filepath.Join(dir, name),
			[]byte(readFile(t, filepath.Join(filepath.Dir(s.Config), name))), 0o600))
	}
	return filepath.Join(dir, project.DefaultConfig)
}

func awaitRevision(s *scenario.Scene, n *scenario.Native, number int) {
	s.T.Helper()
	s.AwaitStatus(n.Addr, fmt.Sprint("has revision ", number), func(m protocol.Status) bool {
		return m.State == protocol.StateJoined && m.Revision == number && m.Trial == nil
	})
}

func TestDay2ApplyReachesEveryNode(t *testing.T) {
	s := newScene(t, "k3s: {server: {disable-scheduler: true}}"+
		named("server", "awake, labels: {old: x}, taints: [old:NoSchedule]", "late"))
	server := s.Native("server", config.RoleInit).Provision()
	up := s.Native("awake", config.RoleAgent).Provision()
	late := s.Native("late", config.RoleAgent).Provision()
	nodes := []*scenario.Native{server, up, late}
	server.Start("-speed", "3")
	for _, n := range nodes {
		if n != server {
			n.Start("-speed", "3")
		}
		s.AwaitJoined(n.Addr)
	}
	s.UseNative(server)
	s.MustKubectl("taint", "node", "awake", "admins:NoSchedule")
	if out := output(s, "apply", "--dry-run"); out != "server, awake, late:\n  nothing to change" {
		t.Errorf("fresh nodes differ from their own config:\n%s", out)
	}
	stale := copyProject(t, s, project.KeyFile)
	late.PowerCut()
	up.Put(keysFile, readFile(t, up.Path(keysFile))+"# the user's own line\n")

	s.Must(os.WriteFile(filepath.Join(filepath.Dir(s.Config), "mine.yaml"),
		[]byte("{apiVersion: v1, kind: ConfigMap, metadata: {name: mine}, data: {a: one}}"), 0o644))
	changed := `k3s: {server: {disable-scheduler: true}}
addons: {manifests: mine.yaml}
registries: {mirrors: {docker.io: {endpoint: ["https://mirror.invalid"]}},
  configs: {mirror.invalid: {auth: {username: me, password: hunter2}}}}` +
		named("server", "awake, labels: {new: x}, taints: [new=1:NoSchedule]", "late, labels: {disk: ssd}")
	s.Configure(changed)
	addSecondKey(t, s)
	wantRefusal(t, s, "add --yes", "apply")
	out := output(s, "apply", "--yes")
	s.Say("%s", out)
	wantContains(t, "the difference", out, "+ "+secondKey, "https://mirror.invalid", "password: (secret 1)",
		"restarts k3s", "install the add-on manifests/mine.yaml",
		"late:\n  does not answer", "Revision 1 is applied")
	late.Start("-speed", "3")
	for _, n := range nodes {
		awaitRevision(s, n, 1)
		wantContains(t, n.Name+"'s keys", readFile(t, n.Path(keysFile)), secondKey, s.Lab.SSHKey())
		wantContains(t, n.Name+"'s registries", readFile(t, n.Path("/etc/rancher/k3s/registries.yaml")),
			"https://mirror.invalid", "hunter2")
		if strings.Contains(out+n.Process.Log(), "hunter2") {
			t.Errorf("a password is in the output, or in the log of %s", n.Name)
		}
		if _, err := os.Stat(n.Path(addonfile.Path)); (err == nil) != (n == server) {
			t.Errorf("only a server may have the add-ons; on %s: %v", n.Name, err)
		}
	}
	s.AwaitKubectl("the add-on is there", "one", "get", "configmap/mine", "-o", "jsonpath={.data.a}")
	s.AwaitKubectl("awake has the new labels and taints, and the administrator's", "x admins new", "get",
		"node/awake", "-o",
		`jsonpath={.metadata.labels['old','new']} {.spec.taints[?(@.key!="node.kubernetes.io/not-ready")].key}`)
	s.AwaitKubectl("late has its label", "ssd", "get", "node/late", "-o", "jsonpath={.metadata.labels.disk}")

	s.Say("a second apply changes nothing")
	pid := readFile(t, server.Path("/run/k3s.pid"))
	if out := output(s, "apply"); out != "server, awake, late:\n  nothing to change" ||
		pid != readFile(t, server.Path("/run/k3s.pid")) {
		t.Errorf("it says:\n%s", out)
	}
	_, err := s.CLIWith(stale, "apply", "--yes")
	if err == nil || !strings.Contains(err.Error(), "owner applied revision 1") {
		t.Errorf("a copy of the project that has not seen revision 1: %v", err)
	}
	for want, settings := range map[string]string{
		"cluster-cidr":        strings.Replace(changed, "server: {", "server: {cluster-cidr: 10.52.0.0/16, ", 1),
		"cannot be renamed":   strings.Replace(changed, "name: late", "name: early", 1),
		"storage.data cannot": changed + "storage: {data: LABEL=other}",
	} {
		s.Configure(settings)
		wantRefusal(t, s, want, "apply", "--yes")
	}

	s.Say("a setting with which k3s does not start is undone, and the run stops there")
	s.Configure(strings.Replace(changed, "k3s: {", "k3s: {new-keys: [no-such-flag], agent: {no-such-flag: x}, ", 1))
	addSecondKey(t, s)
	wantRefusal(t, s, "stopped at late, after 0 of 1: it has undone the change", "apply", "late",
		"--yes", "--timeout", "1m")
	awaitWarning(s, late, reason.ChangeUndone)
	awaitRevision(s, late, 1)

	s.Say("a dropped key goes, an add-on is patched, and the cluster moves to etcd for more servers")
	s.Must(os.WriteFile(filepath.Join(filepath.Dir(s.Config), "mine.yaml"),
		[]byte("{apiVersion: v1, kind: ConfigMap, metadata: {name: mine}, data: {a: two}}"), 0o644))
	s.Configure("servers: 3\n" + changed + "  - {match: second, name: second}")
	wantContains(t, "the difference", output(s, "apply", "--yes"), "- "+secondKey,
		"cannot undo the move of the datastore", "Revision 3 is applied")
	keys := readFile(t, up.Path(keysFile))
	if strings.Contains(keys, secondKey) || !strings.Contains(keys, "the user's own line") {
		t.Errorf("a file that the user has added to is now:\n%s", keys)
	}
	s.AwaitKubectl("the add-on is patched", "two", "get", "configmap/mine", "-o", "jsonpath={.data.a}")
	second := s.Native("second", config.RoleAuto).Provision()
	second.Start()
	s.AwaitJoined(second.Addr)
	server.AwaitEtcd("server", "second")

	s.Say("an old image does not undo it")
	s.Must(os.WriteFile(s.Config, []byte(readFile(t, stale)), 0o644))
	late.PowerCut()
	late.Reflash()
	late.Provision().Put(paths.Known, "{}")
	server.PowerCut() // it has all that it needs on its own disk
	late.Start("-speed", "3")
	s.Await("it has the registry again", func() error {
		if !strings.Contains(readFile(t, late.Path(paths.Manifest)), "mirror.invalid") {
			return errors.New("its manifest has none")
		}
		return nil
	})
	server.Start()
	awaitRevision(s, late, 3)
}
