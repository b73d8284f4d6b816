package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// tree holds files by their paths, which have slashes.
type tree map[string][]byte

func (t tree) names() []string { return slices.Sorted(maps.Keys(t)) }

func mode(name string) fs.FileMode {
	if strings.TrimSuffix(name, ".exe") == program {
		return 0o755
	}
	return 0o644
}

// tarball returns a .tar.gz that has the files in the directory top.
func tarball(top string, files tree, date time.Time) ([]byte, error) {
	var out bytes.Buffer
	z := gzip.NewWriter(&out)
	archive := tar.NewWriter(z)
	for _, name := range files.names() {
		header := &tar.Header{Name: path.Join(top, name), Size: int64(len(files[name])), Mode: int64(mode(name))}
		header.ModTime = date
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(files[name]); err != nil {
			return nil, err
		}
	}
	err := errors.Join(archive.Close(), z.Close())
	return out.Bytes(), err
}

// zipped is tarball for a .zip.
func zipped(top string, files tree, date time.Time) ([]byte, error) {
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	for _, name := range files.names() {
		header := &zip.FileHeader{Name: path.Join(top, name), Method: zip.Deflate, Modified: date}
		header.SetMode(mode(name))
		w, err := archive.CreateHeader(header)
		if err != nil {
			return nil, err
		}
		if _, err := w.Write(files[name]); err != nil {
			return nil, err
		}
	}
	err := archive.Close()
	return out.Bytes(), err
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestCompression) // the level is valid, and a buffer takes every write
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

// nfpmDir holds the package's description, and the module that pins nfpm.
const nfpmDir = "packaging/nfpm"

// deb lays the files out as in the archive, and has nfpm make a package of them.
func (r *release) deb(files tree, arch string) ([]byte, error) {
	stage, err := os.MkdirTemp("", "prole-deb-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(stage)
	const manual = "man/" + program + ".1"
	files[manual+".gz"] = gzipped(files[manual])
	for name, data := range files {
		if _, err := atomicfile.Write(filepath.Join(stage, name), data, mode(name)); err != nil {
			return nil, err
		}
	}
	target := filepath.Join(stage, "package.deb")
	env := []string{"STAGE=" + stage, "DEB_ARCH=" + arch, "DEB_VERSION=" + debianVersion(r.version),
		fmt.Sprint("SOURCE_DATE_EPOCH=", r.date.Unix())}
	if _, err := goTool(nfpmDir, env, "tool", "nfpm", "package", "--target", target); err != nil {
		return nil, err
	}
	return os.ReadFile(target)
}

// described splits what `git describe` prints into the tag's number, its pre-release, and what came after the tag.
var described = regexp.MustCompile(`^v?(\d+\.\d+\.\d+)(-.+?)??(-\d+-g[0-9a-f]+(?:-dirty)?|-dirty)?$`)

// debianVersion rewrites a version so that dpkg puts a pre-release before its
// release, later commits after it, and a build with no tag before all.
func debianVersion(version string) string {
	part := func(sign, text string) string {
		if text == "" {
			return ""
		}
		return sign + strings.ReplaceAll(strings.TrimPrefix(text, "-"), "-", ".")
	}
	match := described.FindStringSubmatch(version)
	if match == nil {
		return "0.0.0" + part("~", version)
	}
	return match[1] + part("~", match[2]) + part("+", match[3])
}
