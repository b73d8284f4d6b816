package imagebuild

import (
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/image/nodebin"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const (
	adaKey   = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB ada@laptop"
	graceKey = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIC grace@desk"

	plainConfig = "version: 1\nuser: {name: ada, ssh-keys: [" + adaKey + "]}\n"
)

// workspace is a project directory with its own cache, and a site in place of the internet.
type workspace struct {
	t     *testing.T
	dir   string
	cache string
	site  *site.Site
}

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "node-binaries")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	for _, arch := range []string{"amd64", "arm64", "arm"} {
		if err := os.WriteFile(filepath.Join(dir, "prole-firstboot-"+arch), program(arch, "node"), 0o644); err != nil {
			panic(err)
		}
	}
	if err := os.Setenv(nodebin.DirEnv, dir); err != nil {
		panic(err)
	}
	m.Run()
}

func program(arch, name string) []byte { return fmt.Appendf(fixture.ELF(arch), "%32s", name) }

func newWorkspace(t *testing.T, configText string) *workspace {
	w := &workspace{t: t, dir: t.TempDir(), cache: t.TempDir(), site: site.New(t)}
	w.write("prole.yaml", []byte(configText))
	return w
}

func (w *workspace) path(name string) string { return filepath.Join(w.dir, name) }

func (w *workspace) write(name string, data []byte) string {
	w.t.Helper()
	must(w.t, os.WriteFile(w.path(name), data, 0o644))
	return w.path(name)
}

// local returns the options that build a fixture with a local k3s.
func (w *workspace) local(layout fixture.Layout, base, output string) Options {
	o := w.options(layout.Board(), output)
	o.Base, o.K3s = base, w.write("k3s", program(layout.Arch(), "k3s"))
	return o
}

func (w *workspace) options(boardName, output string) Options {
	board, err := boards.Lookup(boardName)
	must(w.t, err)
	return Options{
		Board: board, Role: config.RoleAuto, Output: w.path(output), Log: io.Discard,
		Client: &download.Client{Mirror: w.site.URL, RetryDelay: time.Millisecond},
	}
}

// try builds as one run of the command does, reading the project afresh.
func (w *workspace) try(o Options) (*Result, error) {
	w.t.Helper()
	var err error
	o.Project, err = project.Start(w.path("prole.yaml"), nil)
	must(w.t, err)
	o.Cache, err = download.OpenCache(w.cache)
	must(w.t, err)
	defer o.Cache.Close()
	return Build(w.t.Context(), o)
}

func (w *workspace) build(o Options) *Result {
	w.t.Helper()
	result, err := w.try(o)
	must(w.t, err)
	return result
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func digest(t *testing.T, path string) string {
	t.Helper()
	f, err := os.Open(path)
	must(t, err)
	defer f.Close()
	sum := crc32.NewIEEE() // images are large, and nothing here is forged
	_, err = io.Copy(sum, f)
	must(t, err)
	return fmt.Sprintf("%x", sum.Sum(nil))
}

const directory = "<directory>"

// contents maps each path of an image to its content, as outside tools read it.
func contents(t *testing.T, image string) map[string]string {
	t.Helper()
	dir, files := os.DirFS(fixture.Extract(t, image)), map[string]string{}
	must(t, fs.WalkDir(dir, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir():
			files["/"+name] = directory
		case entry.Type() == fs.ModeSymlink:
			var target string
			target, err = fs.ReadLink(dir, name)
			files["/"+name] = "-> " + target
		default:
			var data []byte
			data, err = fs.ReadFile(dir, name)
			files["/"+name] = string(data)
		}
		return err
	}))
	return files
}
