package addons

import (
	"io/fs"
	"os"
)

// walk visits the files below dir in the order of their paths, which it gives with slashes and from dir.
func walk(dir string, skip func(name string, isDir bool) bool, visit func(name string) error) error {
	return fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
			return err
		case !skip(name, entry.IsDir()):
			if !entry.IsDir() {
				return visit(name)
			}
		case entry.IsDir():
			return fs.SkipDir
		}
		return nil
	})
}
