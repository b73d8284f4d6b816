//go:build linux

// Command standin takes the place of k3s in tests. It is as strict as k3s about
// configuration, tokens, node passwords and etcd membership, and as careless
// about syncing its files. It runs the real etcd, kine, Kubernetes components,
// containerd and flannel from a tools disk. It shares no code with the product,
// so that it cannot agree with the product's mistakes.
//
//	standin server|agent [flags]
//	standin kubectl|ctr [arguments]    also by a symbolic link of that name
//	standin --version
//
// These variables select native mode, for network namespaces on the host:
//
//	STANDIN_ROOT     prefixes every path, those in the configuration included
//	STANDIN_TOOLS    a directory with bin/, in place of the tools disk
//	STANDIN_FLANNEL  if set, flannel runs in the namespace though it has no pods
//
// In native mode, and in a guest without the tools disk, there is no kubelet:
// the stand-in keeps its own Node Ready, and runs no pods.
//
// It has no kube-proxy, packaged add-ons, manifests directory or
// snapshots of its own. Settings that it could only pretend to honour are fatal.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// version is what the stand-in says it is. A scenario that needs versions to differ
// appends a last line to the program's file, of versionMark and the version.
var version = func() string {
	tail := make([]byte, 64)
	if self, err := os.Open("/proc/self/exe"); err == nil {
		defer self.Close()
		size, _ := self.Seek(0, io.SeekEnd)
		_, _ = self.ReadAt(tail, size-int64(len(tail)))
	}
	if _, posed, ok := strings.Cut(string(tail), versionMark); ok {
		return posed
	}
	return "v1.34.3+standin1"
}()

const versionMark = "\nstand-in version "

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := run(ctx, os.Args); err != nil && ctx.Err() == nil {
		logf("fatal", "%v", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, argv []string) error {
	h, err := newHost()
	if err != nil {
		return err
	}
	if name := filepath.Base(argv[0]); name == "kubectl" || name == "ctr" {
		return h.execTool(name, argv[1:])
	}
	if len(argv) < 2 {
		return errors.New("usage: k3s server|agent|kubectl|ctr|--version")
	}
	switch command := argv[1]; command {
	case "--version", "-v":
		fmt.Printf("k3s version %s (stand-in)\ngo version %s\n", version, runtime.Version())
		return nil
	case "kubectl", "ctr":
		return h.execTool(command, argv[2:])
	case "server", "agent":
		return runNode(ctx, h, command == "server", argv[2:])
	default:
		return fmt.Errorf("the stand-in has no command %q", command)
	}
}

// runNode runs a server or an agent until it is stopped or any part of it fails.
func runNode(ctx context.Context, h host, isServer bool, args []string) error {
	cfg, err := loadConfig(h, isServer, args)
	if err != nil {
		return err
	}
	if err := checkClock(time.Now()); err != nil {
		return err
	}
	logf("info", "Starting k3s %s (stand-in)", version)
	n, err := newNode(h, cfg)
	if err != nil {
		return err
	}
	g := newGroup(ctx)
	if isServer && cfg.on("cluster-reset") {
		return resetCluster(g, n)
	} else if isServer {
		err = startServer(g, n)
	} else {
		err = startAgent(g, n)
	}
	if err != nil {
		g.fail(err)
	}
	return g.wait()
}

// logf writes a line in k3s's format, since the product reads the journal.
func logf(level, format string, args ...any) {
	fmt.Fprintf(os.Stderr, "time=%q level=%s msg=%q\n",
		time.Now().Format(time.RFC3339), level, fmt.Sprintf(format, args...))
}
