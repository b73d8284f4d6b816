//go:build linux

package scenario

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lab"
)

// EtcdCertificates is where a server keeps what etcdctl needs.
const EtcdCertificates = "/var/lib/rancher/k3s/server/tls/etcd"

// AwaitEtcd waits until etcdctl finds every member healthy and voting, and these nodes to be the members.
// It asks at address, with the files of EtcdCertificates that read returns.
func (s *Scene) AwaitEtcd(address fmt.Stringer, read func(path string) string, nodes ...string) {
	s.T.Helper()
	tools, err := lab.ToolsDir()
	s.Must(err)
	dir := s.Lab.Dir()
	flags := []string{
		fmt.Sprintf("--endpoints=https://%s:2379", address), "--command-timeout=30s", "--dial-timeout=30s",
	}
	for flag, name := range map[string]string{"cacert": "server-ca.crt", "cert": "client.crt", "key": "client.key"} {
		s.Must(os.WriteFile(filepath.Join(dir, name), []byte(read(EtcdCertificates+"/"+name)), 0o600))
		flags = append(flags, "--"+flag+"="+filepath.Join(dir, name))
	}
	etcdctl := func(args ...string) (string, error) {
		return s.Laptop.Output("env",
			slices.Concat([]string{"NO_PROXY=*", "no_proxy=*", filepath.Join(tools, "bin/etcdctl")}, flags, args)...)
	}
	nodes = slices.Sorted(slices.Values(nodes))
	s.Await("etcdctl finds the healthy members "+strings.Join(nodes, ", "), func() error {
		out, err := etcdctl("member", "list", "-w", "json")
		if err != nil {
			return err
		}
		var list struct {
			Members []struct {
				Name      string
				IsLearner bool
			}
		}
		if err := json.Unmarshal([]byte(out), &list); err != nil {
			return err
		}
		var names []string
		for _, m := range list.Members {
			if m.IsLearner || m.Name == "" {
				return fmt.Errorf("%q does not vote", m.Name)
			}
			names = append(names, m.Name[:strings.LastIndex(m.Name, "-")])
		}
		slices.Sort(names)
		if !slices.Equal(names, nodes) {
			return fmt.Errorf("the members are %q", names)
		}
		_, err = etcdctl("endpoint", "health", "--cluster")
		return err
	})
}

// AwaitEtcd is Scene.AwaitEtcd, asked of this server.
func (n *Native) AwaitEtcd(nodes ...string) {
	n.scene.T.Helper()
	n.scene.AwaitEtcd(n.Addr, func(path string) string {
		data, err := os.ReadFile(n.Path(path))
		n.scene.Must(err)
		return string(data)
	}, nodes...)
}
