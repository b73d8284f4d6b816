//go:build linux && e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/lab/site"
	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// addonScene has a real API server with the real CRDs. The operators cannot
// run here, so the test plays their part, and that of Kubernetes's controllers.
type addonScene struct {
	*scenario.Scene
	t    *testing.T
	site *site.Site
	crds string
}

const noControllers = "disable-scheduler: true, disable-controller-manager: true"

func newAddonScene(t *testing.T) *addonScene {
	crds := labtest.Shared(t, "testdata/crds")
	s := &addonScene{newScene(t, ""), t, site.New(t), crds}
	s.site.Calico("v3.32.1", crds)
	s.site.Flux("v2.9.5", crds)
	return s
}

// write puts a file beside the config.
func (s *addonScene) write(name, content string) string {
	path := filepath.Join(filepath.Dir(s.Config), name)
	s.Must(os.WriteFile(path, []byte(content), 0o644))
	return path
}

// render configures the project, and returns the bundle that a build would put into a server's image.
func (s *addonScene) render(settings string) string {
	s.t.Helper()
	s.Configure(settings)
	p, err := project.Open(s.Config)
	s.Must(err)
	cache, err := download.OpenCache(s.t.TempDir())
	s.Must(err)
	defer cache.Close()
	result, err := addons.Render(s.t.Context(),
		addons.Options{Project: p, Client: &download.Client{Mirror: s.site.URL}, Cache: cache, Log: io.Discard})
	s.Must(err)
	return string(result.Bundle)
}

// awaitAddon waits until `status --json` has an add-on in a state, with each of the words in its step or its detail.
func (s *addonScene) awaitAddon(name string, state protocol.AddonState, words ...string) (found protocol.Addon) {
	s.t.Helper()
	s.Await(fmt.Sprint(name, " is ", state, " ", words), func() error {
		out, err := s.CLI("status", "--json")
		var report struct{ Addons []protocol.Addon }
		if err := cmp.Or(err, json.Unmarshal([]byte(out), &report)); err != nil {
			return err
		}
		for _, found = range report.Addons {
			ok := found.Name == name && found.State == state
			for _, word := range words {
				ok = ok && strings.Contains(found.Step+": "+found.Detail, word)
			}
			if ok {
				return nil
			}
		}
		return fmt.Errorf("the add-ons are %+v", report.Addons)
	})
	return found
}

// setStatus does what an object's controller would.
func (s *addonScene) setStatus(namespace, object, status string) {
	s.t.Helper()
	s.MustKubectl("-n", namespace, "patch", object, "--subresource=status", "--type=merge",
		"-p", `{"status": {`+status+`}}`)
}

func conditionJSON(kind, status, message string) string {
	return fmt.Sprintf(`{"type": %q, "status": %q, "reason": "Played", "message": %q, `+
		`"lastTransitionTime": "2026-01-01T00:00:00Z"}`, kind, status, message)
}

func (s *addonScene) setCondition(namespace, object, kind, status, message string) {
	s.t.Helper()
	s.setStatus(namespace, object, `"conditions": [`+conditionJSON(kind, status, message)+`]`)
}

func (s *addonScene) setTigeraStatus(name, kind, message string) {
	s.t.Helper()
	apply(s.Scene, fmt.Sprintf("apiVersion: operator.tigera.io/v1\nkind: TigeraStatus\nmetadata: {name: %s}\n"+
		"status: {conditions: [%s]}", name, conditionJSON(kind, "True", message)))
}

// finishHelmJob does what k3s's Helm controller and its Job would.
func (s *addonScene) finishHelmJob(chart string) {
	s.t.Helper()
	s.MustKubectl("-n", "kube-system", "create", "job", "helm-install-"+chart, "--image=stand-in.invalid/helm")
	s.setStatus("kube-system", "job/helm-install-"+chart, `"succeeded": 1, "startTime": "2026-01-01T00:00:00Z", `+
		`"completionTime": "2026-01-01T00:00:00Z", "conditions": [`+
		conditionJSON("SuccessCriteriaMet", "True", "")+","+conditionJSON("Complete", "True", "")+"]")
}

func (s *addonScene) field(namespace, object, path string) string {
	s.t.Helper()
	return s.MustKubectl("-n", namespace, "get", object, "--ignore-not-found", "-o", "jsonpath="+path)
}

func (s *addonScene) wantField(namespace, object, path, want string) {
	s.t.Helper()
	if got := s.field(namespace, object, path); got != want {
		s.t.Errorf("%s has %q at %s, want %q", object, got, path, want)
	}
}

func (s *addonScene) wantAbsent(namespace, object string) {
	s.t.Helper()
	s.wantField(namespace, object, "{.metadata.name}", "")
}

// awaitPasses lets a node's boot sequence run so many more times.
func (s *addonScene) awaitPasses(n *scenario.Native, more int64) {
	s.t.Helper()
	until := n.Passes() + more
	s.Await(n.Name+" has had time to act", func() error {
		if n.Passes() < until {
			return fmt.Errorf("it is at pass %d of %d", n.Passes(), until)
		}
		return nil
	})
}
