package imagebuild

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/lab/fixture"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

func (w *workspace) publishAddons() {
	w.site.Calico("v3.32.1", "")
	w.site.Flux("v2.9.5", "")
}

func TestAddonsExamplesBuild(t *testing.T) {
	t.Parallel()
	configs, err := filepath.Glob("../examples/*/" + project.DefaultConfig)
	must(t, err)
	entries, err := os.ReadDir("../examples")
	must(t, err)
	if len(configs) != len(entries) || len(configs) == 0 {
		t.Fatalf("examples/ has %d entries, and the configs %v", len(entries), configs)
	}
	world := newWorkspace(t, "")
	world.publish(oldK3s)
	world.publishAddons()
	world.publishTailscale("1.102.5", "arm64")
	world.site.Charts("https://stefanprodan.github.io/podinfo", "podinfo", "", "6.9.0")
	world.site.Charts("https://charts.longhorn.io", "longhorn", "", "1.9.0")
	for _, example := range configs {
		t.Run(filepath.Base(filepath.Dir(example)), func(t *testing.T) {
			// What `validate` does.
			cfg, err := config.Load(example)
			must(t, err)
			must(t, addons.Check(cfg, example))

			w := &workspace{t: t, dir: t.TempDir(), cache: world.cache, site: world.site}
			must(t, os.CopyFS(w.dir, os.DirFS(filepath.Dir(example))))
			o := w.options("rpi4", "out.img")
			w.build(o)
			report, err := Inspect(t.Context(), o.Output, nil)
			must(t, err)
			if has := strings.Contains(string(read(t, example)), "\naddons:"); report.Node.Cluster != cfg.Cluster ||
				has != (report.Node.Addons != nil) {
				t.Errorf("the image is of the cluster %s, with the add-ons %v", report.Node.Cluster, report.Node.Addons)
			}
		})
	}
}

func TestAddonsGoOnlyIntoServersImages(t *testing.T) {
	t.Parallel()
	w := newWorkspace(t, plainConfig+"addons: {calico: {}, vip: {address: 192.0.2.9}, "+
		"flux: {url: 'https://git.invalid/fleet', password: hunter2}}")
	w.publishAddons()
	layout := fixture.RaspiOSTrixie
	o := w.local(layout, fixture.Build(t, layout), "auto.img")
	warns := func(o Options) bool {
		return slices.ContainsFunc(w.build(o).Warnings, func(s string) bool {
			return strings.Contains(s, "carries the secrets of flux")
		})
	}
	if !warns(o) {
		t.Error("nothing says that auto images carry secrets")
	}
	files := contents(t, o.Output)
	if inode := fixture.Stat(t, o.Output, addonfile.Path); inode.Mode.Perm() != 0o600 || inode.UID != 0 {
		t.Errorf("the bundle is %+v", inode)
	}
	for _, want := range []string{"flannel-backend: none", "disable-network-policy", "- 192.0.2.9"} {
		if !strings.Contains(files[paths.Manifest], want) {
			t.Errorf("the node manifest lacks %q", want)
		}
	}
	pinned := string(read(t, w.path("prole.lock")))
	files["the lock"] = pinned
	for path, content := range files {
		if strings.Contains(content, "hunter2") {
			t.Errorf("%s has the password", path)
		}
	}

	o.Role, o.DryRun = config.RoleInit, true
	if warns(o) {
		t.Error("a server's image gets the warning that is for auto images")
	}

	// On top of the first image, so that its bundle must go.
	o.Role, o.DryRun, o.Base, o.Output = config.RoleAgent, false, o.Output, w.path("agent.img")
	if warns(o) || contents(t, o.Output)[addonfile.Path] != "" {
		t.Error("an agent's image carries the add-ons")
	}
	if now := string(read(t, w.path("prole.lock"))); now != pinned || !strings.Contains(now, "tigera-operator.yaml") {
		t.Errorf("the lock has lost the add-ons' pins:\n%s", now)
	}
}
