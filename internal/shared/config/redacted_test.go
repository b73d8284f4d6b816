package config

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/redact"
)

const markedConfig = "testdata/marked/prole.yaml"

func TestRedactShowsNoSecretAndKnowsEach(t *testing.T) {
	t.Setenv("MARKED_ENV", "MARKED-env")
	r, err := Redact(markedConfig)
	if err != nil || len(r.Unread) > 0 {
		t.Fatal(err, r.Unread)
	}
	var shown Config
	if err := yaml.Unmarshal(r.YAML, &shown); err != nil || strings.Contains(string(r.YAML), "MARKED") {
		t.Fatalf("%v\n%s", err, r.YAML)
	}
	for _, want := range []string{
		"servers: 3", "name: pi1", "cgroup_enable=memory", "10.42.0.0/16", "v=2", "path: /etc/two", "//nas/share",
		"https://mirror.example.com/", "etcd-s3-secret-key", "api.example.com", "timeout: 5m0s", "ro,username=me",
	} {
		if !strings.Contains(string(r.YAML), want) {
			t.Errorf("%q is not shown:\n%s", want, r.YAML)
		}
	}

	marks, files := []string{"MARKED-env", "MARKED-login", "MARKED-encoded"}, os.DirFS("testdata/marked")
	if err := fs.WalkDir(files, ".", func(path string, _ fs.DirEntry, err error) error {
		content, _ := fs.ReadFile(files, path) // a directory has none
		marks = append(marks, regexp.MustCompile(`MARKED-[a-z0-9-]+`).FindAllString(string(content), -1)...)
		return err
	}); err != nil {
		t.Fatal(err)
	}
	secrets := redact.New(r.Secrets...)
	for _, mark := range marks {
		if got := secrets.Known(mark); got != redact.Mark && mark != "MARKED-comment" {
			t.Errorf("a log would show %s as %s", mark, got)
		}
	}
	const needed = "pi1 of home mounts /mnt/nas for home-assistant-0 at 10.42.0.7, from mirror.example.com"
	if got := secrets.Known(needed); got != needed {
		t.Errorf("got %s", got)
	}
}

func TestRedactSaysWhichSecretItCannotRead(t *testing.T) {
	t.Setenv("MARKED_ENV", "")
	r, err := Redact(markedConfig)
	if err != nil || len(r.Unread) != 1 || !strings.HasPrefix(r.Unread[0], "tailscale.auth-key") {
		t.Errorf("got %q, %v", r.Unread, err)
	}
}

func TestRedactKnowsSecretsInOtherForms(t *testing.T) {
	const source, manifest = "files: [{path: /a, source: file}]", "addons: {manifests: [file]}"
	mount := func(options string) string {
		return "storage: {mounts: [{path: /mnt/a, device: //nas/a, options: '" + options + "'}]}"
	}
	for name, tc := range map[string]struct{ config, file, inLog string }{
		"cifs's short key":     {mount("pass=ab,,hunter"), "", "ab,,hunter"},
		"cifs's user%password": {mount("user=me%hunter"), "", "me%hunter"},
		"a kernel's argument":  {`kernel-args: ['wifi.psk="a hunter b"']`, "", "a hunter b"},
		"quoted in JSON":       {"wifi: {ssid: a, country: SE, password: 'hunter&'}", "", `hunter\u0026`},
		"a file in Latin-1":    {source, "# caf\xe9\nPASSWORD=hunter\n", "hunter"},
		"a file of XML":        {source, "<db><password>hunter</password></db>", "hunter"},
		"a quoted variable":    {manifest, "env:\n- name: \"DB_PASSWORD\"\n  value: hunter\n", "hunter"},
		"a manifest in JSON":   {manifest, "{\n\"name\": \"DB_PASSWORD\",\n\"value\": \"hunter\"\n}", "hunter"},
		"a chart's value":      {"addons: {charts: [{name: a, values: {password: hunter}}]}", "", "hunter"},
		"a login in a key":     {"registries: {mirrors: {'me:hunter@example.com': {}}}", "", "hunter"},
		"a database's URL":     {"k3s: {server: {datastore-endpoint: 'postgres://db?password=hunter'}}", "", "hunter"},
		"a slash in a login":   {"addons: {flux: {url: 'https://me:hunter/2@example.com/a'}}", "", "hunter/2"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			for path, content := range map[string]string{"prole.yaml": tc.config, "file": tc.file} {
				if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			r, err := Redact("prole.yaml")
			if err != nil || len(r.Unread) > 0 {
				t.Fatal(err, r.Unread)
			}
			archive := string(r.YAML) + redact.New(r.Secrets...).All("\nhas "+tc.inLog)
			if strings.Contains(archive, "hunter") {
				t.Error(archive)
			}
		})
	}
}
