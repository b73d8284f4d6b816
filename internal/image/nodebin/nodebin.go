// Package nodebin supplies prole-firstboot for an image's architecture.
//
// A release, built with the tag embednode, carries the binaries. Any other build
// takes them from the directory that PROLE_NODE_BINARIES names, or else compiles
// the one it needs from its own source.
package nodebin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

// DirEnv names a directory that holds prole-firstboot-amd64, -arm64 and -arm.
const DirEnv = "PROLE_NODE_BINARIES"

// Get returns the node binary for arch. It tells log when it has to compile.
func Get(ctx context.Context, arch string, cache *download.Cache, log io.Writer) ([]byte, error) {
	name := "prole-firstboot-" + arch
	if data, err := embedded.ReadFile("bin/" + name); err == nil {
		return data, nil
	}
	if dir := os.Getenv(DirEnv); dir != "" {
		data, err := read(filepath.Join(dir, name), arch)
		return data, hint.With(err, "put the binary for %s there, or unset %s", arch, DirEnv)
	}
	data, err := compile(ctx, arch, cache, log)
	if err != nil && !errors.Is(err, context.Canceled) {
		err = hint.With(fmt.Errorf("this prole-image carries no node binaries, and could not build one: %w", err),
			"check that Go is installed and can download modules; "+
				"or use a release, or set %s to a directory that holds %s", DirEnv, name)
	}
	return data, err
}

func read(path, arch string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the node binary: %w", err)
	}
	if got, err := k3srelease.Arch(bytes.NewReader(data)); err != nil || got != arch {
		return nil, fmt.Errorf("%s is not a Linux program for %s", path, arch)
	}
	return data, nil
}

const command = "./cmd/prole-firstboot"

// compile builds the node binary from the source that this program was built from.
func compile(ctx context.Context, arch string, cache *download.Cache, log io.Writer) ([]byte, error) {
	info, ok := debug.ReadBuildInfo()
	// Only a module that the go tool downloaded has a checksum. A checkout may
	// change at any time, so its binary is left to the go tool's own cache.
	if !ok || info.Main.Sum == "" {
		dir, err := checkout()
		if err != nil {
			return nil, err
		}
		tmp, err := os.MkdirTemp("", "prole-node-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(tmp)
		out := filepath.Join(tmp, "prole-firstboot")
		if err := build(ctx, dir, arch, out, log); err != nil {
			return nil, err
		}
		return read(out, arch)
	}
	main := info.Main
	label := fmt.Sprintf("prole-firstboot %s %s", main.Version, arch)
	out, err := cache.Entry(ctx, "node", label+" "+main.Sum, label, func(out string) error {
		dir, err := source(ctx, main)
		if err != nil {
			return err
		}
		return build(ctx, dir, arch, out, log)
	})
	if err != nil {
		return nil, err
	}
	return read(out, arch)
}

// source returns the directory of a module in the go tool's cache, and downloads
// it if it is gone. It must have the checksum that this program was built with,
// so no checksum database is asked: it would not know a private copy.
func source(ctx context.Context, module debug.Module) (string, error) {
	// An empty directory has no go.mod that could replace the module.
	empty, err := os.MkdirTemp("", "prole-node-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(empty)
	query := module.Path + "@" + module.Version
	out, err := goTool(ctx, empty, []string{"GONOSUMDB=" + module.Path}, "mod", "download", "-json", query)
	var got struct{ Dir, Sum, Error string }
	err = cmp.Or(err, json.Unmarshal(out, &got))
	if got.Error != "" {
		return "", errors.New(got.Error)
	}
	if err == nil && got.Sum != module.Sum {
		return "", fmt.Errorf("%s has changed since it was installed: its checksum is %s, and was %s",
			query, got.Sum, module.Sum)
	}
	return got.Dir, err
}

// checkout finds the source by the path that the compiler recorded for this file.
// It never looks in the working directory, whose code is not trusted.
func checkout() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	dir := filepath.Join(filepath.Dir(file), "..", "..", "..")
	if _, err := os.Stat(filepath.Join(dir, command)); err != nil || !filepath.IsAbs(dir) {
		return "", errors.New("the source it was built from is not on this machine")
	}
	return dir, nil
}

// build has the Makefile's flags, so that it gives the bytes that a release carries.
func build(ctx context.Context, dir, arch, out string, log io.Writer) error {
	fmt.Fprintf(log, "Compiling the node binary for %s, which can take a few minutes the first time\n", arch)
	env := []string{"CGO_ENABLED=0", "GOOS=linux", "GOARCH=" + arch, "GOARM=7", "GOARM64=v8.0", "GOAMD64=v1"}
	_, err := goTool(ctx, dir, env, "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", out, command)
	return err
}

// goTool returns the go tool's standard output, even if it fails.
func goTool(ctx context.Context, dir string, env []string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, slices.Concat(os.Environ(), env, []string{"GOWORK=off"}), &stderr
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if err != nil {
		err = errors.New(strings.TrimSpace(fmt.Sprintf("go %s: %v\n%s", args[0], err, &stderr)))
	}
	return out, err
}
