//go:build linux && e2e

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/node/state"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// lean is a cluster of one server in which no pod has to be placed.
const lean = "k3s: {server: {disable-scheduler: true}}"

func awaitForbidden(s *scenario.Scene, whose string, check func() error) {
	s.T.Helper()
	s.Await(whose+" is forbidden", func() error {
		if err := check(); err == nil || !strings.Contains(err.Error(), "Forbidden") {
			return fmt.Errorf("it gets %w", err)
		}
		return nil
	})
}

func memberCredential(s *scenario.Scene, n *scenario.Native) *trust.Credential {
	_, cred, err := state.At(n.Path("/")).Load(imageCredential(s, config.RoleAgent))
	s.Must(err)
	return cred
}

// The rows of the table of thefts in docs/security.md, each with its remedy.
func TestDay2TheftsEndWithTheirRemedies(t *testing.T) {
	s := newScene(t, lean)
	server := startServer(s)
	stealKubeconfig(t, s)
	stealDataDisk(t, s, server)

	s.Say("a boot disk is stolen")
	cluster := s.AwaitJoined(server.Addr).ClusterID
	cards := []*trust.Credential{imageCredential(s, config.RoleAgent), imageCredential(s, config.RoleAuto)}
	mustCLI(s, "revoke", "1", "--yes")
	for _, card := range cards {
		request := toJSON(t, enrolment(s, "thief", config.RoleAgent, cluster))
		answer, err := post(s.Laptop.DialContext, card, server.Addr, "/v1/enrol", request)
		s.Must(err)
		wantContains(t, "the answer to a revoked image", answer, `"code":"revoked"`)
	}

	s.Say("a laptop with a credential is stolen, and one with the key")
	mustCLI(s, "operator", "add", "guest", "-o", filepath.Join(filepath.Dir(s.Config), project.OperatorFile))
	me := newLaptop(t, s)
	me.run(0, "kubeconfig")
	for _, theft := range []struct {
		file   string
		remedy func()
	}{
		{project.OperatorFile, func() { mustCLI(s, "revoke", "guest", "--yes") }},
		{project.KeyFile, func() { me.run(0, "key", "replace", "--yes") }},
	} {
		stolen := copyProject(t, s, theft.file)
		theirs := login(t, s, stolen)
		theft.remedy()
		awaitAnswers(s, "the stolen "+theft.file, stolen)
		me.run(0, "kubeconfig")
		me.wantKubectl("node/server", "get", "node/server", "-o", "name")
		awaitForbidden(s, "the kubeconfig of "+theft.file, theirs)
	}
	stealServerDisk(t, s, server)
}

func stealServerDisk(t *testing.T, s *scenario.Scene, stolen *scenario.Native) {
	s.Say("the server's data disk is stolen, and its owner makes a new cluster with a new key")
	stolen.PowerCut()
	anew := scenario.On(t, s.Lab, s.LAN, lean)
	server := anew.Native("anew", config.RoleInit)
	server.Start(fast...)
	anew.AwaitJoined(server.Addr)
	thief := memberCredential(s, stolen)
	if answer, err := post(s.Laptop.DialContext, thief, server.Addr, "/v1/hello", "{}"); err == nil {
		t.Errorf("the stolen node key is answered: %s", answer)
	}
	admin := stolen.Path("/etc/rancher/k3s/k3s.yaml")
	_, err := s.Laptop.Kubectl(admin, "get", "secrets", "--server=https://"+server.Addr.String()+":6443",
		"--insecure-skip-tls-verify")
	wantContains(t, "the answer to the stolen administrator's certificate", fmt.Sprint(err), "logged in")
}

func stealKubeconfig(t *testing.T, s *scenario.Scene) {
	const binding = "prole:operator:owner"
	var stolen []func() error
	for round := range 3 {
		s.Say("a kubeconfig is stolen")
		first, second := login(t, s, s.Config), login(t, s, s.Config)
		s.Must(first()) // a second one does not end it
		for _, check := range stolen {
			wantForbidden(t, "an earlier thief", check)
		}
		stolen = append(stolen, first, second)
		s.MustKubectl("delete", "clusterrolebinding", binding)
		awaitForbidden(s, "the thief", first)
		if round == 1 {
			// As a server of the first release leaves the record.
			record := s.MustKubectl("-n", "kube-system", "get", "configmap/prole-cluster", "-o", "jsonpath={.data.v1}")
			before, _, _ := strings.Cut(record, `,"logins"`)
			s.MustKubectl("-n", "kube-system", "patch", "configmap/prole-cluster", "-p",
				toJSON(t, map[string]map[string]string{"data": {"v1": before + "}"}}))
		}
	}
}

func stealDataDisk(t *testing.T, s *scenario.Scene, server *scenario.Native) {
	s.Say("an agent's data disk is stolen")
	agent := s.Native("agent", config.RoleAgent)
	agent.Start("-speed", "3")
	cluster := s.AwaitJoined(agent.Addr).ClusterID
	agent.PowerCut()
	kubelet := func(args ...string) error {
		_, err := s.Laptop.Kubectl(agent.Path("/var/lib/rancher/k3s/agent/kubelet.kubeconfig"),
			append(args, "--server=https://"+server.Addr.String()+":6443")...)
		return err
	}
	register := func() error {
		file := filepath.Join(s.Lab.Dir(), "node.yaml")
		s.Must(os.WriteFile(file, []byte("{apiVersion: v1, kind: Node, metadata: {name: agent}}"), 0o644))
		return kubelet("create", "-f", file, "--validate=false")
	}
	s.Must(kubelet("get", "node/agent"))
	s.MustKubectl("create", "secret", "generic", "later")
	mustCLI(s, "remove", "agent", "--yes")
	if err := register(); err == nil || !strings.Contains(err.Error(), "this node has been removed") {
		t.Fatalf("the removed kubelet registers: %v", err)
	}
	wantForbidden(t, "the removed kubelet", func() error { return kubelet("get", "secret/later") })
	s.Must(kubelet("get", "services")) // as the table says

	key, err := state.At(agent.Path("/")).Key()
	s.Must(err)
	csr, err := key.Request(cluster)
	s.Must(err)
	enrolAs := func(name string) {
		t.Helper()
		request := toJSON(t, protocol.Enrolment{Name: name, Role: config.RoleAgent, CSR: csr})
		answer, err := post(s.Laptop.DialContext, imageCredential(s, config.RoleAgent), server.Addr,
			"/v1/enrol", request)
		s.Must(err)
		wantContains(t, "the answer to the removed key as "+name, answer, `"code":"removed"`)
	}
	enrolAs("other")

	s.Say("a server writes the policy for a removal that has none, as those of the first release")
	s.MustKubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "prole-removed-nodes")
	s.AwaitKubectl("the policy is back", "prole-removed-nodes",
		"get", "validatingadmissionpolicy", "-o", "jsonpath={..metadata.name}")

	s.Say("the name goes to a new disk")
	s.Configure(lean + "\nnodes: [{match: heir, name: agent}]")
	heir := s.Native("heir", config.RoleAgent)
	heir.Start("-speed", "3")
	s.AwaitBlocked(heir.Addr, reason.Removed)
	if err := register(); err == nil || !strings.Contains(err.Error(), "this node has been removed") {
		t.Fatalf("while another waits, the removed kubelet registers: %v", err)
	}
	wantRefusal(t, s, "whoever has the earlier data disk", "approve", "agent")
	mustCLI(s, "approve", "agent", "--yes")
	s.AwaitJoined(heir.Addr)
	enrolAs("third")
	s.Must(kubelet("get", "node/agent")) // as the table says
	heir.PowerCut()
}

// holding lists a node's files that have a text, also inside a signed revision.
func holding(n *scenario.Native, text string) (files []string) {
	store := state.At(n.Path("/")).Revisions()
	for _, dir := range []string{"/etc", paths.BootDiskDir, "/var/lib/rancher"} {
		_ = filepath.WalkDir(n.Path(dir), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				data, _ := os.ReadFile(path) // it may have just gone
				r, _ := store.Read(revision.Digest(entry.Name()))
				if bytes.Contains(data, []byte(text)) || bytes.Contains(r.Config, []byte(text)) {
					files = append(files, path)
				}
			}
			return nil
		})
	}
	return files
}

func TestDay2ApplyTakesServersSecretsOffAgents(t *testing.T) {
	settings := "k3s: {server: {disable-scheduler: true, etcd-s3-secret-key: hunter2-all}}\n" +
		"addons: {manifests: mine.yaml}" +
		named("server, k3s: {server: {etcd-s3-access-key: hunter2-own}}", "awake, labels: {a: b}", "late")
	s := newScene(t, lean)
	mine := filepath.Join(filepath.Dir(s.Config), "mine.yaml")
	s.Must(os.WriteFile(mine, []byte("{apiVersion: v1, kind: ConfigMap, metadata: {name: mine}}"), 0o644))
	s.Configure(settings)
	server := s.Native("server", config.RoleInit).Provision()
	server.Start("-speed", "3")
	cluster := s.AwaitJoined(server.Addr).ClusterID
	s.UseNative(server)

	// The first release gave every node the whole config, on its boot disk and in each revision.
	p, err := project.Open(s.Config)
	s.Must(err)
	owner, err := p.Key.OperatorCredential()
	s.Must(err)
	whole, err := p.Config.Portable(nil)
	s.Must(err)
	old, err := revision.Revision{ClusterID: cluster, Content: revision.Content{Config: whole}}.Sign(owner)
	s.Must(err)
	awake, late := s.Native("awake", config.RoleAuto).Provision(), s.Native("late", config.RoleAuto).Provision()
	for _, n := range []*scenario.Native{awake, late} {
		n.Start("-speed", "3")
		s.AwaitJoined(n.Addr)
		s.Must(state.At(n.Path("/")).Revisions().Put(revision.Sum(old), bytes.NewReader(old)))
		if found := holding(n, "hunter2"); len(found) != 2 {
			t.Fatalf("before the apply, the secrets are in %q", found)
		}
	}
	late.PowerCut()

	s.Configure(strings.Replace(settings, "a: b", "a: c", 1))
	if out := output(s, "apply", "--yes"); strings.Contains(out, "hunter2") {
		t.Errorf("apply shows a secret:\n%s", out)
	}
	late.Start("-speed", "3")
	for _, n := range []*scenario.Native{awake, late} {
		awaitRevision(s, n, 1)
		if found := holding(n, "hunter2"); found != nil {
			t.Errorf("%s has a server's secret in %q", n.Name, found)
		}
	}
	s.AwaitKubectl("the agent has its new label", "c", "get", "node/awake", "-o", "jsonpath={.metadata.labels.a}")
	wantContains(t, "the server's k3s config", readFile(t, server.Path("/etc/rancher/k3s/config.yaml")),
		"hunter2-all", "hunter2-own")
	wantContains(t, "a second apply", output(s, "apply", "--dry-run"), "server, awake, late:\n  nothing to change")
	servers := toJSON(t, protocol.File{Digest: fromJSON[state.Member](t, server.Path(memberFile)).Applied.Digest})
	answer, err := post(awake.DialContext, memberCredential(s, awake), server.Addr, "/v1/apply/fetch", servers)
	s.Must(err)
	wantContains(t, "the answer to an agent that asks for the servers' revision", answer, "not this node's to have")

	s.Say("such a node becomes a server, and says what it lacks until it has it")
	server.PowerCut()
	late.PowerCut()
	mustCLI(s, "found", "awake", "--yes")
	awaitWarning(s, awake, reason.ConfigBehind)
	s.AwaitJoined(awake.Addr)
	mustCLI(s, "apply", "--yes")
	_, err = os.Stat(awake.Path(addonfile.Path))
	if m := s.AwaitJoined(awake.Addr); errors.Is(err, fs.ErrNotExist) || warns(m, reason.ConfigBehind) ||
		!strings.Contains(readFile(t, awake.Path("/etc/rancher/k3s/config.yaml")), "hunter2-all") {
		t.Errorf("it lacks the servers' settings or add-ons (%v):\n%s", err, m)
	}
}
