package addons

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// workspace is a project directory, with a site in place of the internet.
type workspace struct {
	t          *testing.T
	dir, cache string
	site       *site.Site
	log        strings.Builder
}

func newWorkspace(t *testing.T, config string) *workspace {
	w := &workspace{t: t, dir: t.TempDir(), cache: t.TempDir(), site: site.New(t)}
	w.site.Calico("v3.32.1", "")
	w.site.Flux("v2.9.5", "")
	w.write("prole.yaml", config)
	return w
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (w *workspace) write(name, content string) {
	path := filepath.Join(w.dir, name)
	must(w.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(w.t, os.WriteFile(path, []byte(content), 0o644))
}

func (w *workspace) read(name string) string {
	data, err := os.ReadFile(filepath.Join(w.dir, name))
	must(w.t, err)
	return string(data)
}

// complete reads the project afresh, as each build does.
func (w *workspace) complete(o Options) Options {
	w.t.Helper()
	var err error
	o.Project, err = project.Start(filepath.Join(w.dir, "prole.yaml"), nil)
	must(w.t, err)
	o.Cache, err = download.OpenCache(w.cache)
	must(w.t, err)
	w.t.Cleanup(func() { o.Cache.Close() })
	o.Client, o.Log = &download.Client{Mirror: w.site.URL, RetryDelay: time.Millisecond}, &w.log
	return o
}

func (w *workspace) try(o Options) (result Result, err error) {
	w.t.Helper()
	o = w.complete(o)
	result, err = Render(w.t.Context(), o)
	if err == nil && !o.DryRun {
		err = o.Project.Save(&w.log)
	}
	return result, err
}

// rendered is a bundle that has been read back.
type rendered struct {
	Result
	// outline has a line for each step, with the kinds of its objects.
	outline string
	// bodies are keyed as in "Secret flux-system/flux-system".
	bodies map[string]string
}

func (w *workspace) render(o Options) rendered {
	w.t.Helper()
	result, err := w.try(o)
	must(w.t, err)
	r, err := addonfile.Open(bytes.NewReader(result.Bundle))
	must(w.t, err)
	out := rendered{Result: result, bodies: map[string]string{}}
	for _, a := range r.Addons {
		for _, step := range a.Steps {
			out.outline += a.Name + " <" + a.After + "> " + step.Name + ":"
			for i := range step.Count {
				o, err := r.Object(step.First + i)
				must(w.t, err)
				out.outline += " " + strings.Replace(o.Kind, "CustomResourceDefinition", "CRD", 1)
				out.bodies[o.String()] = string(o.Body)
			}
			out.outline += "\n"
		}
	}
	return out
}

func wantContains(t *testing.T, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			t.Errorf("%q is not in:\n%.2000s", want, got)
		}
	}
}

func (w *workspace) wantError(wants ...string) {
	w.t.Helper()
	_, err := w.try(Options{})
	if err == nil {
		w.t.Errorf("no error, want %q", wants)
		return
	}
	text := err.Error() + "\n" + hint.Next(err)
	wantContains(w.t, text, wants...)
	if strings.Contains(text, "hunter2") {
		w.t.Errorf("the error shows a secret: %s", text)
	}
}
