//go:build linux && e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// careless is an add-on that opens its own resource to `view`, and much that it should not.
const careless = `
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: careless, labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}
rules:
  - {apiGroups: [example.com, helm.cattle.io], resources: [widgets, helmcharts], verbs: ["*"]}
  - {apiGroups: [""], resources: [secrets, pods/exec, nodes/proxy, "*"], verbs: [get, list, create]}
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, list]}
`

func TestHostsReadOnlyKubeconfig(t *testing.T) {
	s := newScene(t, "")
	startServer(s)
	dir := s.Lab.Dir()
	file, addon := filepath.Join(dir, "kubeconfig"), filepath.Join(dir, "addon.yaml")
	s.Must(os.WriteFile(addon, []byte(careless), 0o644))
	s.MustKubectl("apply", "-f", addon)
	s.MustKubectl("create", "secret", "generic", "mine", "--from-literal=a=hunter2")
	mustCLI(s, "kubeconfig", "--kubeconfig", file)
	wantContains(t, "kubeconfig", output(s, "kubeconfig", "--read-only", "--kubeconfig", file), "context lab-read-only")
	as := func(context, command string) (string, error) {
		return s.Laptop.Kubectl(file, append([]string{"--context", context}, strings.Fields(command)...)...)
	}
	forbidden := func(err error) bool { return strings.Contains(strings.ToLower(fmt.Sprint(err)), "forbidden") }

	if _, err := as("lab", "get secret mine"); err != nil {
		t.Errorf("the administrator's context has lost its rights: %v", err)
	}
	if _, err := as("lab-read-only", "get nodes,namespaces,all,events,pv,pvc,crd,ingresses -A"); err != nil {
		t.Error(err)
	}
	for _, command := range []string{
		"get secret mine", "get secrets -A", "get configmaps -n kube-system", "create namespace mine",
		"label node server a=b", "create token default", "get nodes --as system:admin",
	} {
		if out, err := as("lab-read-only", command); !forbidden(err) {
			t.Errorf("kubectl %s: %v\n%s", command, err, out)
		}
	}
	rights, err := as("lab-read-only", "auth can-i --list --no-headers")
	s.Must(err)
	wantContains(t, "its rights", rights, "pods/log ", "widgets.example.com ")
	for line := range strings.Lines(rights) {
		resource := strings.Fields(line)[0]
		writes := !strings.Contains(line, "[get") && !strings.HasPrefix(resource, "selfsubject")
		for _, word := range []string{"*", "secret", "configmap", "/exec", "/attach", "/port", "proxy", "cattle"} {
			// Paths that are no resource's stand in brackets.
			if writes || resource[0] != '[' && strings.Contains(resource, word) {
				t.Fatalf("it has the right %s", line)
			}
		}
	}

	s.Say("its binding is deleted, and another such kubeconfig made")
	s.MustKubectl("delete", "clusterrolebinding", "prole:viewer:owner")
	mustCLI(s, "kubeconfig", "--read-only", "--kubeconfig", filepath.Join(dir, "another"))
	if _, err := as("lab-read-only", "get nodes"); !forbidden(err) {
		t.Errorf("the earlier kubeconfig is let in again: %v", err)
	}

	s.Say("an operator's read-only kubeconfig ends with their credential")
	theirs := copyProject(t, s)
	mustCLI(s, "operator", "add", "ada", "-o", filepath.Join(filepath.Dir(theirs), "prole-operator.pem"))
	_, err = s.CLIWith(theirs, "kubeconfig", "--read-only", "--context", "ada", "--kubeconfig", file)
	s.Must(err)
	_, err = as("ada", "get nodes")
	s.Must(err)
	mustCLI(s, "revoke", "ada", "--yes")
	s.Await("ada is shut out", func() error {
		if _, err := as("ada", "get nodes"); !forbidden(err) {
			return errors.Join(errors.New("kubectl is not forbidden"), err)
		}
		return nil
	})
}
