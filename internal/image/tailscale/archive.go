package tailscale

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

// maxUnpacked bounds all that is read from an archive.
const maxUnpacked = 512 << 20

// Programs are the content of the two executables.
type Programs struct{ Daemon, Command []byte }

// Unpack reads the programs from an archive, and checks that they are for arch.
func Unpack(archive, arch string) (p Programs, err error) {
	f, err := os.Open(archive)
	if err != nil {
		return p, err
	}
	defer f.Close()
	z, err := gzip.NewReader(f)
	if err != nil {
		return p, fmt.Errorf("it is not a .tgz file: %w", err)
	}
	wanted := map[string]*[]byte{"tailscaled": &p.Daemon, "tailscale": &p.Command}
	content := io.LimitReader(z, maxUnpacked)
	for members := tar.NewReader(content); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return p, err
		}
		if program := wanted[path.Base(h.Name)]; program != nil && h.Typeflag == tar.TypeReg {
			*program, err = io.ReadAll(members)
			if err != nil {
				return p, err
			}
		}
	}
	// gzip's checksum comes after the end of the tar.
	if _, err := io.Copy(io.Discard, content); err != nil {
		return p, err
	}
	for _, name := range []string{"tailscaled", "tailscale"} {
		switch found, err := k3srelease.Arch(bytes.NewReader(*wanted[name])); {
		case *wanted[name] == nil:
			return p, fmt.Errorf("it holds no %s", name)
		case err != nil:
			return p, fmt.Errorf("%s: %w", name, err)
		case found != arch:
			return p, fmt.Errorf("its %s is for %s, but the base needs %s", name, found, arch)
		}
	}
	return p, nil
}
