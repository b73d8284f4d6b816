//go:build linux && e2e

package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const markedSettings = `wifi: {ssid: attic, password: MARKED-wifi, country: "NO"}
files: [{path: /etc/one, content: "anything = MARKED-content"}, {path: /etc/two, content: {file: two.txt}}]
k3s: {server: {disable-scheduler: true, disable-controller-manager: true, etcd-s3-secret-key: MARKED-s3}}
registries: {configs: {example.com: {auth: {username: me, password: MARKED-registry}}}}
addons: {charts: [{name: app, repo: "https://example.com/MARKED-url/", values: {anything: MARKED-value}}]}`

func TestUpkeepSupportHoldsNoSecret(t *testing.T) {
	s := newScene(t, "")
	project := filepath.Dir(s.Config)
	s.Must(os.WriteFile(filepath.Join(project, "two.txt"), []byte("MARKED-file\n"), 0o600))
	s.Configure(markedSettings)
	// support returns where tar has unpacked the archive, and all its text.
	support := func() (dir, text string) {
		dir = s.Lab.Dir()
		file := filepath.Join(dir, "report.tar.gz")
		mustCLI(s, "support", file)
		if info, err := os.Stat(file); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("the archive is %v, %v", info, err)
		}
		wantRefusal(t, s, "replaces no file", "support", file)
		text, err := s.Laptop.Output("tar", "-xzOf", file)
		s.Must(errors.Join(err, s.Laptop.Command("tar", "-xzf", file, "-C", dir).Run()))
		return filepath.Join(dir, "prole-support"), text
	}

	_, text := support()
	wantContains(t, "the archive while nobody answers", text, "cluster: lab", "no machine of this cluster key answers")

	server := startServer(s)
	blocked, gone := s.Native("blocked", config.RoleAgent), s.Native("gone", config.RoleAgent)
	blocked.Put("/disk-pulled", "")
	blocked.Start()
	gone.Start()
	s.AwaitBlocked(blocked.Addr, reason.DataDiskMissing)
	s.AwaitJoined(gone.Addr)
	gone.PowerCut()

	password := func(token string) string { return strings.TrimSpace(token[strings.LastIndex(token, ":")+1:]) }
	keyLine := func(path string) string { return strings.Split(readFile(t, path), "\n")[1] }
	secrets := append(strings.Fields("MARKED-wifi MARKED-content MARKED-file MARKED-s3 MARKED-registry MARKED-url"),
		"MARKED-value", keyLine(filepath.Join(project, "prole.key")), keyLine(server.Path(paths.NodeDir+"/node.key")),
		password(readFile(t, server.Path("/etc/rancher/k3s/prole-token"))),
		password(readFile(t, server.Path("/etc/rancher/k3s/prole-agent-token"))),
		password(readFile(t, server.Path("/etc/rancher/node/password"))))
	server.Put("/kernel-log", "a driver says "+strings.Join(secrets, " and\na driver says ")+"\n")

	dir, text := support()
	for _, secret := range secrets {
		if strings.Contains(text, secret) {
			t.Errorf("the archive holds %s", secret)
		}
	}
	in := func(name string) string { return readFile(t, filepath.Join(dir, name)) }
	if got := strings.Count(in("logs/server/kernel.log"), "a driver says [redacted]"); got != len(secrets) {
		t.Errorf("the kernel's log is:\n%s", in("logs/server/kernel.log"))
	}
	wantContains(t, "the server's log", in("logs/server/node.log"), "joined as server")
	wantContains(t, "the blocked node's log", in("logs/blocked/node.log"), string(reason.DataDiskMissing))
	wantContains(t, "what is missing", in("missing.txt"), "gone, which does not answer")
	wantContains(t, "the versions", in("versions.json"), "proleImage", `"k3s": "v1.`)
	if status := fromJSON[operator.Report](t, filepath.Join(dir, "status.json")); len(status.Machines) != 2 ||
		status.Machines[0].Serial != "" || status.Machines[0].IDs != nil {
		t.Errorf("the status is %+v", status)
	}
	if health := fromJSON[operator.HealthReport](t, filepath.Join(dir, "health.json")); len(health.Findings) == 0 {
		t.Error("health finds nothing wrong")
	}

	s.Must(os.Remove(filepath.Join(project, "two.txt")))
	_, text = support()
	if strings.Contains(text, "MARKED") || !strings.Contains(text, "all logs, since a secret that cannot be read") {
		t.Errorf("with a secret that cannot be read, the archive is:\n%s", text)
	}
}
