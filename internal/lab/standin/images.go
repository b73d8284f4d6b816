//go:build linux

package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
)

const (
	pauseImage   = "standin.test/pause:1"
	busyboxImage = "standin.test/busybox:1"
)

// importImages gives containerd the stand-in's own two images, and the archives
// in agent/images. As with k3s, a bad archive is only logged.
func (a *agent) importImages(ctx context.Context) error {
	present, err := a.ctr(ctx, nil, "images", "check", "--quiet")
	if err != nil {
		return err
	}
	if names := strings.Fields(present); !slices.Contains(names, pauseImage) || !slices.Contains(names, busyboxImage) {
		archive, err := a.ownImages(ctx)
		if err != nil {
			return err
		}
		if _, err := a.ctr(ctx, bytes.NewReader(archive), "images", "import", "-"); err != nil {
			return err
		}
	}
	files, _ := filepath.Glob(a.file("images/*.tar*"))
	for _, file := range files {
		if err := a.importArchive(ctx, file); err != nil {
			logf("error", "Error encountered while importing %s: %v", file, err)
		} else {
			logf("info", "Imported images from %s", file)
		}
	}
	return nil
}

func (a *agent) importArchive(ctx context.Context, file string) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer f.Close()
	var archive io.Reader = f
	switch filepath.Ext(file) {
	case ".gz":
		archive, err = gzip.NewReader(f)
		if err != nil {
			return err
		}
	case ".zst":
		z, err := zstd.NewReader(f)
		if err != nil {
			return err
		}
		defer z.Close()
		archive = z
	}
	_, err = a.ctr(ctx, archive, "images", "import", "-")
	return err
}

func (a *agent) ctr(ctx context.Context, stdin io.Reader, args ...string) (string, error) {
	cmd := a.command(ctx, "ctr", append(
		[]string{"--address", containerdSocket, "--namespace", "k8s.io", "--connect-timeout", "2m"}, args...)...)
	cmd.Stdin = stdin
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("ctr %s: %w", strings.Join(args, " "), err)
	}
	return string(out), nil
}

// ownImages returns an archive, in Docker's format, of two images that share
// one layer of busybox.
func (a *agent) ownImages(ctx context.Context) ([]byte, error) {
	program, err := os.ReadFile(filepath.Join(a.tools, "bin/busybox"))
	if err != nil {
		return nil, err
	}
	applets, err := a.command(ctx, "busybox", "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("list busybox's applets: %w", err)
	}
	entries := []tarEntry{
		{Header: tar.Header{Name: "bin/", Typeflag: tar.TypeDir, Mode: 0o755}},
		{Header: tar.Header{Name: "tmp/", Typeflag: tar.TypeDir, Mode: 0o1777}},
		tarFile("bin/busybox", program),
	}
	for _, name := range strings.Fields(string(applets)) {
		if name != "busybox" {
			entries = append(entries,
				tarEntry{Header: tar.Header{Name: "bin/" + name, Typeflag: tar.TypeSymlink, Linkname: "busybox"}})
		}
	}
	layer, err := makeTar(entries...)
	if err != nil {
		return nil, err
	}
	config := func(command string) []byte {
		return fmt.Appendf(nil, `{"architecture": %q, "os": "linux", "config": {"Env": ["PATH=/bin"], "Cmd": %s},
			"rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}`, runtime.GOARCH, command, digest(layer))
	}
	return makeTar(
		tarFile("layer.tar", layer),
		tarFile("pause.json", config(`["sleep", "2147483647"]`)),
		tarFile("busybox.json", config(`["sh"]`)),
		tarFile("manifest.json", fmt.Appendf(nil, `[{"Config": "pause.json", "RepoTags": [%q], "Layers": ["layer.tar"]},
			{"Config": "busybox.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, pauseImage, busyboxImage)),
	)
}

type tarEntry struct {
	tar.Header
	content []byte
}

func tarFile(name string, content []byte) tarEntry {
	return tarEntry{tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}, content}
}

func makeTar(entries ...tarEntry) ([]byte, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, e := range entries {
		err := w.WriteHeader(&e.Header)
		if _, writeErr := w.Write(e.content); err != nil || writeErr != nil {
			return nil, errors.Join(err, writeErr)
		}
	}
	err := w.Close()
	return archive.Bytes(), err
}
