// Package record keeps, in an image, what a build put there and what that
// replaced. A later build undoes it all before it plans, so nothing is doubled
// and whatever the config no longer names is gone.
package record

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Path is where an image keeps its record. It quotes replaced files, so it is root-only.
const Path = "/etc/prole/build.json"

const (
	version = 1
	// maxKept separates settings, which are hashed and kept, from programs and
	// archives, which are known by their size.
	maxKept = 1 << 20
)

type Record struct {
	Version int              `json:"version"`
	Files   map[string]Entry `json:"files"`
}

type Entry struct {
	// Left describes what the build left there, to notice later edits.
	Left string `json:"left"`
	// Was is what the path held before. It is nil if that was nothing, or too large to keep.
	Was *Original `json:"was,omitempty"`
	// Lasting is as in plan.Change.
	Lasting bool `json:"lasting,omitempty"`
}

// Original is a file or symlink of the base.
type Original struct {
	Data   []byte      `json:"data,omitempty"`
	Target string      `json:"target,omitempty"`
	Mode   fs.FileMode `json:"mode,omitempty"`
	UID    int         `json:"uid,omitempty"`
	GID    int         `json:"gid,omitempty"`
}

// The values of Entry.Left that describe no content.
const (
	leftNothing = "nothing"
	leftDir     = "directory"
)

func New() *Record { return &Record{Version: version, Files: map[string]Entry{}} }

// Read returns the record in tree. That of an image which is not ours is empty.
func Read(tree plan.Tree) (*Record, error) {
	r := New()
	data, err := tree.ReadFile(draft.Name(Path))
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	}
	if err == nil {
		err = json.Unmarshal(data, r)
	}
	if err == nil && r.Version != version {
		err = fmt.Errorf("it has version %d, and this release reads version %d", r.Version, version)
	}
	if err != nil {
		return nil, hint.With(fmt.Errorf("read %s in the image: %w", Path, err), "build from the vendor's image")
	}
	return r, nil
}

// Apply adds changes to d, and notes what they replace.
func (r *Record) Apply(d *draft.Draft, changes ...plan.Change) error {
	for _, c := range changes {
		steps, err := d.Expand(c)
		if err != nil {
			return err
		}
		for _, step := range steps {
			if err := r.apply(d, step); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Record) apply(d *draft.Draft, c plan.Change) (err error) {
	entry, seen := r.Files[c.Path]
	if !seen {
		if info, err := d.Lstat(draft.Name(c.Path)); err == nil && info.IsDir() && c.Op == plan.OpMkdir {
			return d.Apply(c) // the directory is the base's, and stays
		}
		entry.Was, err = original(d, c.Path)
		if err != nil {
			return err
		}
	}
	if err := d.Apply(c); err != nil {
		return err
	}
	entry.Lasting = c.Lasting
	entry.Left, err = describe(d, c.Path)
	r.Files[c.Path] = entry
	return err
}

func (r *Record) Save(d *draft.Draft) error {
	data, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return d.Apply(plan.WriteSecret(Path, append(data, '\n'), "what this build changed"))
}

func (r *Record) Paths() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.Files)), func(p string) bool {
		return r.Files[p].Left == leftDir || r.Files[p].Left == leftNothing
	})
}

// TakeLasting moves the Lasting entries to a record of their own, so that Undo leaves them.
func (r *Record) TakeLasting() *Record {
	lasting := New()
	for p, entry := range r.Files {
		if entry.Lasting {
			lasting.Files[p] = entry
			delete(r.Files, p)
		}
	}
	return lasting
}

// Undo takes the recorded build out of d. It leaves alone, and returns, the
// paths that someone has changed since.
func (r *Record) Undo(d *draft.Draft) (edited []string, err error) {
	const why = "from an earlier build"
	if err := d.Apply(plan.Remove(Path, why)); err != nil {
		return nil, err
	}
	for _, p := range slices.Backward(slices.Sorted(maps.Keys(r.Files))) {
		entry := r.Files[p]
		now, err := describe(d, p)
		if err != nil {
			return nil, err
		}
		if now != entry.Left {
			if now != leftNothing {
				edited = append(edited, p)
			}
			continue
		}
		if entries, _ := d.ReadDir(draft.Name(p)); now == leftDir && len(entries) > 0 {
			continue
		}
		if err := d.Apply(entry.Was.restore(p, why)); err != nil {
			return nil, err
		}
	}
	return edited, nil
}

// WhyRestored marks a change that puts a file of the base back.
const WhyRestored = "as in the base"

func (o *Original) restore(p, why string) plan.Change {
	switch {
	case o == nil:
		return plan.Remove(p, why)
	case o.Target != "":
		return plan.Symlink(p, o.Target, WhyRestored)
	}
	return plan.Change{Op: plan.OpWrite, Path: p, Data: o.Data, Mode: o.Mode, UID: o.UID, GID: o.GID, Why: WhyRestored}
}

func original(tree plan.Tree, p string) (*Original, error) {
	name := draft.Name(p)
	info, err := tree.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case info.Mode()&fs.ModeSymlink != 0:
		target, err := tree.ReadLink(name)
		return &Original{Target: target}, err
	case !info.Mode().IsRegular() || info.Size() > maxKept:
		return nil, nil
	}
	o := &Original{Mode: info.Mode()}
	o.UID, o.GID = draft.Owner(info)
	o.Data, err = tree.ReadFile(name)
	return o, err
}

func describe(tree plan.Tree, p string) (string, error) {
	name := draft.Name(p)
	info, err := tree.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return leftNothing, nil
	case err != nil:
		return "", err
	case info.IsDir():
		return leftDir, nil
	case info.Mode()&fs.ModeSymlink != 0:
		target, err := tree.ReadLink(name)
		return "link to " + target, err
	case info.Size() > maxKept:
		return fmt.Sprintf("%d bytes", info.Size()), nil
	}
	data, err := tree.ReadFile(name)
	return fmt.Sprintf("sha256:%x", sha256.Sum256(data)), err
}
