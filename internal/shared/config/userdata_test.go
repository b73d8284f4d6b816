package config

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func withUserData(t *testing.T, content string) (*Config, error) {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "user-data"), []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return Parse([]byte("cloud-init: {user-data: user-data}"), filepath.Join(dir, "prole.yaml"))
}

func gzipped(text string) string {
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	_, _ = z.Write([]byte(text))
	_ = z.Close()
	return packed.String()
}

// archiveOf takes each part as its headers, an empty line and its content.
func archiveOf(parts ...string) string {
	return "Content-Type: multipart/mixed; boundary=\"b\"\nMIME-Version: 1.0\n\n--b\n" + strings.Join(parts,
		"\n--b\n") + "\n--b--\n"
}

func inBase64(mediaType, content string) string {
	return "Content-Type: " + mediaType + "\nContent-Transfer-Encoding: base64\n\n" +
		base64.StdEncoding.EncodeToString([]byte(content))
}

const (
	cloudConfig = "#cloud-config\nruncmd:\n  - echo hunter2\n"
	shellScript = "#!/bin/sh\n\techo hunter2\n"
)

var soundUserData = []string{
	cloudConfig, shellScript, "#cloud-config\n# nothing yet\n", "\n #Cloud-Config\n{\"runcmd\": []}",
	"#cloud-config\na: &a {b: 1}\nc: {<<: *a, b: 2}\nd: 1\nd: !!binary AA==\n",
	"#cloud-config\n#\ttab\na: \"\t\"\nb: |\n  \tfirst\n  all:\n  \ttrue\n",
	"#!/bin/sh\nexit\n\xff\x00\r\n", "#cloud-boothook\necho\n", "#include\nhttps://a.invalid/b\n",
	"#include-once\nhttps://a.invalid/b\n",
	"#part-handler\ndef list_types(): return []\n",
	"#cloud-config-archive\n- {type: text/cloud-config, content: 'a: b'}\n",
	"#cloud-config-jsonp\n[{\"op\": \"add\", \"path\": \"/a\", \"value\": 1}]",
	"## template: jinja\n#cloud-config\n{% if v1.distro %}\na: {{ v1.distro }}\n{% endif %}\n",
	archiveOf("Content-Type: text/cloud-config\n\nruncmd: []", "\n"+shellScript,
		inBase64("application/x-gzip", gzipped(cloudConfig))),
	archiveOf("Content-Type: text/x-shellscript-per-boot\n\n"+shellScript, "\n#part-handler\n",
		"Content-Type: text/mine\n\nx"),
	strings.TrimSuffix(archiveOf("\n"+cloudConfig), "--b--\n"),
}

func TestUserDataThatCloudInitTakesIsPassedOn(t *testing.T) {
	for _, content := range soundUserData {
		if c, err := withUserData(t, content); err != nil || string(c.CloudInit.Content) != content {
			t.Errorf("%q is refused or changed: %v", content, err)
		}
	}
}

func TestUserDataAsEditorsSaveIt(t *testing.T) {
	for _, clean := range []string{cloudConfig, shellScript, archiveOf("\n" + shellScript)} {
		crlf := strings.ReplaceAll(clean, "\n", "\r\n")
		utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
		for _, saved := range []string{"\ufeff" + clean, crlf, strings.ReplaceAll(clean, "\n", "\r"), utf16,
			gzipped(crlf)} {
			if c, err := withUserData(t, saved); err != nil || string(c.CloudInit.Content) != clean {
				t.Errorf("%q does not become %q: %v", saved, clean, err)
			}
		}
	}
}

var ignoredUserData = map[string]string{
	"runcmd:\n  - echo hunter2\n": "user-data:1: cloud-init.user-data: " +
		"does not begin with #cloud-config",
	"\n# cloud-config\nruncmd: []\n":                  "user-data:2: cloud-init.user-data: does not begin",
	"\n":                                              "is empty",
	"#cloud-config\na:\n\t- b\nc: d\n":                "user-data:3: cloud-init.user-data: has a tab",
	"---\n" + cloudConfig:                             "does not begin",
	gzipped("echo hunter2"):                           "does not begin",
	gzipped(cloudConfig)[:20]:                         "cannot read",
	"#cloud-config\nruncmd:\n\t- echo hunter2\n":      "user-data:3: cloud-init.user-data: has a tab",
	"#cloud-config\na: b\nc:\thunter2\nd: e\n":        "user-data:3: cloud-init.user-data: has a tab",
	"#cloud-config\nusers:\n\tname: hunter2\n":        "user-data:3: cloud-init.user-data: has a tab",
	"#cloud-config\na:\n   b: 1\n  c: hunter2\n":      "user-data:4: cloud-init.user-data: is not valid YAML",
	"#cloud-config\npassword: *hunter2\n":             "names no anchor",
	"#cloud-config\npassword: !hunter2\n":             "reads as a tag",
	"#cloud-config\na: &x 1\nb: &x 2\n":               "user-data:3: cloud-init.user-data: sets an anchor",
	"#cloud-config\na: {{ hunter2 }}\n":               "## template: jinja",
	"#cloud-config\na: caf\xe9\n":                     "UTF-8",
	"#cloud-config\n- hunter2\n":                      "is not a set of",
	cloudConfig + "---\n" + cloudConfig:               "second YAML document",
	"#cloud-config\na: &a [*a]\n":                     "its own anchor",
	"#cloud-config-archive\na: b\n":                   "a list of parts",
	"#cloud-config-jsonp\n[{op: add}]":                "JSON patch",
	"## template: jinja\na: {{ b }}\n":                "user-data:2: cloud-init.user-data: does not begin",
	archiveOf("\n"+shellScript, "\nruncmd: []"):       "line 1 of its part 2 does not begin",
	archiveOf("Content-Type: text/yaml\n\na: b"):      `has the type "text/yaml"`,
	archiveOf(inBase64("text/cloud-config", "a:\tb")): "has a tab",
	strings.Replace(archiveOf("\n#!"), `"b"`, "c", 1): "damaged MIME archive",
}

func TestUserDataThatCloudInitWouldIgnoreIsRefused(t *testing.T) {
	for content, want := range ignoredUserData {
		_, err := withUserData(t, content)
		if err == nil || len(faultsOf(t, err)) != 1 || !strings.Contains(err.Error(), want) ||
			strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q\ngot %v\nwant one fault with %q", content, err, want)
		}
	}
	if _, err := withUserData(t, gzipped(cloudConfig+strings.Repeat("\n", maxUserData))); err == nil ||
		!strings.Contains(err.Error(), "16 MiB") {
		t.Errorf("past the limit: %v", err)
	}
}
