// Package symlink follows symbolic links in a tree whose root need not be this machine's.
package symlink

import (
	"io/fs"
	"path"
	"strings"
	"syscall"
)

const maxLinks = 40 // as on Linux

// Resolve returns the clean absolute path that name leads to. No link or ".." leads above the root.
//
// It calls readLink with the absolute path of each element, whose parents hold no link; last says that no
// element follows. readLink returns the target, or "" to take the element as it is spelled.
func Resolve(name string, readLink func(at string, last bool) (string, error)) (string, error) {
	done, todo := "/", strings.Split(name, "/")
	for links := 0; len(todo) > 0; {
		at := path.Join(done, todo[0])
		todo = todo[1:]
		target, err := readLink(at, len(todo) == 0)
		switch {
		case err != nil:
			return "", err
		case target == "":
			done = at
			continue
		case links == maxLinks:
			return "", &fs.PathError{Op: "resolve", Path: name, Err: syscall.ELOOP}
		case path.IsAbs(target):
			done = "/"
		}
		links++
		todo = append(strings.Split(target, "/"), todo...)
	}
	return done, nil
}
