//go:build linux

package reset

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/prole-image/prole-image/internal/node/livefs"
	"github.com/prole-image/prole-image/internal/node/storage"
	"github.com/prole-image/prole-image/internal/node/storage/blockdev"
	"github.com/prole-image/prole-image/internal/provision/record"
)

// findSetUp spares what the config and the base have among k3s's files, such as
// a manifest or a template for containerd, since the machine joins again with them.
func (j *job) findSetUp() error {
	if j.Uninstall || !j.hasDisk {
		return nil
	}
	built, err := record.Read(livefs.Tree(j.Root))
	if err != nil {
		return err
	}
	files := built.Paths()
	for _, target := range []string{rancherBind, kubeletBind} {
		if j.binds[target].onDisk == j.resolve(target) {
			continue // without a bind, the card has no copy of its own
		}
		if err := j.underneath(target, func(card *os.File) error {
			return fs.WalkDir(os.DirFS(byDescriptor(card)), ".", func(name string, e fs.DirEntry, err error) error {
				if err == nil && !e.IsDir() && !storage.IsNodeState(filepath.Join(target, name)) {
					files = append(files, filepath.Join(target, name))
				}
				return err
			})
		}); err != nil {
			return err
		}
	}
	for target, b := range j.binds {
		for _, file := range files {
			if blockdev.Within(file, target) {
				j.spared[rebase(file, target, b.live)] = true
				j.setUp = append(j.setUp, rebase(file, target, b.live))
			}
		}
	}
	return nil
}

// addAllButSetUp is addContent for what is to be moved whole. It opens a directory that holds a file to be spared.
func (p *picker) addAllButSetUp(dir place, except ...place) {
	found, err := p.list(dir, except...)
	p.err = errors.Join(p.err, err)
	for _, at := range found {
		if slices.ContainsFunc(p.setUp, func(file string) bool { return blockdev.Within(file, at.String()) }) {
			p.addAllButSetUp(at)
		} else {
			p.add(at)
		}
	}
}
