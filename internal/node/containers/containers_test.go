//go:build linux

package containers

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type testPod struct {
	namespace, name string
	daemonSet       bool
	// config is the container's, as containerd shows it.
	config      string
	annotations map[string]string
}

// containerd has one container in each pod, and notes what it is asked to do.
type containerd struct {
	cri.UnimplementedRuntimeServiceServer
	pods []testPod

	mu     sync.Mutex
	events []string
}

func (c *containerd) note(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events = append(c.events, fmt.Sprintf(format, args...))
}

func (c *containerd) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	var list cri.ListPodSandboxResponse
	for _, p := range c.pods {
		sandbox := &cri.PodSandbox{Id: p.name, Metadata: &cri.PodSandboxMetadata{Namespace: p.namespace, Name: p.name}}
		if p.daemonSet {
			sandbox.Labels = map[string]string{"pod-template-generation": "1"}
		}
		list.Items = append(list.Items, sandbox)
	}
	return &list, nil
}

func (c *containerd) ListContainers(context.Context, *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	var list cri.ListContainersResponse
	for _, p := range c.pods {
		list.Containers = append(list.Containers, &cri.Container{Id: p.name, PodSandboxId: p.name, Annotations: p.annotations})
	}
	return &list, nil
}

func (c *containerd) ContainerStatus(_ context.Context, r *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	p := c.pods[slices.IndexFunc(c.pods, func(p testPod) bool { return p.name == r.ContainerId })]
	return &cri.ContainerStatusResponse{Info: map[string]string{"info": `{"config": {` + p.config + `}}`}}, nil
}

func (c *containerd) PodSandboxStatus(context.Context, *cri.PodSandboxStatusRequest) (*cri.PodSandboxStatusResponse, error) {
	return &cri.PodSandboxStatusResponse{Status: &cri.PodSandboxStatus{Network: &cri.PodSandboxNetworkStatus{Ip: "127.0.0.1"}}}, nil
}

func (c *containerd) ExecSync(_ context.Context, r *cri.ExecSyncRequest) (*cri.ExecSyncResponse, error) {
	c.note("%s runs %s", r.ContainerId, r.Cmd)
	return &cri.ExecSyncResponse{ExitCode: 1}, nil
}

func (c *containerd) StopContainer(_ context.Context, r *cri.StopContainerRequest) (*cri.StopContainerResponse, error) {
	// To the nearest ten, since a hook takes its time from the grace period.
	c.note("%s in %d", r.ContainerId, (r.Timeout+5)/10*10)
	return &cri.StopContainerResponse{}, nil
}

func (c *containerd) run(ctx context.Context, _ string, args ...string) ([]byte, error) {
	listener, err := net.Listen("unix", args[slices.Index(args, "-a")+1])
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, c)
	context.AfterFunc(ctx, server.Stop)
	return nil, server.Serve(listener)
}

// machine has a directory for its root, in whose cgroup for pods a script runs. ended waits for what that prints.
func machine(t *testing.T, script string) (r Runtime, ended func() string) {
	root, err := os.MkdirTemp("", "cri") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(root) })
	procs := filepath.Join(root, "sys/fs/cgroup/kubepods.slice/cgroup.procs")
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script+"; echo ready; while :; do sleep 0.05; done")
	stdout, err := cmd.StdoutPipe()
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(procs), 0o755), os.MkdirAll(root+stateDir, 0o755), cmd.Start()); err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewScanner(stdout)
	lines.Scan()
	if err := os.WriteFile(procs, fmt.Appendln(nil, cmd.Process.Pid), 0o644); err != nil {
		t.Fatal(err)
	}
	last := make(chan string, 1)
	go func() {
		for lines.Scan() {
			last <- lines.Text()
		}
		_ = os.Remove(procs) // before the process is reaped, so that its ID cannot have passed to another
		_ = cmd.Wait()
		close(last)
	}()
	return Runtime{Root: root, Log: slog.New(slog.DiscardHandler), Sync: func() {}}, func() string { return <-last }
}

// stopAll returns the events before each sync, sorted.
func stopAll(t *testing.T, c *containerd, limit time.Duration) (groups []string) {
	r, _ := machine(t, "true")
	r.Run = c.run
	r.Sync = func() { c.note("sync") }
	if err := r.Stop(t.Context(), limit); err != nil {
		t.Fatal(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for rest := c.events; slices.Contains(rest, "sync"); {
		at := slices.Index(rest, "sync")
		groups, rest = append(groups, strings.Join(slices.Sorted(slices.Values(rest[:at])), ", ")), rest[at+1:]
	}
	return groups
}

func TestWorkloadsStopBeforeStorageAndThatBeforeTheNetwork(t *testing.T) {
	const (
		privileged = `"linux": {"security_context": {"privileged": true}}`
		onHost     = `"linux": {"security_context": {"namespace_options": {"network": 2}}}`
		claim      = `"mounts": [{"host_path": "/var/lib/kubelet/pods/1/volumes/kubernetes.io~csi/pvc-1/mount"}]`
		driver     = `"mounts": [{"host_path": "/var/lib/kubelet", "propagation": 2}]`
	)
	got := stopAll(t, &containerd{pods: []testPod{
		{namespace: "calico-system", name: "calico", daemonSet: true, config: onHost},
		{namespace: "rook", name: "csi", daemonSet: true, config: driver},
		{namespace: "rook", name: "mon"},
		{namespace: "nas", name: "nfsd", config: privileged},
		{namespace: "kube-system", name: "dns"},
		{namespace: "default", name: "web", config: `"envs": [{"key": "A", "value": "?"}]`},
		{namespace: "default", name: "game", config: onHost},
		{namespace: "home", name: "zigbee", daemonSet: true, config: privileged + ", " + claim},
	}}, time.Hour)
	want := []string{"game in 30, web in 30, zigbee in 30", "csi in 30, dns in 30, mon in 30, nfsd in 30", "calico in 30"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestContainerGetsItsHookAndItsGracePeriodWithinTheLimit(t *testing.T) {
	c := &containerd{}
	web := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { c.note("web gets %s", r.URL) }))
	defer web.Close()
	c.pods = []testPod{
		{name: "db", annotations: map[string]string{terminationGraceKey: "120", preStopKey: `{"exec": {"command": ["flush", "a b"]}}`}},
		{name: "evicted", annotations: map[string]string{terminationGraceKey: "120", deletionGraceKey: "60"}},
		{name: "slow", annotations: map[string]string{terminationGraceKey: "9223372036854775807"}},
		{name: "web", annotations: map[string]string{
			preStopKey: `{"httpGet": {"path": "quit?now=1", "port": "admin"}}`,
			portsKey:   fmt.Sprintf(`[{"name": "admin", "containerPort": %d}]`, web.Listener.Addr().(*net.TCPAddr).Port),
		}},
	}
	got := stopAll(t, c, 300*time.Second)
	want := []string{"db in 120, db runs [flush a b], evicted in 60, slow in 300, web gets /quit?now=1, web in 30"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWithoutContainerdAProcessIsToldBeforeItIsKilled(t *testing.T) {
	for _, tc := range []struct {
		script, want string
		limit        time.Duration
	}{
		{"trap 'sleep 0.5; echo saved; exit' TERM", "saved", time.Hour},
		{"trap '' TERM", "", 100 * time.Millisecond},
	} {
		r, ended := machine(t, tc.script)
		r.Run = func(context.Context, string, ...string) ([]byte, error) { return nil, os.ErrNotExist }
		err := r.Stop(t.Context(), tc.limit)
		if got := ended(); err != nil || got != tc.want {
			t.Errorf("%s: it printed %q, want %q; error: %v", tc.script, got, tc.want, err)
		}
	}
}
