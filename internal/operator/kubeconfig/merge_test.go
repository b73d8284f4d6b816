//go:build unix

package kubeconfig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

const work = `apiVersion: v1
kind: Config
current-context: work
clusters:
- name: work
  cluster: {server: "https://work.example", certificate-authority: ca.crt}
contexts:
- name: work
  context: {cluster: work, user: work, namespace: web, extensions: [{name: tool, extension: {colour: teal}}]}
users:
- name: work
  user:
    exec: {apiVersion: client.authentication.k8s.io/v1, command: ./login, interactiveMode: Never}
`

func put(t *testing.T, text string, mode os.FileMode) string {
	path := filepath.Join(t.TempDir(), "config")
	ok(t, os.WriteFile(path, []byte(text), mode))
	ok(t, os.Chmod(path, mode))
	return path
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func text(path string) string { return string(must(os.ReadFile(path))) }

func TestMergeKeepsTheRest(t *testing.T) {
	for name, old := range map[string]string{"plain": work,
		"from Windows": "\ufeff" + strings.ReplaceAll(work, "\n", "\r\n"), "framed": "---\n" + work + "---\n"} {
		path := put(t, old, 0o644)
		if merged, err := newLogin().Merge(t.Context(), []string{path}); err != nil ||
			merged != (Merged{path, "work", true, false}) {
			t.Fatalf("%s: %+v, %v", name, merged, err)
		}
		for _, want := range []string{"certificate-authority: ca.crt", "command: ./login", "colour: teal",
			"namespace: web", "current-context: work", "name: attic\n"} {
			if !strings.Contains(text(path), want) {
				t.Errorf("%s lacks %q:\n%s", name, want, text(path))
			}
		}
		mode, left := must(os.Stat(path)).Mode(), must(os.ReadDir(filepath.Dir(path)))
		if mode != 0o600 || len(left) != 1 {
			t.Errorf("%s has mode %s, among %v", name, mode, left)
		}
	}
}

func TestMergeFollowsKubectlThroughAList(t *testing.T) {
	missing, empty, busy := filepath.Join(t.TempDir(), "new/config"), put(t, "", 0o600), put(t, work, 0o600)
	pipe := filepath.Join(t.TempDir(), "pipe")
	ok(t, syscall.Mkfifo(pipe, 0o600))
	t.Setenv("KUBECONFIG", strings.Join([]string{pipe, missing, "", empty, busy}, ":"))
	if merged := must(newLogin().Merge(t.Context(), Paths())); merged != (Merged{empty, "work", false, false}) ||
		text(busy) != work {
		t.Errorf("at first: %+v", merged)
	}

	// It is renewed where it is, with the namespace that the user gave it.
	config := must(clientcmd.LoadFromFile(empty))
	config.Contexts["attic"].Namespace = "media"
	ok(t, clientcmd.WriteToFile(*config, empty))
	moved := newLogin()
	moved.cluster.Server = "https://192.0.2.2:6443"
	must(moved.Merge(t.Context(), []string{busy, empty}))
	if got := text(empty); !strings.Contains(got, "192.0.2.2") || strings.Contains(got, "192.0.2.1") ||
		!strings.Contains(got, "media") || text(busy) != work {
		t.Errorf("after the renewal:\n%s", got)
	}

	merged := must(newLogin().Merge(t.Context(), []string{missing, pipe}))
	if merged != (Merged{missing, "attic", false, false}) {
		t.Errorf("with no file yet: %+v", merged)
	}
	if _, err := newLogin().Merge(t.Context(), []string{pipe}); hint.Next(err) == "" ||
		must(os.Stat(pipe)).Mode().IsRegular() {
		t.Errorf("with no plain file: %v", err)
	}
}

func TestMergeWritesThroughLinks(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	ok(t, os.MkdirAll("dotfiles/kube", 0o755))
	ok(t, os.Symlink("dotfiles/kube", "kube"))
	ok(t, os.Symlink("../real", "kube/config"))
	ok(t, os.Symlink(filepath.Join(dir, "kube/config"), "config"))
	// The link dangles at first.
	for _, name := range []string{"first", "second"} {
		l := newLogin()
		l.Context = name
		must(l.Merge(t.Context(), []string{"config"}))
	}
	if got := must(clientcmd.LoadFromFile("dotfiles/real")); len(got.Contexts) != 2 ||
		must(os.Readlink("kube/config")) != "../real" {
		t.Errorf("the target has %v", got.Contexts)
	}
}

func TestMergeKeepsTheOwner(t *testing.T) {
	path := put(t, work, 0o600)
	if os.Chown(path, 4242, 4243) != nil {
		t.Skip("needs root")
	}
	must(newLogin().Merge(t.Context(), []string{path}))
	if stat := must(os.Stat(path)).Sys().(*syscall.Stat_t); stat.Uid != 4242 || stat.Gid != 4243 {
		t.Errorf("the owner is %d:%d", stat.Uid, stat.Gid)
	}
}

func TestMergesAtOnceLoseNothing(t *testing.T) {
	path := put(t, work, 0o600)
	errs := make([]error, 4)
	var wg sync.WaitGroup
	for i := range errs {
		l := newLogin()
		l.Context = fmt.Sprint("context", i)
		wg.Go(func() { _, errs[i] = l.Merge(t.Context(), []string{path}) })
	}
	wg.Wait()
	for i, err := range errs {
		if there := strings.Contains(text(path), fmt.Sprint("context", i)); there != (err == nil) {
			t.Errorf("context %d is there: %t, after %v", i, there, err)
		}
	}
}

func TestMergeRefusesAndChangesNothing(t *testing.T) {
	locked := put(t, work, 0o600)
	ok(t, os.WriteFile(locked+".lock", nil, 0))
	for path, want := range map[string]string{
		put(t, work+"  - [", 0o600):                              "cannot be read",
		put(t, "apiVersion: v1\nkind: Pod\n", 0o600):             "cannot be read",
		put(t, "version: 1\ncluster: attic\n", 0o600):            "would be lost",
		put(t, work+work, 0o600):                                 "would be lost",
		put(t, work+"---\n"+work, 0o600):                         "more than one",
		put(t, strings.ReplaceAll(work, "work", "attic"), 0o600): "another cluster",
		put(t, work, 0o400):                                      "read-only",
		locked:                                                   "locked",
	} {
		before := text(path)
		if _, err := newLogin().Merge(t.Context(), []string{path}); hint.Next(err) == "" ||
			!strings.Contains(err.Error(), want) || text(path) != before {
			t.Errorf("want %q, got %v, for:\n%s", want, err, before)
		}
		if _, err := os.Stat(path + ".lock"); (err == nil) != (path == locked) {
			t.Errorf("the lock after %q: %v", want, err)
		}
	}
}
