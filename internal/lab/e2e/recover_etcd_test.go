//go:build linux && e2e

package e2e

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/node/k3s"
)

// A member cannot tell an entry that the others have committed from one that they never got. This stages the second,
// which etcd's own reset drops.
func TestUpkeepRecoveryKeepsTheEndOfEtcdsLog(t *testing.T) {
	s := newScene(t, "")
	tools, err := lab.ToolsDir()
	s.Must(err)
	files := k3s.Install{Root: s.Lab.Dir()}
	data := filepath.Join(files.Root, k3s.DefaultDataDir, "server/db/etcd")
	start := func(name, dir string, port int, flags ...string) *lab.Process {
		clients, peers := "http://127.0.0.1:"+strconv.Itoa(port), "http://127.0.0.1:"+strconv.Itoa(port+1)
		cmd := s.Laptop.Command(filepath.Join(tools, "bin/etcd"), append(flags, "--name="+name, "--data-dir="+dir,
			"--listen-client-urls="+clients, "--advertise-client-urls="+clients, "--listen-peer-urls="+peers,
			"--initial-advertise-peer-urls="+peers, "--heartbeat-interval=500", "--election-timeout=10000",
			"--initial-cluster=a=http://127.0.0.1:2380,b=http://127.0.0.1:2390")...)
		cmd.Env = []string{}
		return s.Lab.Start(name+strings.Join(flags, ""), cmd)
	}
	etcdctl := func(args ...string) *exec.Cmd {
		cmd := s.Laptop.Command(filepath.Join(tools, "bin/etcdctl"), args...)
		cmd.Env = []string{}
		return cmd
	}
	a, b := start("a", data, 2379), start("b", filepath.Join(s.Lab.Dir(), "b"), 2389)
	s.Await("a leads", func() error {
		out, err := etcdctl("endpoint", "status").Output()
		if fields := strings.Split(string(out), ", "); err == nil && fields[4] == "true" {
			return etcdctl("put", "first", "kept").Run()
		} else if err == nil {
			err = etcdctl("--endpoints=127.0.0.1:2389", "move-leader", fields[1]).Run()
		}
		return errors.Join(err, errors.New("not yet"))
	})
	_, before, err := files.Etcd().LastEntry()
	s.Must(err)
	b.Kill()
	_ = etcdctl("--command-timeout=5s", "put", "last", "kept").Run() // it is logged, and never committed
	a.Kill()
	if _, after, err := files.Etcd().LastEntry(); err != nil || after <= before {
		t.Fatalf("the log has gone from %d to %d: %v", before, after, err)
	}

	s.Must(os.WriteFile(filepath.Join(data, "name"), []byte("a"), 0o600))
	var got []byte
	files.Run = func(context.Context, string, ...string) ([]byte, error) {
		defer start("a", data, 2379, "--force-new-cluster").Kill()
		return nil, lab.Eventually(time.Minute, func() (err error) {
			got, err = etcdctl("get", "--prefix", "").Output()
			return err
		})
	}
	s.Must(files.Etcd().Recover(t.Context(), files.Aside(time.Now())))
	wantInOrder(t, "etcd", string(got), "first\nkept", "last\nkept")
}
