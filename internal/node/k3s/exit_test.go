package k3s

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"
)

// exitsOf has a k3s end with each of these outputs in turn, as systemd 257 records it, and then start once more.
func exitsOf(t *testing.T, i Install, outputs ...string) Exits {
	const starting = "Starting k3s.service - Lightweight Kubernetes (server)...\n" +
		`time="2026-01-02T03:04:05Z" level=info msg="Starting k3s v1.36.4+k3s1"` + "\n"
	var journal string
	for n, output := range outputs {
		journal += fmt.Sprintf(`%s%s
k3s.service: Main process exited, code=exited, status=1/FAILURE
k3s.service: Failed with result 'exit-code'.
k3s.service: Scheduled restart job, restart counter is at %d.
`, starting, output, n+1)
	}
	i.Run = func(context.Context, string, ...string) ([]byte, error) { return []byte(journal + starting), nil }
	return i.RecentExits(t.Context(), "k3s.service", time.Minute)
}

func fatal(message string) string {
	return fmt.Sprintf(`time="2026-01-02T03:04:05Z" level=fatal msg=%q`, message)
}

func TestWhyK3sExits(t *testing.T) {
	const bySystemd = "Main process exited, code=exited, status=1/FAILURE"
	const withURL = `failed to get CA certs: Get "https://127.0.0.1:6444/cacerts"`
	for output, want := range map[string]string{
		fatal("invalid node-ip: \"x\"\nsecond line"):                          `invalid node-ip: "x" second line`,
		"Error: unknown flag: --pods\n" + fatal("kubelet exited"):             "unknown flag: --pods",
		`time="" level=error msg="Shutdown request received: no route"`:       "Shutdown request received: no route",
		`E0102 03:04:05.6 7 run.go:72] "command failed" err="bad cgroup"`:     "bad cgroup",
		"F0102 03:04:05.6 7 server.go:9] leaderelection lost":                 "leaderelection lost",
		"panic: freepages: failed\n\ngoroutine 1 [running]:":                  "panic: freepages: failed",
		`time="" level=error msg="Failed to ping: level=fatal msg=\"inner\""`: bySystemd,
		fatal(strings.Repeat("long ", 1000)):                                  strings.Repeat("long ", maxExitText/5),
		fatal(withURL):                                                        withURL,
	} {
		if got := exitsOf(t, newInstall(t), fatal("an earlier cause"), output); got != (Exits{2, want}) {
			t.Errorf("%.80s: got %+v", output, got)
		}
	}
	if got := exitsOf(t, newInstall(t)); got != (Exits{}) {
		t.Errorf("a k3s that is starting: %+v", got)
	}
}

func TestK3sErrorHoldsNoSecret(t *testing.T) {
	i := newInstall(t)
	put(t, i, tokenFile, "K10abc::server:hush-token\n", 0)
	put(t, i, agentTokenFile, "hush-agent\n", 0)
	put(t, i, rotationFile, "hush-new hush-old\n", 0)
	put(t, i, nodePasswordFile, "hush-node\n", 0)
	put(t, i, configFile, `etcd-s3-secret-key: "hush \"s3\""
secrets-encryption: true
datastore-endpoint: postgres://k3s:hushA/hushB@db:5432/k3s
vpn-auth: name=tailscale,joinKey=hush-vpn
`, 0)
	put(t, i, configFile+".d/mine.yaml", "etcd-s3-access-key: >\n  hush-drop-in\n", 0)
	put(t, i, registriesFile, "configs: {r: {auth: {username: me, password: hush-registry}}}", 0)
	put(t, i, "/etc/systemd/system/k3s.service.env", "AWS_SECRET_ACCESS_KEY='hush-env'\n", 0)
	for _, leak := range []string{
		"hush-token", "hush-agent", "hush-new", "hush-old", "hush-node", `hush "s3"`, `hush \"s3\"`, "hush-vpn",
		"hush-drop-in", "hush-registry", "hush-env", `invalid port ":hushA" after host`,
		"mysql://root:hush@tcp(db:3306)/k3s", "https://me:hush@proxy", "--token=hush", "abcdef.hush456789abcdef",
		"K10" + strings.Repeat("0", 64) + "::node:hush", "cannot unmarshal !!str `hush-re...` into auth",
		strings.Repeat("x", maxExitText-20) + "hush-registry",
	} {
		got := exitsOf(t, i, fatal("it is true: "+leak+" ends")).Last
		if strings.Contains(got, "hush") || !strings.HasPrefix(got, "it is true: ") {
			t.Errorf("%s is shown as %q", leak, got)
		}
	}
}
