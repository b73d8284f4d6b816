// Package tailscale finds, checks and unpacks Tailscale's static archives.
package tailscale

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

const (
	stableURL  = "https://pkgs.tailscale.com/stable/"
	maxArchive = 256 << 20
)

var versionPattern = regexp.MustCompile(`^\d+\.\d+\.\d+$`)

// Pinned returns the archive of the release that the lock pins for asked, a version
// or stable. What the lock lacks is looked up and added to it, for the caller to save.
func Pinned(ctx context.Context, client *download.Client, lk *lock.Lock, asked, arch string) (download.File, error) {
	badPin := func(what string) error {
		err := fmt.Errorf("read %s: Tailscale's %s is damaged", lk.Path(), what)
		return hint.Usage(hint.With(err, `delete its "tailscale" section, and build again`))
	}
	var err error
	pin, version := lk.Tailscale, asked
	if asked == config.TailscaleStable && pin.Asked == asked {
		version = pin.Version
		if !versionPattern.MatchString(version) {
			return download.File{}, badPin("version")
		}
	} else if asked == config.TailscaleStable {
		version, err = newest(ctx, client)
		if err != nil {
			return download.File{}, err
		}
	}
	if pin.Version != version {
		pin.Version, pin.Assets = version, map[string]string{}
	}

	name := fmt.Sprintf("tailscale_%s_%s.tgz", version, arch)
	file := download.File{URL: stableURL + name, Limit: maxArchive}
	if sum, ok := pin.Assets[name]; ok {
		file.Sum, err = download.ParseSum(sum)
		if err != nil {
			return file, badPin("checksum")
		}
	} else {
		file.Sum, err = checksum(ctx, client, file.URL, name)
		if err != nil {
			return file, fmt.Errorf("find Tailscale %s for %s: %w", version, arch, err)
		}
	}
	pin.Asked, pin.Assets[name] = asked, string(file.Sum)
	lk.Tailscale = pin
	return file, nil
}

func newest(ctx context.Context, client *download.Client) (string, error) {
	data, err := client.Get(ctx, stableURL+"?mode=json&os=linux")
	if err != nil {
		return "", fmt.Errorf("find the newest Tailscale: %w", err)
	}
	var index struct{ TarballsVersion string }
	if json.Unmarshal(data, &index) != nil || !versionPattern.MatchString(index.TarballsVersion) {
		return "", hint.With(fmt.Errorf("find the newest Tailscale: %s names no release", stableURL),
			"a login page may be answering in the site's place; or set tailscale.version")
	}
	return index.TarballsVersion, nil
}

func checksum(ctx context.Context, client *download.Client, url, name string) (download.Sum, error) {
	sums, err := client.Sums(ctx, url+".sha256")
	if errors.Is(err, download.ErrNotFound) {
		return "", hint.With(err, "set tailscale.version to a release that %s lists", stableURL)
	} else if err != nil {
		return "", err
	}
	// The site gives the digits alone, and a mirror may add the name.
	if sum := cmp.Or(sums[""], sums[name]); sum != "" {
		return sum, nil
	}
	return "", hint.With(errors.New("its checksum file is for another file"),
		"check the mirror, or name a local file in tailscale.archive")
}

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
