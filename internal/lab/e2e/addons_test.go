//go:build linux && e2e

package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/scenario"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const (
	addonPending = protocol.AddonPending
	addonWaiting = protocol.AddonWaiting
	addonFailed  = protocol.AddonFailed
	addonReady   = protocol.AddonReady

	gitHostKey = "git.invalid ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB"
)

func TestAddonsComeUpInOrder(t *testing.T) {
	s := newAddonScene(t)
	octets := s.LAN.Addr.As4()
	octets[3] = 253
	vip := netip.AddrFrom4(octets).String()
	s.site.Charts("https://charts.invalid", "web", "", "1.0.0")
	s.write("values.yaml", "token: hunter2\n")
	s.write("mine.yaml", `{apiVersion: v1, kind: ConfigMap, metadata: {name: first, namespace: mine}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: mine}}
---
{apiVersion: helm.cattle.io/v1, kind: HelmChart, metadata: {name: typo}, spec: {chrat: x}}
---
{apiVersion: v1, kind: Secret, metadata: {name: odd}, stringData: {hunter2/key: x}}
`)
	bundle := s.render(`k3s: {server: {cluster-cidr: 10.52.0.0/16, ` + noControllers + `}}
addons:
  vip: {address: ` + vip + `}
  calico: {ebpf: true}
  manifests: [mine.yaml]
  charts:
    - {name: web, repo: "https://charts.invalid", namespace: web, values: {replicas: 2}, values-files: values.yaml}
    - {name: db, chart: "oci://registry.invalid/db", version: 1.0.0, username: me, password: hunter2}
  flux: {url: "git@git.invalid:me/fleet.git", path: home, known-hosts: ` + gitHostKey + `,
    sops-age-key: AGE-SECRET-KEY-1` + strings.Repeat("Q", 58) + `}`)
	server := s.Native("server", config.RoleInit)
	server.Put(addonfile.Path, bundle)
	server.Start(fast...)
	s.UseNative(server)

	s.Say("Calico's endpoint comes before its operator, and its Installation only after")
	s.awaitAddon("calico", addonWaiting, "operator", "Deployment tigera-operator/tigera-operator is not Available")
	s.AwaitJoined(server.Addr)
	wantContains(t, "k3s's config", readFile(t, server.Path("/etc/rancher/k3s/config.yaml")), "flannel-backend: none",
		`disable-network-policy: "true"`, "- "+vip)
	s.wantField("tigera-operator", "configmap/kubernetes-services-endpoint", "{.data.*}", vip+" 6443")
	s.wantCreatedInOrder("tigera-operator", "crd/felixconfigurations.crd.projectcalico.org",
		"configmap/kubernetes-services-endpoint", "deployment/tigera-operator")
	s.wantAbsent("", "installation/default")
	s.awaitAddon("flux", addonPending, "after calico")
	s.wantAbsent("", "namespace/flux-system")

	s.Say("a restart halfway changes nothing that is there, and makes nothing again")
	s.MustKubectl("-n", "tigera-operator", "delete", "serviceaccount", "tigera-operator")
	s.MustKubectl("-n", "tigera-operator", "scale", "deployment/tigera-operator", "--replicas=2")
	server.PowerCut()
	server.Start(fast...)
	s.AwaitJoined(server.Addr)
	s.setCondition("tigera-operator", "deployment/tigera-operator", "Available", "True", "")
	s.awaitAddon("calico", addonWaiting, "installation", "TigeraStatus calico has not appeared")
	s.wantAbsent("tigera-operator", "serviceaccount/tigera-operator")
	s.wantField("tigera-operator", "deployment/tigera-operator", "{.spec.replicas}", "2")
	s.wantCreatedInOrder("", "felixconfiguration/default", "installation/default")
	s.wantField("", "felixconfiguration/default", "{.spec.bpfKubeProxyIptablesCleanupEnabled}", "false")
	s.wantField("", "installation/default", "{.spec.calicoNetwork['linuxDataplane','containerIPForwarding']} {..cidr}",
		"BPF Enabled 10.52.0.0/16")

	s.setTigeraStatus("apiserver", "Degraded", "it never comes up")
	s.setTigeraStatus("calico", "Degraded", "the kernel lacks BPF")
	s.awaitAddon("calico", addonFailed, "the kernel lacks BPF")
	text, err := s.CLI("status")
	s.Must(err)
	wantInOrder(t, "status", text, "joined", "ADD-ON", "calico", "failed: installation", "the kernel lacks BPF", "flux",
		"pending", "Next:")
	s.setTigeraStatus("calico", "Available", "")
	s.awaitAddon("calico", addonReady)

	s.installOwn()
	s.installFlux()
	s.installVIP(server, vip)
	if strings.Contains(server.Process.Log(), "hunter2") {
		t.Error("the node's log shows a secret")
	}

	s.Say("once all is done, nothing is written")
	record := s.field("kube-system", "configmap/prole-addons", "{.metadata.resourceVersion}")
	s.MustKubectl("-n", "flux-system", "delete", "kustomization/flux-system")
	server.PowerCut()
	server.Start(fast...)
	s.awaitAddon("flux", addonReady)
	s.awaitPasses(server, 5)
	s.wantField("kube-system", "configmap/prole-addons", "{.metadata.resourceVersion}", record)
	s.wantAbsent("flux-system", "kustomization/flux-system")

	s.Say("the API takes what other settings generate, too")
	s.site.Charts("https://charts.invalid", "large", noise(1<<20), "1.0.0")
	s.wantAccepted(`k3s: {server: {cluster-cidr: ["10.42.0.0/16", "2001:db8:42::/56"],
  service-cidr: ["10.43.0.0/16", "2001:db8:43::/112"]}}
addons:
  vip: {address: "2001:db8::9", interface: eth1}
  calico: {mtu: 1400, encapsulation: None}
  charts: [{name: large, repo: "https://charts.invalid", username: me, password: x, bootstrap: true}]
  flux: {url: "https://git.invalid/me/fleet", branch: live, password: x}`)
	s.wantAccepted(`addons: {calico: {encapsulation: IPIP}, flux: {url: "https://git.invalid/me/fleet"}}`)
}

// noise is text that hardly compresses.
func noise(size int) string {
	data := make([]byte, size)
	rand.Read(data)
	return fmt.Sprintf("%x", data)
}

func (s *addonScene) wantCreatedInOrder(namespace string, objects ...string) {
	s.t.Helper()
	last := 0
	for _, object := range objects {
		revision, err := strconv.Atoi(s.field(namespace, object, "{.metadata.resourceVersion}"))
		if err != nil || revision < last {
			s.t.Errorf("%s is missing, or came before another of %v", object, objects)
		}
		last = revision
	}
}

func (s *addonScene) installOwn() {
	s.Say("a kind that is not there yet is waited for, and an object that is refused is reported")
	s.awaitAddon("manifests/mine.yaml", addonWaiting, "no kind HelmChart")
	s.wantField("mine", "configmap/first", "{.metadata.name}", "first")
	s.MustKubectl("create", "-f", filepath.Join(s.crds, "helm.cattle.io_helmcharts.yaml"))
	s.awaitAddon("manifests/mine.yaml", addonFailed, `unknown field "spec.chrat"`)
	apply(s.Scene, "apiVersion: helm.cattle.io/v1\nkind: HelmChart\nmetadata: {name: typo}\nspec: {chart: x}")
	if a := s.awaitAddon("manifests/mine.yaml", addonFailed, "Secret odd"); strings.Contains(a.Detail, `"`) {
		s.t.Errorf("the report quotes from a Secret: %s", a.Detail)
	}
	s.MustKubectl("create", "secret", "generic", "odd")
	s.awaitAddon("manifests/mine.yaml", addonWaiting, "Job helm-install-typo")
	s.MustKubectl("delete", "helmchart/typo")
	s.awaitAddon("manifests/mine.yaml", addonReady)

	s.awaitAddon("charts/web", addonWaiting, "Job kube-system/helm-install-web")
	s.wantAbsent("kube-system", "helmchart/db")
	s.wantField("kube-system", "helmchart/web", "{.spec.targetNamespace} {.spec.valuesSecrets[0].name}",
		"web web-chart-values")
	s.setCondition("kube-system", "helmchart/web", "Failed", "True", "the job has failed")
	s.awaitAddon("charts/web", addonFailed, "the job has failed")
	s.finishHelmJob("web")
	s.finishHelmJob("db")
	s.awaitAddon("charts/db", addonReady)
	s.wantField("kube-system", "helmchart/db", "{.spec.dockerRegistrySecret.name}", "db-chart-login")
}

func (s *addonScene) installFlux() {
	s.setCondition("flux-system", "deployment/source-controller", "Available", "True", "")
	s.awaitAddon("flux", addonWaiting, "kustomize-controller is not Available")
	s.wantAbsent("flux-system", "gitrepository/flux-system")
	s.setCondition("flux-system", "deployment/kustomize-controller", "Available", "True", "")
	s.awaitAddon("flux", addonWaiting, "GitRepository")
	s.setCondition("flux-system", "gitrepository/flux-system", "Ready", "False", "ssh: unable to authenticate")
	s.awaitAddon("flux", addonFailed, "repository", "unable to authenticate")
	s.wantAbsent("flux-system", "kustomization/flux-system")
	s.setCondition("flux-system", "gitrepository/flux-system", "Ready", "True", "")
	s.awaitAddon("flux", addonWaiting, "Kustomization")
	s.wantField("flux-system", "kustomization/flux-system",
		"{.spec.path} {.spec.decryption.secretRef.name}", "./home sops-age")
	s.setCondition("flux-system", "kustomization/flux-system", "Ready", "True", "")
	s.awaitAddon("flux", addonReady)
}

func (s *addonScene) installVIP(server *scenario.Native, vip string) {
	s.Say("all that needed no virtual IP, and kubeconfig does without it")
	s.MustKubectl("-n", "kube-system", "run", "vip", "--image=stand-in.invalid/vip",
		"--labels=app.kubernetes.io/name=kube-vip",
		`--overrides={"spec": {"serviceAccountName": "kube-vip"}}`)
	s.setStatus("kube-system", "pod/vip",
		`"containerStatuses": [{"name": "vip", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]`)
	s.awaitAddon("vip", addonFailed, "Pod kube-system/vip", "ImagePullBackOff")
	kubeconfig := func() string {
		out, err := s.Laptop.Command(s.Binary("./cmd/prole-image", "amd64"), "kubeconfig", "--config", s.Config,
			"--kubeconfig", filepath.Join(s.Lab.Dir(), "config")).CombinedOutput()
		if err != nil {
			s.t.Fatalf("kubeconfig: %v: %s", err, out)
		}
		return string(out)
	}
	wantContains(s.t, "kubeconfig", kubeconfig(), "does not answer at the virtual IP "+vip,
		"reaches https://"+server.Addr.String()+":6443")

	_, err := server.Output("ip", "address", "add", vip+"/32", "dev", "eth0")
	s.Must(err)
	s.setStatus("kube-system", "daemonset/kube-vip", `"numberAvailable": 1`)
	s.awaitAddon("vip", addonReady)
	wantContains(s.t, "kubeconfig", kubeconfig(), "reaches https://"+vip+":6443")
	s.awaitPasses(server, 2)
	wantContains(s.t, "k3s's config", readFile(s.t, server.Path("/etc/rancher/k3s/config.yaml")),
		"node-ip: "+server.Addr.String()+"\n")
}

// wantAccepted has the API check each object that some settings generate, and store none.
func (s *addonScene) wantAccepted(settings string) {
	s.t.Helper()
	r, err := addonfile.Open(strings.NewReader(s.render(settings)))
	s.Must(err)
	var objects [][]byte
	for _, a := range r.Addons {
		for _, step := range a.Steps {
			for i := range step.Count {
				o, err := r.Object(step.First + i)
				s.Must(err)
				if o.Kind != "CustomResourceDefinition" {
					objects = append(objects, o.Body)
				}
			}
		}
	}
	out := s.MustKubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict",
		"-f", s.write("objects.json", string(bytes.Join(objects, []byte("\n")))))
	if got := strings.Count(out, "serverside-applied"); got != len(objects) || got == 0 {
		s.t.Errorf("of %d objects the API took:\n%s", len(objects), out)
	}
}

func TestAddonsOutliveTheFirstServer(t *testing.T) {
	s := newAddonScene(t)
	const cluster = "servers: 3\nk3s: {server: {" + noControllers + "}}\n"
	large := noise(400 << 10)
	s.write("large.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: large}, data: {noise: x"+large+"}}")
	s.write("other.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: other}}")
	otherBundle := s.render(cluster + "addons: {manifests: other.yaml}")
	c := s.Native("c", config.RoleServer)
	c.Put(addonfile.Path, otherBundle)
	b := s.Native("b", config.RoleServer)
	bundle := s.render(cluster + "addons: {calico: {ebpf: true}, manifests: large.yaml}")
	a := s.Native("a", config.RoleInit)
	a.Put(addonfile.Path, bundle)

	a.Start(fast...)
	s.awaitAddon("calico", addonWaiting, "operator")
	s.Say("the other servers' images have no add-ons, and other ones")
	b.Start("-speed", "2")
	c.Start("-speed", "2")
	s.AwaitJoined(b.Addr)
	s.AwaitJoined(c.Addr)
	awaitWarning(s.Scene, c, reason.AddonsDiffer)
	s.UseNative(b)
	wantContains(t, "a later server's k3s config", readFile(t, b.Path("/etc/rancher/k3s/config.yaml")),
		"flannel-backend: none")
	s.wantField("tigera-operator", "configmap/kubernetes-services-endpoint",
		"{.data.KUBERNETES_SERVICE_HOST}", a.Addr.String())
	chunks := strings.Fields(s.MustKubectl("-n", "kube-system", "get", "secrets", "-l", "prole-addons", "-o", "name"))
	if len(chunks) < 2 {
		t.Errorf("the bundle is stored as %v, so joining its chunks is not shown", chunks)
	}
	if holder := s.awaitAddon("calico", addonWaiting, "operator").Server; holder != a.Name {
		t.Errorf("%s has taken the work from a first server that lives", holder)
	}

	s.MustKubectl("-n", "tigera-operator", "delete", "configmap/kubernetes-services-endpoint")
	s.setCondition("tigera-operator", "deployment/tigera-operator", "Available", "False", "")
	a.PowerCut()
	s.Await("the API takes a write without the first server", func() error {
		_, err := s.Kubectl("-n", "tigera-operator", "patch", "deployment/tigera-operator",
			"--subresource=status", "--type=merge",
			"-p", `{"status": {"conditions": [`+conditionJSON("Available", "True", "")+`]}}`)
		return err
	})
	if holder := s.awaitAddon("calico", addonWaiting, "TigeraStatus").Server; holder != b.Name && holder != c.Name {
		t.Errorf("the work is with %q", holder)
	}
	s.setTigeraStatus("calico", "Available", "")
	s.awaitAddon("manifests/large.yaml", addonReady)
	if s.field("default", "configmap/large", "{.data.noise}") != "x"+large {
		t.Error("the object that only the first server's image had is missing or damaged")
	}
	s.wantAbsent("tigera-operator", "configmap/kubernetes-services-endpoint")
	s.wantAbsent("default", "configmap/other")

	s.Say("with the record deleted, the next server to boot starts from its own image")
	s.MustKubectl("-n", "kube-system", "delete", "configmap/prole-addons")
	c.PowerCut()
	c.Start("-speed", "2")
	s.awaitAddon("manifests/other.yaml", addonReady)
	s.wantField("default", "configmap/other", "{.metadata.name}", "other")
	chunks = strings.Fields(s.MustKubectl("-n", "kube-system", "get", "secrets", "-l", "prole-addons", "-o", "name"))
	if len(chunks) != 1 {
		t.Errorf("the earlier bundle is still stored: %v", chunks)
	}
}
