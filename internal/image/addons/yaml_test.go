package addons

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

const mapHead = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n"

// Each gives the ConfigMap a, with this data.
var kubectlTakes = map[string]string{
	"apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, labels: &l {app: a, tier: b}}\n" +
		"data: {<<: *l, tier: c}": `{"app":"a","tier":"c"}`,

	mapHead + "data: {<<: [{a: first}, {a: second, b: c}], <<: {d: e}}": `{"a":"first","b":"c","d":"e"}`,
	mapHead + "data: {a: first, a: last}":                               `{"a":"last"}`,
	mapHead + "data: {1: a}\n...\n---\n---\n":                           `{"1":"a"}`,
	mapHead + "data: {a: b}\n---\n" + mapHead + "data: {a: b}":          `{"a":"b"}`,

	`{"apiVersion": "v1", "kind": "ConfigMapList", ` +
		`"items": [{"metadata": {"name": "a"}, "data": {"a": "b"}}]}`: `{"a":"b"}`,

	`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"b"}}` + "\n\t" +
		`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"},` +
		`"data":{"a":"\/\\/\ud83d\ude00"}}`: `{"a":"/\\/😀"}`,
}

func TestWhatKubectlTakesIsTaken(t *testing.T) {
	w := newWorkspace(t, "addons: {manifests: dir}")
	w.write("dir/later.yaml", "# not yet\n")
	for text, data := range kubectlTakes {
		w.write("dir/a.yaml", text)
		r := w.render(Options{})
		wantContains(t, r.bodies["ConfigMap a"], `"data":`+data)
		if warned := len(r.Warnings) > 0; warned != strings.Contains(text, "a: last") {
			t.Errorf("%s\nhas the warnings %v", text, r.Warnings)
		}
	}
}

func TestWhatHelmTakesIsTaken(t *testing.T) {
	const merged = "base: &base {a: 1, b: 2}\nmine: {<<: *base, b: 3}\n"
	w := newWorkspace(t, "addons: {charts: {name: a, chart: chart, values-files: [a.yaml, b.yaml], values: {"+
		strings.ReplaceAll(merged, "\n", ", ")+"}}}")
	w.write("a.yaml", merged+"base: {}\n")
	w.write("b.yaml", "--- {a: b}\n---\nc: d\n")
	w.write("chart/Chart.yaml", "name: a\nversion: 1.0\nversion: 1.1\ndependencies: [{name: db}]")
	w.write("chart/values.yaml", merged)
	w.write("chart/charts/.keep", "")
	w.write("elsewhere/Chart.yaml", "{name: db, version: 1.0.0}")
	must(t, os.Symlink("../../elsewhere", filepath.Join(w.dir, "chart/charts/store")))
	values := w.render(Options{}).chart(t, "a").Values
	if got := string((&parser{}).toJSON("",
		document{1, values})); got != `{"base":{"a":1,"b":2},"mine":{"a":1,"b":3}}` {
		t.Errorf("Helm would read %s from:\n%s", got, values)
	}
}

func TestAnEntryNamesItsNamespace(t *testing.T) {
	w := newWorkspace(t,
		"addons: {manifests: [{source: a.yaml, namespace: one}, {source: a.yaml, namespace: two}, b.yaml]}")
	w.write("a.yaml", configMap+`---
{apiVersion: v1, kind: Secret, metadata: {name: a, namespace: other}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: a}}
---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: xs.a.test},
 spec: {group: a.test, scope: Cluster, names: {kind: X}}}
---
{apiVersion: a.test/v1, kind: X, metadata: {name: a}}`)
	w.write("b.yaml", configMap+"---\n{apiVersion: v1, kind: Namespace, metadata: {name: two, labels: {a: b}}}")
	r := w.render(Options{})
	for _, name := range []string{"ConfigMap one/a", "ConfigMap two/a", "ConfigMap a", "Secret other/a",
		"ClusterRole a",
		"CustomResourceDefinition xs.a.test", "X a", "Namespace one", "Namespace two"} {
		wantContains(t, r.bodies[name], `"name":`)
	}
	if len(r.bodies) != 9 {
		t.Errorf("there are other objects: %v", r.bodies)
	}
	wantContains(t, r.outline, "manifests/a.yaml <> definitions: Namespace CRD\n")

	w.write("prole.yaml", "addons: {manifests: [b.yaml, {source: a.yaml, namespace: two}]}")
	wantContains(t, w.render(Options{}).bodies["Namespace two"], `"labels":{"a":"b"}`)
}

func TestYAMLPastALimitIsRefusedBeforeItIsExpanded(t *testing.T) {
	aliases := func(size, count int) string {
		return "x: &x " + strings.Repeat("x", size) + "\ny: [" + strings.Repeat("*x,", count) + "]\n"
	}
	nested := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		nested += fmt.Sprintf("a%d: &a%d [%s]\n", i+1, i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	w := newWorkspace(t, "")
	refused := func(settings, file, text, want string) {
		t.Helper()
		w.write("prole.yaml", "addons: {"+settings+"}")
		w.write("chart/Chart.yaml", "{name: a, version: 1.0.0}")
		w.write(file, text)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		w.wantError(want)
		runtime.ReadMemStats(&after)
		if used := (after.TotalAlloc - before.TotalAlloc) >> 20; used > 400 {
			t.Errorf("refusing %.40q in %s has allocated %d MiB", text, file, used)
		}
		w.write(file, "")
	}
	for _, text := range []string{aliases(500_000, 10_000), nested} {
		refused("manifests: a.yaml", "a.yaml", mapHead+text, "counting each alias in full")
		refused("charts: {name: a, chart: chart, values-files: a.yaml}", "a.yaml", text, "counting each alias in full")
		refused("charts: {name: a, chart: chart}", "chart/values.yaml", text, "counting each alias in full")
		refused("charts: {name: a, chart: chart}", "chart/Chart.yaml", text, "counting each alias in full")
	}
	refused("charts: {name: a, chart: chart, values-files: [a.yaml, a.yaml]}", "a.yaml", aliases(600_000, 0), "1 MiB")
	refused("charts: {name: a, chart: chart, values: {"+strings.Replace(aliases(100_000, 20), "\n", ", ", 1)+"}}",
		"a.yaml", "", "1.5 MiB")
	for want, text := range map[string]string{
		"counting each alias": strings.Repeat("---\n"+mapHead+aliases(1000, 1000), 1000),
		"1,000,000 values":    mapHead + "x: [" + strings.Repeat("1,", 4_000_000) + "]",
		"16 MiB":              mapHead + "x: " + strings.Repeat("x", 17<<20),
		"1.5 MiB":             mapHead + "x: " + strings.Repeat("x", 2<<20),
		"100 levels":          mapHead + "x: " + strings.Repeat("[", 200) + strings.Repeat("]", 200),
		"20,000 documents":    strings.Repeat("---\n", 1_000_000),
	} {
		refused("manifests: a.yaml", "a.yaml", text, want)
	}
}
