// Package airgap stages container image archives, so that a node needs no registry.
package airgap

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// suffixes are the names that k3s imports; it passes over any other file in silence.
var suffixes = []string{".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.bz2", ".tbz", ".tar.lz4"}

// maxConfig bounds the archive members that are read as an image's JSON config.
const maxConfig = 1 << 20

// Stage returns the change that puts the archive at source into the image under name.
func Stage(source, name string) plan.Change {
	return plan.Change{
		Op: plan.OpWrite, Path: path.Join(paths.StagedImages, name), Source: source, Mode: 0o600,
		Why: "container images",
	}
}

// Plan stages the user's archives. It refuses one that holds no image for arch.
func Plan(ctx context.Context, archives []string, arch string) (changes []plan.Change, warnings []string, err error) {
	for _, archive := range archives {
		c := Stage(archive, filepath.Base(archive))
		if !slices.ContainsFunc(suffixes, func(s string) bool { return strings.HasSuffix(archive, s) }) {
			err := fmt.Errorf("stage %s: k3s would not import a file of that name", archive)
			return nil, nil, hint.Usage(hint.With(err, "give it one of the endings %s", strings.Join(suffixes, ", ")))
		}
		if slices.ContainsFunc(changes, func(other plan.Change) bool { return other.Path == c.Path }) {
			return nil, nil, hint.Usage(hint.With(fmt.Errorf("stage %s: another archive has the same name", archive),
				"rename one of them"))
		}
		found, err := architectures(ctx, archive)
		switch {
		case err != nil:
			return nil, nil, hint.With(fmt.Errorf("read image archive %s: %w", archive, err),
				"make it again, with `docker save` or `ctr images export`")
		case len(found) == 0:
			warnings = append(warnings, fmt.Sprintf("cannot tell whether %s holds images for %s", archive, arch))
		case !slices.Contains(found, arch):
			err := fmt.Errorf("%s holds images for %s, but the base is %s", archive, strings.Join(found, " and "), arch)
			return nil, nil, hint.With(err, "pull them with --platform linux/%s and save them again", arch)
		}
		changes = append(changes, c)
	}
	return changes, warnings, nil
}

// architectures lists those of the image configs in a Docker or OCI archive.
// An index is no evidence: it also names platforms that were never pulled.
func architectures(ctx context.Context, archive string) ([]string, error) {
	if strings.HasSuffix(archive, ".lz4") {
		return nil, nil
	}
	f, err := os.Open(archive)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	r, err := decompress(f)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	var found []string
	for members := tar.NewReader(r); ctx.Err() == nil; {
		member, err := members.Next()
		if errors.Is(err, io.EOF) {
			return found, nil
		}
		if err != nil {
			return nil, err
		}
		var config struct{ Architecture, OS string }
		if member.Size <= maxConfig && json.NewDecoder(members).Decode(&config) == nil &&
			config.OS == "linux" && config.Architecture != "" && !slices.Contains(found, config.Architecture) {
			found = append(found, config.Architecture)
		}
	}
	return nil, ctx.Err()
}

func decompress(f io.Reader) (io.ReadCloser, error) {
	r := bufio.NewReaderSize(f, 64<<10)
	magic, err := r.Peek(4)
	switch {
	case err != nil:
		return nil, errors.New("it is empty or unreadable")
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(r)
	case bytes.HasPrefix(magic, []byte("BZh")):
		return io.NopCloser(bzip2.NewReader(r)), nil
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		z, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	}
	return io.NopCloser(r), nil
}
