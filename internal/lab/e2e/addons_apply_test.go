//go:build linux && e2e

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

const appManifest = `{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: app}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: app}, data: {kept: a, dropped: b}}
---
{apiVersion: v1, kind: Secret, metadata: {name: app}, stringData: {kept: a, dropped: b}}
---
{apiVersion: v1, kind: Service, metadata: {name: app},
  spec: {type: NodePort, ports: [{port: 80, nodePort: 30080}], selector: {kept: a, dropped: b}}}
---
{apiVersion: batch/v1, kind: CronJob, metadata: {name: app},
  spec: {schedule: "@daily", jobTemplate: {spec: {template: {spec: {
  restartPolicy: Never, containers: [{name: app, image: old, env: [{name: TWICE}, {name: TWICE}]}]}}}}}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: app}, spec: {selector: {matchLabels: {a: b}}, template: {
  metadata: {labels: {a: b}}, spec: {nodeSelector: {kept: a, dropped: b}, containers: [{name: app, image: old}]}}}}
`

func TestAddonsFollowApply(t *testing.T) {
	s := newAddonScene(t)
	settings := func(chart string) string {
		return "k3s: {server: {" + noControllers + "}}\n" +
			"addons: {manifests: {source: app.yaml, namespace: app}, charts: {name: web, " + chart + "}}"
	}
	change := func(chart string) {
		s.Configure(settings(chart))
		output(s.Scene, "apply", "--yes")
	}
	const job, remote = "job/helm-install-web", `chart: "oci://registry.invalid/web", version: 2.0.0, `
	replaceJob := func() {
		s.awaitAddon("charts/web", addonWaiting, "from before the change")
		s.MustKubectl("-n", "kube-system", "delete", job)
		s.awaitAddon("charts/web", addonWaiting, "has not appeared")
	}
	s.write("web.tgz", string(s.site.ChartArchive("web", "1.0.0", "")))
	s.write("values.yaml", "a: 1\n")
	s.write("app.yaml", appManifest)
	bundle := s.render(settings("chart: web.tgz, values: {b: 1}, values-files: values.yaml, bootstrap: true"))
	server := s.Native("server", config.RoleInit).Provision()
	server.Put(addonfile.Path, bundle)
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	s.UseNative(server)
	s.MustKubectl("create", "-f", filepath.Join(s.crds, "helm.cattle.io_helmcharts.yaml"))
	s.awaitAddon("manifests/app.yaml", addonWaiting, "Deployment app/app")
	s.wantField("", "clusterrole/app", "{.metadata.name}", "app")
	s.setCondition("app", "deployment/app", "Available", "True", "")
	s.setStatus("app", "deployment/app", `"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1`)
	s.awaitAddon("charts/web", addonWaiting, "has not appeared")
	s.finishHelmJob("web")
	s.awaitAddon("charts/web", addonReady)
	s.awaitAddon("manifests/app.yaml", addonReady)

	s.Say("what the config drops goes, and what others have set stays")
	s.MustKubectl("-n", "app", "patch", "configmap/app", "-p", `{"data": {"theirs": "c"}}`)
	s.MustKubectl("-n", "app", "scale", "deployment/app", "--replicas=2")
	address := s.field("app", "service/app", "{.spec.clusterIP}")
	s.write("app.yaml", strings.NewReplacer(", dropped: b", "", "image: old", "image: new").Replace(appManifest))
	change(remote + "username: me, password: x")
	s.awaitAddon("manifests/app.yaml", addonWaiting, "Deployment app/app has not rolled out")
	s.wantField("app", "configmap/app", "{.data}", `{"kept":"a","theirs":"c"}`)
	s.wantField("app", "secret/app", "{.data}", `{"kept":"YQ=="}`)
	s.wantField("app", "service/app", "{.spec.selector} {.spec.clusterIP}", `{"kept":"a"} `+address)
	s.wantField("app", "deployment/app", "{..nodeSelector} {.spec.replicas} {..image}", `{"kept":"a"} 2 new`)
	s.wantField("app", "cronjob/app", "{..image}", "new")
	s.setStatus("app", "deployment/app", `"observedGeneration": 3, "replicas": 3, "updatedReplicas": 1`)
	s.awaitPasses(server, 3)
	s.awaitAddon("manifests/app.yaml", addonWaiting, "has not rolled out")
	s.setStatus("app", "deployment/app", `"replicas": 2, "updatedReplicas": 2`)
	s.awaitAddon("manifests/app.yaml", addonReady)

	s.Say("the chart's result is the new Job's")
	replaceJob()
	s.wantField("kube-system", "helmchart/web",
		"{.spec.chart}{.spec.chartContent}{.spec.valuesContent}{.spec.valuesSecrets}{.spec.bootstrap}",
		"oci://registry.invalid/web")
	s.MustKubectl("-n", "kube-system", "create", "job", "helm-install-web", "--image=stand-in.invalid/helm")
	s.setStatus("kube-system", job, `"startTime": "2026-01-01T00:00:00Z", "conditions": [`+
		conditionJSON("FailureTarget", "True", "")+","+conditionJSON("Failed", "True", "the upgrade has failed")+"]")
	s.awaitAddon("charts/web", addonFailed, "the upgrade has failed")
	change(remote + "values-files: values.yaml, username: me, password: x")
	replaceJob()
	s.finishHelmJob("web")
	s.awaitAddon("charts/web", addonReady)

	s.Say("so it is when only a file of values changes")
	s.write("values.yaml", "a: 2\n")
	change(remote + "values-files: values.yaml, username: me, password: x")
	replaceJob()
	s.finishHelmJob("web")
	s.awaitAddon("charts/web", addonReady)

	s.Say("a new password brings no new Job, and none is waited for")
	change(remote + "values-files: values.yaml, username: me, password: y")
	s.AwaitKubectl("the password is the new one",
		"eyJhdXRocyI6eyJyZWdpc3RyeS5pbnZhbGlkIjp7ImF1dGgiOiJiV1U2ZVE9PSJ9fX0=",
		"-n", "kube-system", "get", "secret/web-chart-login", "-o", "jsonpath={.data.*}")
	s.awaitAddon("charts/web", addonReady)
}
