//go:build linux

// Package debs makes packages and a mirror of them, and has the real apt and dpkg work on a directory of their own.
package debs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/node/program"
)

// Package is one for any architecture.
type Package struct {
	Name, Version string
	// Control holds further lines of its control file.
	Control string
	// Files are by their paths, which begin with DEBIAN/ for its scripts.
	Files map[string]string
}

// Mirror is a directory with an unsigned flat repository.
type Mirror struct {
	Dir string
	// Codename is that of its release.
	Codename string

	index string
	date  time.Time
}

// Publish adds packages.
func (m *Mirror) Publish(packages ...Package) error {
	for _, p := range packages {
		if err := m.add(p); err != nil {
			return fmt.Errorf("make %s: %w", p.Name, err)
		}
	}
	// apt fetches only what is newer, by whole seconds.
	m.date = cmp.Or(m.date, time.Now().Add(-time.Hour)).Add(time.Minute)
	release := fmt.Sprintf("Codename: %s\nDate: %s\nSHA256:\n %x %d Packages\n", cmp.Or(m.Codename, "lab"),
		m.date.UTC().Format(time.RFC1123), sha256.Sum256([]byte(m.index)), len(m.index))
	return errors.Join(put(m.Dir, map[string]string{"Packages": m.index, "Release": release}),
		os.Chtimes(m.Dir+"/Packages", m.date, m.date), os.Chtimes(m.Dir+"/Release", m.date, m.date))
}

func (m *Mirror) add(p Package) error {
	control := fmt.Sprintf("Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: nobody\nDescription: a test\n%s",
		p.Name, p.Version, p.Control)
	name := p.Name + "_" + p.Version + ".deb"
	file := filepath.Join(m.Dir, name)
	tree := file + ".tree"
	if err := errors.Join(put(tree, p.Files), put(tree, map[string]string{"DEBIAN/control": control})); err != nil {
		return err
	}
	_, err := program.Run(context.Background(), "dpkg-deb", "--root-owner-group", "-Znone", "--build", tree, file)
	data, readErr := os.ReadFile(file)
	m.index += fmt.Sprintf("%sFilename: ./%s\nSize: %d\nSHA256: %x\n\n", control, name, len(data), sha256.Sum256(data))
	return errors.Join(err, readErr, os.RemoveAll(tree))
}

func put(dir string, files map[string]string) error {
	for name, content := range files {
		if _, err := atomicfile.Write(filepath.Join(dir, name), []byte(content), 0o755); err != nil {
			return err
		}
	}
	return nil
}

// Source is the line of a sources.list for a Mirror at a URL.
func Source(url string) string { return "deb [trusted=yes] " + url + " ./\n" }

const aptConf = "/etc/apt/lab.conf"

// Init makes root a system with no packages, whose one source is m. Scripts run outside it, and must use $DPKG_ROOT.
func Init(root string, m *Mirror) error {
	conf := fmt.Sprintf("Dir %q;\nDir::State::status %q;\nAPT::Sandbox::User \"root\";\nDPkg::Options {\"%s\";};\n",
		root+"/", root+"/var/lib/dpkg/status", strings.Join(dpkgOptions(root), `"; "`))
	err := put(root, map[string]string{
		aptConf: conf, "etc/apt/sources.list": Source("copy:" + m.Dir), "var/lib/dpkg/status": "",
	})
	for _, dir := range strings.Fields("etc/apt/apt.conf.d etc/apt/preferences.d var/lib/apt/lists/partial " +
		"var/cache/apt/archives/partial var/lib/dpkg/updates var/lib/dpkg/info var/log/apt usr boot") {
		err = errors.Join(err, os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	return err
}

func dpkgOptions(root string) []string {
	return []string{
		"--root=" + root, "--log=" + root + "/var/log/dpkg.log",
		"--force-script-chrootless,not-root,bad-path,unsafe-io",
	}
}

// Runs reports whether a program is one of Runner's.
func Runs(name string) bool {
	return strings.HasPrefix(name, "apt-") || name == "dpkg" || name == "sync"
}

// Runner runs the programs of an update on a root of Init, and never on this machine's own.
func Runner(root string) program.Runner {
	return func(ctx context.Context, name string, args ...string) ([]byte, error) {
		if _, err := os.Stat(root + aptConf); err != nil {
			return nil, err
		}
		switch name {
		case "apt-get", "apt-cache", "apt-mark":
			return program.Run(ctx, "env", append([]string{"APT_CONFIG=" + root + aptConf, name}, args...)...)
		case "dpkg":
			return program.Run(ctx, name, append(dpkgOptions(root), args...)...)
		case "sync":
			return nil, nil // it would write out all of this machine's filesystem
		}
		return nil, fmt.Errorf("%s is no program of an update", name)
	}
}
