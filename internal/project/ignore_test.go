package project

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// added is what the real git takes of a folder.
func added(t *testing.T, dir string) []string {
	t.Helper()
	var out []byte
	for _, args := range [][]string{{"init", "-q"}, {"add", "."}, {"ls-files", "-z"}} {
		cmd := exec.Command(labtest.Tool(t, "git"), args...)
		cmd.Dir, cmd.Env = dir, []string{"HOME=" + t.TempDir(), "GIT_CONFIG_NOSYSTEM=1"}
		var err error
		out, err = cmd.Output()
		must(t, err)
	}
	return strings.Split(strings.TrimSuffix(string(out), "\x00"), "\x00")
}

func TestGitTakesNoSecret(t *testing.T) {
	for name, own := range map[string]string{
		"none": "", "no last newline": "notes.txt", "from Windows": "\ufeffnotes.txt\r\n",
		"UTF-16": "\xff\xfea\x00\r\x00\n\x00", "a list of what to take": "*\n!*/\n!*.*\nnotes.txt\n",
		"a comment": "# prole.key\nnotes.txt\n",
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			at := func(name string) string { return filepath.Join(dir, name) }
			put := func(name, text string) { must(t, os.WriteFile(at(name), []byte(text), 0o600)) }
			if own != "" {
				put(ignoreFile, own)
			}
			if strings.Contains(own, "notes.txt") {
				put("notes.txt", "")
			}
			must(t, os.Mkdir(at("out"), 0o755))
			p := start(t, dir)
			must(t, p.Save(io.Discard, at("out/my [1].raw"), filepath.Join(t.TempDir(), "elsewhere.img")))
			cred, err := p.Key.OperatorCredential()
			must(t, err)
			next, err := p.NextKey(cred)
			must(t, err)
			_, err = p.UseKey(next)
			must(t, err)
			_, err = p.DeployKey(true, io.Discard)
			must(t, err)
			for _, name := range []string{OperatorFile, "prole-operator-ada.pem", "prole.key.new", ".prole.key.tmp123",
				"prole-rpi4.img", "prole-x86-agent.img.xz", "prole-x86.tar.gz", "out/my [1].raw", "out/my 1.raw"} {
				put(name, "")
			}
			want := []string{ignoreFile, "out/my 1.raw", "prole.lock", "prole.schema.json", "prole.yaml"}
			if got := added(t, dir); !slices.Equal(got, want) {
				t.Errorf("git takes %q", got)
			}

			var log strings.Builder
			p.IgnoreSecrets(&log, at("out/my [1].raw"))
			text, err := os.ReadFile(at(ignoreFile))
			if err != nil || log.Len() > 0 || !strings.HasPrefix(string(text), own) ||
				strings.Contains(string(text), "elsewhere") {
				t.Errorf("a second run says %q, and leaves %q (%v)", log.String(), text, err)
			}
		})
	}
}

func TestGitTakesNoSecretThatTheConfigNames(t *testing.T) {
	dir := t.TempDir()
	const key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB"
	for name, text := range map[string]string{
		"#wi fi": "password", "ups.conf": "password", "motd": "hello", "me.pub": key, DefaultConfig: `
user: {ssh-keys: [{file: me.pub}]}
wifi:
  - {ssid: attic, password: {file: "#wi fi"}, country: US}
  - {ssid: cellar, password: {file: "./#wi fi"}}
files: [{path: /etc/motd, source: motd}]
nodes: [{name: pi3, files: [{path: /etc/nut/ups.conf, source: ups.conf, mode: "0640"}]}]
`} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	p, err := Start(filepath.Join(dir, DefaultConfig), nil)
	must(t, err)
	must(t, p.Save(io.Discard))
	if got := added(t, dir); !slices.Equal(got, []string{ignoreFile, "me.pub", "motd", "prole.lock", "prole.yaml"}) {
		t.Errorf("git takes %q", got)
	}
}

func TestAnIgnoreFileThatGitCannotReadIsTold(t *testing.T) {
	dir := t.TempDir()
	if err := os.Symlink("shared", filepath.Join(dir, ignoreFile)); err != nil {
		t.Skip(err)
	}
	var log strings.Builder
	must(t, start(t, dir).Save(&log))
	if !strings.Contains(log.String(), "warning: keep prole.key*") {
		t.Errorf("it says %q", log.String())
	}
}
