//go:build linux

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab"
)

// sandbox gives a pod's network namespace to the CNI plugin, as containerd does, and returns the holder's process id.
func (m *machine) sandbox() (pid string) {
	m.t.Helper()
	holder := m.lab.Start(m.net.Name+"-pod",
		m.net.Command("unshare", "--net", "sh", "-c", "echo pid $$; exec sleep 600"))
	_, err := holder.WaitLog(`pid \d+\n`, waitLimit)
	must(m.t, err)
	pid = strings.Fields(strings.SplitAfter(holder.Log(), "pid ")[1])[0]
	cmd := m.net.Command(m.tools + "/cni/flannel")
	cmd.Env = []string{
		"CNI_COMMAND=ADD", "CNI_CONTAINERID=pod", "CNI_IFNAME=eth0", "CNI_NETNS=/proc/" + pid + "/ns/net",
		"CNI_PATH=" + m.tools + "/cni",
	}
	cmd.Stdin = strings.NewReader(`{"subnetFile": "` + m.path("/run/flannel/subnet.env") +
		`", "dataDir": "` + m.path("/cni") + `"}`)
	if out, err := cmd.CombinedOutput(); err != nil {
		m.t.Fatalf("%v: %s", err, out)
	}
	return pid
}

func TestPodsReachEachOtherOverFlannel(t *testing.T) {
	s := newScene(t)
	s.env = []string{"STANDIN_FLANNEL=1"}
	const bundled = "prefer-bundled-bin: true"
	server := s.machine("server").start("server", bundled, "disable-scheduler: true")
	server.logs("Running flannel backend")
	a := s.machine("a").start("agent", bundled, server.serverLine(), "token: "+server.read(dataDir+"server/token"))
	a.logs("Running flannel backend")
	server.shows("10.42.1.0/24 10.42.0.0/24", "get", "nodes", "-o", "jsonpath={.items[*].spec.podCIDR}")

	server.sandbox()
	pod := a.sandbox()
	// The router has no route to the pods, so it can answer only what is masqueraded.
	for _, to := range []string{"10.42.0.2", s.lan.Addr.String()} {
		must(t, lab.Eventually(waitLimit, func() error {
			_, err := a.net.Output("sh", "-ec", `echo 1 >/proc/sys/net/ipv4/ip_forward
				nsenter --net=/proc/$1/ns/net $2/bin/busybox ping -c 1 -W 2 $3`, "sh", pod, s.tools, to)
			return err
		}))
	}
}

func TestNameServersOfPods(t *testing.T) {
	const lan, upstream = "nameserver 192.0.2.1\n", "nameserver 192.0.2.2\n"
	const public, stub = "nameserver 8.8.8.8\n", "nameserver 127.0.0.53\n"
	for _, c := range []struct{ etc, resolved, flag, want string }{
		{etc: lan, resolved: upstream, want: lan},
		{etc: stub, resolved: upstream, want: upstream},
		{etc: lan + "nameserver ::1\n", want: public},
		{etc: lan + "nameserver fe80::1%eth0\n", want: public},
		{etc: "search lan\n", want: public},
		{etc: stub, flag: "/etc/resolv.conf", want: stub},
	} {
		h := host{root: t.TempDir()}
		must(t, writeFile(h.path("/etc/resolv.conf"), []byte(c.etc), 0o644))
		must(t, writeFile(h.path("/run/systemd/resolve/resolv.conf"), []byte(c.resolved), 0o644))
		cfg, err := loadConfig(h, false, []string{"--resolv-conf=" + c.flag})
		must(t, err)
		file, err := (&agent{node: &node{host: h, cfg: cfg}}).resolvConf()
		must(t, err)
		if got, _ := os.ReadFile(file); string(got) != c.want {
			t.Errorf("%+v: pods get %q", c, got)
		}
	}
}
