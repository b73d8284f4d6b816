//go:build linux

package scenario

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/prole-image/prole-image/internal/lab"
)

// Volume is the directory of each node that its pod of ServeEverywhere has at /volume.
const Volume = "/var/lib/longhorn"

// The pods take the node's name servers, as CoreDNS does.
const webServers = `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      dnsPolicy: Default
      terminationGracePeriodSeconds: 1
      volumes: [{name: volume, hostPath: {path: ` + Volume + `, type: DirectoryOrCreate}}]
      containers:
        - name: web
          image: standin.test/busybox:1
          command: [httpd, -f, -h, /]
          volumeMounts: [{name: volume, mountPath: /volume}]
`

// ServeEverywhere gives every node a pod that serves its own files over HTTP.
func (s *Scene) ServeEverywhere() {
	s.T.Helper()
	file := filepath.Join(s.Lab.Dir(), "web.yaml")
	s.Must(os.WriteFile(file, []byte(webServers), 0o644))
	s.MustKubectl("apply", "--validate=false", "-f", file)
}

// InPod makes a guest's command of one for its pod of ServeEverywhere. The stand-in has no kubectl exec.
func InPod(command string) string {
	return `pod=$(pgrep -of '^httpd') || { echo the pod is not running >&2; exit 1; }
nsenter --all --target $pod /bin/` + command
}

// Member is a booted machine and the name of its Node.
type Member struct {
	*lab.VM
	Node string
}

// Talk has the pod of ServeEverywhere on one machine ask that on another for its name,
// and for a file that fills many packets. It says what happened.
func (s *Scene) Talk(from, to Member) (string, error) {
	pod, err := s.Kubectl("get", "pods", "-l", "app=web", "--field-selector", "spec.nodeName="+to.Node, "-o",
		"jsonpath={.items[*].metadata.name} {.items[*].status.podIP}")
	if err != nil {
		return "", err
	}
	name, addr, _ := strings.Cut(strings.TrimSpace(pod), " ")
	if addr == "" {
		return "", fmt.Errorf("the pod on %s has no address", to.Node)
	}
	answer, err := from.Run(InPod(fmt.Sprintf(
		`timeout 30 /bin/sh -c 'wget -qO /dev/null %[1]s/bin/busybox && wget -qO- %[1]s/etc/hostname'`,
		"http://"+addr)))
	if err == nil && answer != name {
		err = fmt.Errorf("%s answered %q in place of %s", addr, answer, name)
	}
	return fmt.Sprintf("the pod on %s asked %s on %s for its name: %s", from.Node, addr, to.Node, answer), err
}

// AwaitTalk waits until the pods of two machines have each reached the other.
func (s *Scene) AwaitTalk(a, b Member) {
	s.T.Helper()
	for _, way := range [][2]Member{{a, b}, {b, a}} {
		var said string
		s.Await(fmt.Sprintf("a pod on %s reaches one on %s", way[0].Node, way[1].Node), func() (err error) {
			said, err = s.Talk(way[0], way[1])
			return err
		})
		s.Say("  %s", said)
	}
}
