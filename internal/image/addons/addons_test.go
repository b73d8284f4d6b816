package addons

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
)

const configMap = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\n"

func TestOrder(t *testing.T) {
	w := newWorkspace(t, `k3s: {server: {cluster-domain: home.test}}
addons:
  flux: {url: "https://git.invalid/fleet"}
  charts: [{name: a, repo: "https://charts.invalid"}, {name: b, chart: "https://charts.invalid/charts/a-1.0.0.tgz"}]
  manifests: [dir, "https://files.invalid/dir"]
  calico: {ebpf: true}
  vip: {address: 192.0.2.9}`)
	w.site.Charts("https://charts.invalid", "a", "", "1.0.0")
	w.site.Put("https://files.invalid/dir", []byte(`{"apiVersion": "v1", "kind": "List", `+
		`"items": [{"apiVersion": "x.test/v1", "kind": "X", "metadata": {"name": "x"}}]}`))
	w.write("dir/1.yml", "\ufeff# made on Windows\r\n---\r\n"+configMap+"--- # next\r\n")
	w.write("dir/deeper/2.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: a}}")
	w.write("dir/README.md", "text")
	w.write("dir/.git/x.json", "text")
	r := w.render(Options{})
	if want := `vip <> kube-vip: ServiceAccount Role RoleBinding ClusterRole ClusterRoleBinding DaemonSet
calico <> definitions: CRD CRD CRD Namespace
calico <> API endpoint: ConfigMap
calico <> operator: ServiceAccount Deployment
calico <> Felix: FelixConfiguration
calico <> installation: Installation
manifests/dir <calico> definitions: Namespace
manifests/dir <calico> objects: ConfigMap
manifests/dir#2 <manifests/dir> objects: X
charts/a <calico> install: HelmChart
charts/b <charts/a> install: HelmChart
flux <calico> definitions: Namespace CRD CRD
flux <calico> controllers: ServiceAccount Deployment ServiceAccount Deployment
flux <calico> repository: GitRepository
flux <calico> first sync: Kustomization
`; r.outline != want || r.Secrets != nil || r.Warnings != nil {
		t.Errorf("got %v, %v and\n%s", r.Secrets, r.Warnings, r.outline)
	}
	wantContains(t, r.bodies["Deployment flux-system/source-controller"], ".svc.home.test.")
	wantContains(t, r.bodies["Installation default"], `"cidr":"10.42.0.0/16"`,
		`"nodeAddressAutodetectionV4":{"kubernetes":"NodeInternalIP"}`)
}

func TestFelixGetsOnlyWhatItNeeds(t *testing.T) {
	const (
		ebpf, tailnet  = "addons: {calico: {ebpf: true}}\n", "tailscale: {auth-key: tskey-auth-abc}\n"
		cleanup, marks = `"bpfKubeProxyIptablesCleanupEnabled":false`, `"iptablesMarkMask":4293926656`
	)
	for text, want := range map[string]string{
		"addons: {calico: {}}":           "",
		ebpf:                             "{" + cleanup + "}",
		tailnet + "addons: {calico: {}}": "{" + marks + "}",
		tailnet + ebpf:                   "{" + cleanup + "," + marks + "}",
	} {
		got := newWorkspace(t, text).render(Options{}).bodies["FelixConfiguration default"]
		if (got == "") != (want == "") || !strings.Contains(got, want) {
			t.Errorf("%s\ngives %s, want %s", text, got, want)
		}
	}
}

func TestEndpointThatDependsOnOneServerIsWarnedOf(t *testing.T) {
	r := newWorkspace(t,
		"servers: 3\nk3s: {server: {disable-kube-proxy: true}}\naddons: {calico: {ebpf: true}}").render(Options{})
	wantContains(t, fmt.Sprint(r.Warnings), "addons.vip")
	if strings.Contains(r.outline, "Felix") {
		t.Error("Felix is told to leave alone a kube-proxy that does not run")
	}
}

func TestPins(t *testing.T) {
	const operator = "https://raw.githubusercontent.com/projectcalico/calico/v3.32.1/manifests/tigera-operator.yaml"
	w := newWorkspace(t,
		`addons: {calico: {}, manifests: [a.yaml, secret.yaml], charts: {name: a, repo: "https://charts.invalid/"}}`)
	w.write("a.yaml", configMap)
	w.write("secret.yaml", "{apiVersion: v1, kind: Secret, metadata: {name: a}}")
	w.site.Charts("https://charts.invalid", "a", "", "1.9.0", "1.10.0", "2.0.0-rc.1")
	first := w.render(Options{})
	lock := w.read("prole.lock")
	wantContains(t, lock, operator+":\n    checksum: sha256:", "  a.yaml:\n    checksum: sha256:", "version: 1.10.0")
	if strings.Contains(lock, "secret.yaml") || strings.Contains(lock, w.dir) ||
		fmt.Sprint(first.Secrets) != "[manifests/secret.yaml]" {
		t.Errorf("the secrets are %v, and the lock is:\n%s", first.Secrets, lock)
	}

	w.site.Charts("https://charts.invalid", "a", "", "2.0.0")
	asked := len(w.site.Requests())
	if again := w.render(Options{}); !bytes.Equal(again.Bundle, first.Bundle) || len(w.site.Requests()) > asked {
		t.Errorf("a second build differs, or asked for %v", w.site.Requests()[asked:])
	}

	w.cache = t.TempDir()
	w.site.Put(operator, []byte(configMap))
	w.wantError("checksum", "--update")
	w.site.Calico("v3.32.1", "")
	w.render(Options{Update: true})
	wantContains(t, w.read("prole.lock"), "version: 2.0.0")

	w.write("prole.yaml", "addons: {calico: {version: 3.99.0}}")
	w.wantError("v3.99.0", "addons.calico.version")
	w.write("prole.yaml", "version: 1")
	if result, err := w.try(Options{}); err != nil || result.Bundle != nil ||
		strings.Contains(w.read("prole.lock"), "addons") {
		t.Errorf("without add-ons: %v, and the lock is:\n%s", err, w.read("prole.lock"))
	}
}

func TestManifestFaults(t *testing.T) {
	const secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\n"
	w := newWorkspace(t, "addons: {manifests: a.yaml}")
	for text, want := range map[string]string{
		"# nothing\n":                   "holds no Kubernetes object",
		"replicas: 2":                   "not a Kubernetes object",
		"- a":                           "not a Kubernetes object",
		configMap + "---\na: 1\n\tb: 2": "a.yaml:4: is not valid YAML",
		configMap + "--- " + configMap:  "a.yaml:2: has text behind ---",

		configMap + "---\n" + mapHead + "data: {}": "a.yaml:3: the ConfigMap a is already at",

		secret + "kind: Secret":                                              "already set",
		secret + "data: {a: hunter2!}":                                       "not base64",
		secret + "data: {a: *hunter2}":                                       "not valid YAML",
		secret + "data: {{ hunter2 }}":                                       "template",
		secret + "stringData: {a: 1}":                                        "wrong type at stringData",
		secret + "sops: {mac: x}":                                            "SOPS",
		"{apiVersion: v1, kind: Pod, metadata: {generateName: a}}":           "without metadata.name",
		"{apiVersion: v1, kind: Deployment, metadata: {name: a}}":            "no kind that v1 has",
		"{apiVersion: kustomize.config.k8s.io/v1beta1, kind: Kustomization}": "kubectl kustomize",

		"{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, " +
			"spec: {replica: 2}}": `unknown field "spec.replica"`,
	} {
		w.write("a.yaml", text)
		w.wantError(want)
	}
	w.write("a.yaml", configMap)
	w.write("prole.yaml", "addons: {flux: {url: 'https://git.invalid/fleet', source: a.yaml}}")
	w.wantError("addons.flux.source: lacks the CustomResourceDefinition")
}

func (r rendered) chart(t *testing.T, name string) helmChart {
	t.Helper()
	var object struct{ Spec helmChart }
	must(t, json.Unmarshal([]byte(r.bodies["HelmChart kube-system/"+name]), &object))
	return object.Spec
}

func TestLocalChart(t *testing.T) {
	w := newWorkspace(t, "cluster: &name home\n"+
		"addons: {charts: {name: a, chart: chart, values: {of: *name, mode: 0644, tag: '1.10'}, values-files: v.yaml}}")
	w.write("v.yaml", "- a")
	w.write("chart/values.yaml", "")
	w.wantError("v.yaml: is not a set of", "chart: is not a Helm chart")
	w.write("v.yaml", "token: hunter2")
	w.write("chart/Chart.yaml", "{name: a, version: 1.0.0, dependencies: [{name: db}]}")
	w.wantError("helm dependency build")
	w.write("chart/charts/db-1.0.0.tgz", string(w.site.ChartArchive("db", "1.0.0", "")))
	w.write("chart/.helmignore", "# large\ndocs/\n*.bak\n")
	first := w.render(Options{})
	if spec := first.chart(t, "a"); checkArchive(spec.Content) != nil ||
		spec.Values != "of: home\nmode: 0644\ntag: '1.10'\n" || len(first.Secrets) != 1 {
		t.Errorf("got the values %q, and the secrets %v", spec.Values, first.Secrets)
	}
	w.write("chart/docs/a.md", "text")
	w.write("chart/templates/a.bak", "text")
	if !bytes.Equal(w.render(Options{}).Bundle, first.Bundle) {
		t.Error("an ignored file has changed the bundle")
	}
}

func TestPrivateRepository(t *testing.T) {
	w := newWorkspace(t, "")
	behind, err := url.Parse(w.site.URL)
	must(t, err)
	guard := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "hunter2" {
			rw.WriteHeader(http.StatusUnauthorized)
			return
		}
		httputil.NewSingleHostReverseProxy(behind).ServeHTTP(rw, r)
	}))
	defer guard.Close()
	noise := make([]byte, 1<<20)
	rand.Read(noise)
	w.site.Charts("https://small", "a", "", "v1.0.0", "v2.0.0")
	w.site.Charts("https://large", "b", fmt.Sprintf("a: x%x", noise), "1.0.0")

	// The config takes a password only with https, which the guard lacks.
	render := func(chart, repo, password string) (*renderer, helmChart, error) {
		w.write("prole.yaml", fmt.Sprintf("addons: {charts: {%s, repo: '%s/%s'}}", chart, guard.URL, repo))
		r := newRenderer(w.complete(Options{}))
		c, spec := r.cfg.Addons.Charts[0], helmChart{}
		c.Username, c.Password = "me", config.Secret(password)
		err := r.locateChart(t.Context(), c, &spec)
		return r, spec, err
	}
	if _, _, err := render("name: a", "small", "hunter2-wrong"); err == nil || !strings.Contains(err.Error(), "401") ||
		strings.Contains(err.Error(), "hunter2") {
		t.Errorf("with a wrong password: %v", err)
	}
	if _, _, err := render("name: a, version: 3.0.0", "small", "hunter2"); err == nil ||
		!strings.Contains(err.Error(), "has no a 3.0.0") {
		t.Errorf("with a wrong version: %v", err)
	}
	r, spec, err := render("name: a, version: 1.0.0", "small", "hunter2")
	must(t, err)
	if !bytes.Equal(spec.Content, w.site.ChartArchive("a", "v1.0.0", "")) ||
		strings.Contains(fmt.Sprint(r.pins), "hunter2") {
		t.Errorf("got another chart, or the pins %v", r.pins)
	}
	r, spec, err = render("name: b", "large", "hunter2")
	must(t, err)
	if spec.Content != nil || spec.Version != "1.0.0" || len(r.Warnings) != 1 {
		t.Errorf("a large chart has the version %q, and the warnings %v", spec.Version, r.Warnings)
	}
}
