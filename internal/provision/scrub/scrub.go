// Package scrub takes out of a base what belongs to the machine that it came from. One image
// goes on every card, so a login or a token would leak, and an address or a mount would break
// all the other machines. It is for images alone: a machine that runs keeps what is its own.
package scrub

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/provision/account"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Partition returns a name for the image's partition at mountPoint that holds on any disk, or "" if
// there is none. It also reports whether device, spelled as in fstab, means that partition.
type Partition func(mountPoint, device string) (name string, same bool)

// Options is what Base needs to know of the build.
type Options struct {
	Board boards.Board
	// BootDir is where the FAT partition is mounted, if there is one.
	BootDir string
	// KernelArgs are the config's.
	KernelArgs []string
	// Required are the paths of its storage.mounts.
	Required []string
	// Partition is nil for a tree that is on no disk.
	Partition Partition
}

// Base changes tree, and returns a line for each kind of thing that it took out.
// What it cannot mend is an error that names the file.
func Base(tree *draft.Draft, o Options) (report []string, err error) {
	s := &scrubber{Options: o, tree: tree, files: map[finding][]string{}}
	if s.homes, err = account.Homes(tree); err != nil {
		return nil, err
	}
	steps := []func() error{
		s.keyFiles, s.applyRules, s.cloudInit, s.netplan, s.kernelArgs, s.mounts, s.mountUnits, s.swapUnits,
		s.remountRoot, s.dataLinks,
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, err
		}
	}
	for _, f := range s.findings {
		report = append(report, f.line(s.files[f]))
	}
	return report, nil
}

type scrubber struct {
	Options
	tree  *draft.Draft
	homes []string
	// startsReadOnly is set if the kernel is told to mount root so, and hasRootLine if fstab then remounts it.
	startsReadOnly, hasRootLine bool
	// findings are in the order of their discovery.
	findings []finding
	files    map[finding][]string
}

// finding is a kind of thing that is taken out, and what to do instead. Neither quotes a secret.
type finding struct{ what, advice string }

func (f finding) line(files []string) string {
	const shown = 5
	where := strings.Join(files[:min(len(files), shown)], ", ")
	if len(files) > shown {
		where += fmt.Sprintf(" and %d more", len(files)-shown)
	}
	return strings.TrimSuffix(fmt.Sprintf("took out of the base: %s (%s); %s", f.what, where, f.advice), "; ")
}

func (s *scrubber) report(f finding, file string) {
	if s.files[f] == nil {
		s.findings = append(s.findings, f)
	}
	if !slices.Contains(s.files[f], file) {
		s.files[f] = append(s.files[f], file)
	}
}

// glob takes patterns with blanks between them. ~ stands for every home, and FAT for the boot partition.
func (s *scrubber) glob(patterns string) (files []string) {
	for pattern := range strings.FieldsSeq(patterns) {
		dirs := []string{"/"}
		if rest, ok := strings.CutPrefix(pattern, "~"); ok {
			dirs, pattern = s.homes, rest
		} else if rest, ok := strings.CutPrefix(pattern, "FAT"); ok {
			dirs, pattern = strings.Fields(s.BootDir), rest
		}
		for _, dir := range dirs {
			names, _ := fs.Glob(s.tree, draft.Name(path.Join(dir, pattern))) // fails only on a bad pattern
			for _, name := range names {
				files = append(files, "/"+name)
			}
		}
	}
	slices.Sort(files)
	return slices.Compact(files)
}

// eachText calls do with every regular file that matches. One that is not text, such as
// an editor's swap file, is passed as it is, since it may still hold a secret.
func (s *scrubber) eachText(patterns string, do func(file, text string) error) error {
	for _, file := range s.glob(patterns) {
		if info, err := s.tree.Stat(draft.Name(file)); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, err := draft.ReadText(s.tree, file)
		if err != nil {
			data, rawErr := s.tree.ReadFile(draft.Name(file))
			if text = string(data); rawErr != nil {
				return err
			}
		}
		if err := do(file, text); err != nil {
			return err
		}
	}
	return nil
}

// rewrite follows a symlink, or the old content would stay at its target.
func (s *scrubber) rewrite(file, text string) error {
	file, err := s.tree.Resolve(file)
	if err != nil {
		return err
	}
	c, err := draft.Rewrite(s.tree, file, []byte(text), why)
	if err != nil {
		return err
	}
	return s.tree.Apply(c)
}

const why = "of one machine only"

// remove takes out a file, or a directory with all that is in it. What holds nothing is left alone.
func (s *scrubber) remove(f finding, top string) error {
	var changes []plan.Change
	holdsData := false
	var walk func(file string) error
	walk = func(file string) error {
		info, err := s.tree.Lstat(draft.Name(file))
		if err != nil {
			return err
		}
		var entries []fs.DirEntry
		if info.IsDir() {
			entries, err = s.tree.ReadDir(draft.Name(file))
		}
		for i := 0; i < len(entries) && err == nil; i++ {
			err = walk(path.Join(file, entries[i].Name()))
		}
		holdsData = holdsData || !info.IsDir() && info.Size() > 0
		changes = append(changes, plan.Remove(file, why))
		return err
	}
	if !draft.Exists(s.tree, top) { // it went under another name
		return nil
	}
	if err := walk(top); err != nil {
		return fmt.Errorf("read %s in the base: %w", top, err)
	}
	if !holdsData {
		return nil
	}
	s.report(f, top)
	return s.tree.Apply(changes...)
}
