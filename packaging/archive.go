package main

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"errors"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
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
