// Package draft lays planned changes over a tree without writing them, so that
// each planner sees what the ones before it decided and a dry run touches nothing.
package draft

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Draft is a plan.Tree as it will be once its changes are written.
type Draft struct {
	base plan.Tree
	// pending holds the last change to each name. Names have no symlinks in their parents.
	pending map[string]plan.Change
	// replaced marks names where the base has a symlink or a file, so that
	// nothing of the base's shows through below them.
	replaced map[string]bool
}

func New(base plan.Tree) *Draft {
	return &Draft{base: base, pending: map[string]plan.Change{}, replaced: map[string]bool{}}
}

// Name turns a path as the running system sees it into a name of a plan.Tree.
func Name(p string) string {
	if name := strings.TrimPrefix(path.Clean("/"+p), "/"); name != "" {
		return name
	}
	return "."
}

// Exists reports whether tree has anything at one of paths, a dangling symlink included.
func Exists(tree plan.Tree, paths ...string) bool { return First(tree, paths...) != "" }

// First returns the first of paths that exists, or "".
func First(tree plan.Tree, paths ...string) string {
	for _, p := range paths {
		if _, err := tree.Lstat(Name(p)); err == nil {
			return p
		}
	}
	return ""
}

func Glob(tree plan.Tree, pattern string) []string {
	names, _ := fs.Glob(tree, Name(pattern)) // fails only on a bad pattern
	for i := range names {
		names[i] = "/" + names[i]
	}
	return names
}

func (d *Draft) Apply(changes ...plan.Change) error {
	for _, c := range changes {
		steps, err := d.Expand(c)
		if err != nil {
			return err
		}
		for _, step := range steps {
			name := Name(step.Path)
			if info, err := d.baseLstat(name); err == nil && !info.IsDir() {
				d.replaced[name] = true
			}
			d.pending[name] = step
		}
	}
	return nil
}

// Expand spells c out: its missing parents first, then c itself with the
// symlinks in its parents resolved. Removing what is absent yields nothing.
func (d *Draft) Expand(c plan.Change) ([]plan.Change, error) {
	steps, err := d.expand(c)
	if err != nil {
		return nil, fmt.Errorf("%s %s in the image: %w", c.Op, c.Path, err)
	}
	return steps, nil
}

func (d *Draft) expand(c plan.Change) ([]plan.Change, error) {
	name, err := d.resolve(Name(c.Path), false)
	if err != nil {
		return nil, err
	}
	c.Path = "/" + name
	info, err := d.lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if c.Op == plan.OpRemove {
			return nil, nil
		}
	case err != nil:
		return nil, err
	case info.IsDir() && c.Op != plan.OpMkdir:
		if entries, err := d.ReadDir(name); err != nil {
			return nil, err
		} else if len(entries) > 0 {
			return nil, errors.New("it is a directory that holds files")
		}
	}
	steps := []plan.Change{c}
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		if _, err := d.lstat(dir); err == nil {
			break
		}
		steps = append(steps, plan.Mkdir("/"+dir, 0o755, "a missing parent"))
	}
	slices.Reverse(steps)
	return steps, nil
}

// Changes returns the net effect on the base: removals, deepest first so that
// their space is free for what follows, and then the rest in order of path.
func (d *Draft) Changes() []plan.Change {
	var removals, rest []plan.Change
	for _, name := range slices.Sorted(maps.Keys(d.pending)) {
		c := d.pending[name]
		old, err := d.baseLstat(name)
		if err == nil && (c.Op == plan.OpRemove || old.IsDir() && c.Op != plan.OpMkdir) {
			removals = append(removals, plan.Remove(c.Path, c.Why))
		}
		if c.Op != plan.OpRemove {
			rest = append(rest, c)
		}
	}
	slices.Reverse(removals)
	return append(removals, rest...)
}

// Owner returns who owns a file. Where the filesystem has no owners it is root.
func Owner(info fs.FileInfo) (uid, gid int) {
	if owned, ok := info.Sys().(plan.Owned); ok {
		return owned.Owner()
	}
	return 0, 0
}

// Rewrite is plan.Write, but a file that is there keeps its mode and owner.
func Rewrite(tree plan.Tree, p string, data []byte, why string) plan.Change {
	c := plan.Write(p, data, why)
	if info, err := tree.Stat(Name(p)); err == nil {
		c.Mode = info.Mode().Perm()
		c.UID, c.GID = Owner(info)
	}
	return c
}

// ReadText returns a text file of the base as Linux programs want it, however an editor saved it:
// no byte-order mark, not UTF-16, and lines that end in LF. A missing file is empty.
func ReadText(tree plan.Tree, p string) (string, error) {
	data, err := tree.ReadFile(Name(p))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read %s in the base: %w", p, err)
	}
	plain := strings.TrimRight(text.PlainNoGuess(data), "\x00\x1a")
	if strings.Contains(plain, "\x00") {
		return "", Damaged(p, "it holds a NUL byte, so it is damaged or not text")
	}
	return plain, nil
}

// Damaged is the error for a file of the base that cannot be understood.
func Damaged(p, why string) error {
	return hint.With(fmt.Errorf("read %s in the base: %s", p, why), "fix it in the base, or use the vendor's image")
}
