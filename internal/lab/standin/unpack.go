//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// shim runs from the data directory, which is how k3s's are told from others.
const shim = "containerd-shim-runc-v2"

// unpack does as k3s's launcher does. It fills data/HASH once, syncs nothing, and from then on trusts what is there.
func (n *node) unpack() error {
	self := []byte("the stand-in for k3s " + version + "\n")
	dir := n.data("data", digest(fmt.Append(self, n.bare())))
	if !exists(filepath.Join(dir, "bin/k3s")) {
		if err := n.unpackInto(dir, self); err != nil {
			return fmt.Errorf("extracting data: %w", err)
		}
	}
	// k3s would now run that file.
	if program, _ := os.ReadFile(filepath.Join(dir, "bin/k3s")); !bytes.Equal(program, self) {
		return fmt.Errorf("exec %s/bin/k3s failed: exec format error", dir)
	}
	return nil
}

func (n *node) unpackInto(dir string, self []byte) (err error) {
	bin, current := filepath.Join(dir+"-tmp", "bin"), n.data("data/current")
	if err := errors.Join(os.RemoveAll(dir+"-tmp"), os.MkdirAll(bin, 0o755)); err != nil {
		return err
	}
	programs := map[string][]byte{"k3s": self}
	if !n.bare() {
		programs[shim], err = os.ReadFile(filepath.Join(n.tools, "bin", shim))
		// k3s has these too, but they would take minutes to copy in an emulated machine.
		for _, name := range []string{"containerd", "runc"} {
			err = errors.Join(err, os.Symlink(filepath.Join(n.tools, "bin", name), filepath.Join(bin, name)))
		}
	}
	var sums []byte
	for _, name := range slices.Sorted(maps.Keys(programs)) {
		sums = fmt.Appendf(sums, "%s %s\n", digest(programs[name]), name)
		err = errors.Join(err, writeFile(filepath.Join(bin, name), programs[name], 0o755))
	}
	if err := errors.Join(err, writeFile(filepath.Join(bin, ".sha256sums"), sums, 0o644)); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(current), os.Symlink(dir, current), os.Rename(dir+"-tmp", dir))
}
