// Package nodebin supplies prole-firstboot for an image's architecture.
//
// A release, built with the tag embednode, carries the binaries. Any other build
// takes them from the directory that PROLE_NODE_BINARIES names, or else compiles
// the one it needs from its own source.
package nodebin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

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
