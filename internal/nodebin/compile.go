package nodebin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/prole-image/prole-image/internal/download"
)

const (
	module  = "github.com/prole-image/prole-image"
	command = "./cmd/prole-firstboot"
)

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
	version := info.Main.Version
	out, err := cache.Entry(ctx, "node", version+"-"+arch, "prole-firstboot "+version+" "+arch, func(out string) error {
		query := module + "@" + version
		if _, err := goTool(ctx, os.TempDir(), nil, "mod", "download", query); err != nil {
			return err
		}
		dir, err := goTool(ctx, os.TempDir(), nil, "list", "-m", "-f", "{{.Dir}}", query)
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

// checkout finds the source by the path that the compiler recorded for this file.
// It never looks in the working directory, whose code nobody has vouched for.
func checkout() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	dir := filepath.Join(filepath.Dir(file), "..", "..")
	if _, err := os.Stat(filepath.Join(dir, command)); err != nil || !filepath.IsAbs(dir) {
		return "", errors.New("the source it was built from is not on this machine")
	}
	return dir, nil
}

func build(ctx context.Context, dir, arch, out string, log io.Writer) error {
	fmt.Fprintf(log, "Compiling the node binary for %s\n", arch)
	env := []string{"CGO_ENABLED=0", "GOOS=linux", "GOARCH=" + arch, "GOARM=7", "GOAMD64=v1", "GOWORK=off"}
	_, err := goTool(ctx, dir, env, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", out, command)
	return err
}

func goTool(ctx context.Context, dir string, env []string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	if err != nil {
		return "", errors.New(strings.TrimSpace(fmt.Sprintf("go %s: %v\n%s", args[0], err, &stderr)))
	}
	return strings.TrimSpace(string(out)), nil
}
