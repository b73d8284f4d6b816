//go:build linux

package containers

import (
	"bufio"
	"context"
	"encoding/json"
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
	"google.golang.org/protobuf/encoding/protojson"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type testPod struct {
	namespace, name   string
	daemonSet, static bool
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
		metadata := &cri.PodSandboxMetadata{Namespace: p.namespace, Name: p.name, Uid: "uid", Attempt: 1}
		sandbox := &cri.PodSandbox{Id: "pod-" + p.name, Metadata: metadata, CreatedAt: 1 << 60}
		if p.daemonSet {
			sandbox.Labels = map[string]string{"pod-template-generation": "1"}
		}
		if p.static {
			sandbox.Annotations = map[string]string{"kubernetes.io/config.source": "file"}
		}
		list.Items = append(list.Items, sandbox)
	}
	return &list, nil
}

func (c *containerd) ListContainers(_ context.Context, r *cri.ListContainersRequest,
) (*cri.ListContainersResponse, error) {
	if r.GetFilter().GetState().GetState() != cri.ContainerState_CONTAINER_RUNNING {
		return nil, errors.New("all containers are asked for")
	}
	var list cri.ListContainersResponse
	for _, p := range c.pods {
		list.Containers = append(list.Containers, &cri.Container{
			Id: p.name, PodSandboxId: "pod-" + p.name, Annotations: p.annotations,
			Metadata: &cri.ContainerMetadata{Name: "main"},
		})
	}
	return &list, nil
}

func (c *containerd) ContainerStatus(_ context.Context, r *cri.ContainerStatusRequest,
) (*cri.ContainerStatusResponse, error) {
	p := c.pods[slices.IndexFunc(c.pods, func(p testPod) bool { return p.name == r.ContainerId })]
	if !r.Verbose {
		return &cri.ContainerStatusResponse{}, nil
	}
	// As containerd does, it shows the generated type by way of encoding/json.
	var config cri.ContainerConfig
	if err := protojson.Unmarshal([]byte("{"+p.config+"}"), &config); err != nil {
		return nil, err
	}
	info, err := json.Marshal(map[string]*cri.ContainerConfig{"config": &config})
	return &cri.ContainerStatusResponse{Info: map[string]string{"info": string(info)}}, err
}

func (c *containerd) PodSandboxStatus(_ context.Context, r *cri.PodSandboxStatusRequest,
) (*cri.PodSandboxStatusResponse, error) {
	network := &cri.PodSandboxNetworkStatus{Ip: "127.0.0.1"}
	return &cri.PodSandboxStatusResponse{Status: &cri.PodSandboxStatus{Id: r.PodSandboxId, Network: network}}, nil
}

func (c *containerd) ExecSync(_ context.Context, r *cri.ExecSyncRequest) (*cri.ExecSyncResponse, error) {
	c.note("%s runs %s", r.ContainerId, r.Cmd)
	return &cri.ExecSyncResponse{Stderr: []byte("no"), ExitCode: -1}, nil
}

func (c *containerd) StopContainer(_ context.Context, r *cri.StopContainerRequest,
) (*cri.StopContainerResponse, error) {
	// To the nearest ten, since a hook takes its time from the grace period.
	c.note("%s in %d", r.ContainerId, (r.Timeout+5)/10*10)
	return &cri.StopContainerResponse{}, nil
}

func (c *containerd) run(ctx context.Context, _ string, args ...string) ([]byte, error) {
	listener, err := net.Listen("unix", args[slices.Index(args, "-a")+1])
	if err != nil {
		return nil, err
	}
	return nil, c.serve(ctx, listener)
}

func (c *containerd) serve(ctx context.Context, listener net.Listener) error {
	server := grpc.NewServer()
	cri.RegisterRuntimeServiceServer(server, c)
	context.AfterFunc(ctx, server.Stop)
	return server.Serve(listener)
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
	err = errors.Join(err, os.MkdirAll(filepath.Dir(procs), 0o755), os.MkdirAll(root+stateDir, 0o755), cmd.Start())
	if err != nil {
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
		{namespace: "default", name: "vip", static: true, config: onHost},
		{namespace: "nas", name: "nfsd", config: privileged},
		{namespace: "kube-system", name: "dns"},
		{namespace: "default", name: "web", config: `"envs": [{"key": "A"}]`},
		{namespace: "default", name: "game", config: onHost},
		{namespace: "home", name: "zigbee", daemonSet: true, config: privileged + ", " + claim},
	}}, time.Hour)
	want := []string{
		"game in 30, web in 30, zigbee in 30",
		"csi in 30, dns in 30, mon in 30, nfsd in 30",
		"calico in 30, vip in 30",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestStoragePodsWaitForTheWorkloadsOfOtherNodes(t *testing.T) {
	c := &containerd{pods: []testPod{{namespace: "kube-system", name: "dns"}, {namespace: "default", name: "web"}}}
	r, _ := machine(t, "true")
	r.Run, r.AfterWorkloads = c.run, func() { c.note("wait") }
	if err := r.Stop(t.Context(), time.Hour); err != nil {
		t.Fatal(err)
	}
	if want := []string{"web in 30", "wait", "dns in 30"}; !slices.Equal(c.events, want) {
		t.Errorf("got %q, want %q", c.events, want)
	}
}

func TestContainerGetsItsHookAndItsGracePeriodWithinTheLimit(t *testing.T) {
	c := &containerd{}
	web := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		c.note("web gets %s", r.URL)
	}))
	defer web.Close()
	port := web.Listener.Addr().(*net.TCPAddr).Port
	c.pods = []testPod{
		{name: "db", annotations: map[string]string{
			terminationGraceKey: "120", preStopKey: `{"exec": {"command": ["flush", "a b"]}}`,
		}},
		{name: "evicted", annotations: map[string]string{terminationGraceKey: "120", deletionGraceKey: "60"}},
		{name: "slow", annotations: map[string]string{terminationGraceKey: "9223372036854775807"}},
		{name: "web", annotations: map[string]string{
			preStopKey: `{"httpGet": {"path": "quit?now=1", "port": "admin"}}`,
			portsKey:   fmt.Sprintf(`[{"name": "admin", "containerPort": %d}]`, port),
		}},
	}
	got := stopAll(t, c, 300*time.Second)
	want := []string{"db in 120, db runs [flush a b], evicted in 60, slow in 300, web gets /quit?now=1, web in 30"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTheAnswersOfTheRuntimeAreRead(t *testing.T) {
	r, _ := machine(t, "true")
	c := &containerd{pods: []testPod{{namespace: "shop", name: "db"}}}
	listener, err := net.Listen("unix", r.Root+socket)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = c.serve(t.Context(), listener) }()
	client := dialCRI(r.Root + socket)
	pods, err := listPods(t.Context(), client)
	if err != nil || len(pods) != 1 || pods[0].namespace+pods[0].name+pods[0].containers[0].name != "shopdbmain" {
		t.Fatalf("the pods are %+v (%v)", pods, err)
	}
	if address, err := client.address(t.Context(), "pod-db"); address != "127.0.0.1" {
		t.Errorf("the address is %q (%v)", address, err)
	}
	if err := client.exec(t.Context(), "db", []string{"false"}); fmt.Sprint(err) != "exit status -1" {
		t.Errorf("a hook that fails: %v", err)
	}
	if _, err := client.call(t.Context(), "Version", nil); !strings.Contains(fmt.Sprint(err), "not implemented") {
		t.Errorf("a call that fails: %v", err)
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
