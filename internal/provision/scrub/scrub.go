// Package scrub takes out of a base what belongs to the machine that it came from. One image
// goes on every machine, so a login or a token would leak, and an address or a mount would break
// all the other machines. It is for images alone: a machine that runs keeps what is its own.
package scrub

import (
	"cmp"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/hint"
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
// What it cannot fix is an error that names the file.
func Base(tree *draft.Draft, o Options) (report []string, err error) {
	homes, err := account.Homes(tree)
	if err != nil {
		return nil, err
	}
	s := &scrubber{Options: o, tree: tree, homes: homes, files: map[finding][]string{}}
	for _, step := range []func(){
		s.keyFiles, s.applyRules, s.cloudInit, s.netplan, s.kernelArgs, s.mounts, s.mountUnits, s.swapUnits,
		s.remountRoot, s.dataLinks,
	} {
		step()
	}
	if s.err != nil {
		return nil, s.err
	}
	for _, f := range s.findings {
		report = append(report, f.line(s.files[f]))
	}
	return report, nil
}

// scrubber keeps the first error, so that its steps read as lists.
type scrubber struct {
	Options
	tree  *draft.Draft
	homes []string
	// startsReadOnly is set if the kernel is told to mount root so, and hasRootLine if fstab then remounts it.
	startsReadOnly, hasRootLine bool
	// findings are in the order of their discovery.
	findings []finding
	files    map[finding][]string
	err      error
}

func (s *scrubber) check(err error) { s.err = cmp.Or(s.err, err) }

func (s *scrubber) refuse(file, what, next string) {
	s.check(hint.With(fmt.Errorf("the base's %s has %s, which cannot go on every machine", file, what), "%s", next))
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
			files = append(files, draft.Glob(s.tree, path.Join(dir, pattern))...)
		}
	}
	slices.Sort(files)
	return slices.Compact(files)
}

// eachText calls do with every regular file that matches. One that is not text, such as
// an editor's swap file, is passed as it is, since it may still hold a secret.
func (s *scrubber) eachText(patterns string, do func(file, text string)) {
	for _, file := range s.glob(patterns) {
		if !s.isRegular(file) {
			continue
		}
		text, err := draft.ReadText(s.tree, file)
		if err != nil {
			text = string(s.read(file))
		}
		do(file, text)
	}
}

func (s *scrubber) isRegular(file string) bool {
	info, err := s.tree.Stat(draft.Name(file))
	return err == nil && info.Mode().IsRegular()
}

func (s *scrubber) read(file string) []byte {
	data, err := s.tree.ReadFile(draft.Name(file))
	s.checkRead(file, err)
	return data
}

func (s *scrubber) checkRead(file string, err error) {
	if err != nil {
		s.check(fmt.Errorf("read %s in the base: %w", file, err))
	}
}

// rewrite follows a symlink, or the old content would stay at its target.
func (s *scrubber) rewrite(file, text string) {
	file, err := s.tree.Resolve(file)
	s.check(err)
	s.check(s.tree.Apply(draft.Rewrite(s.tree, file, []byte(text), why)))
}

const why = "of one machine only"

// remove takes out a file, or a directory with all that is in it. What holds nothing is left alone.
func (s *scrubber) remove(f finding, top string) {
	if !draft.Exists(s.tree, top) { // it went under another name
		return
	}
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
		for _, entry := range entries {
			err = cmp.Or(err, walk(path.Join(file, entry.Name())))
		}
		holdsData = holdsData || !info.IsDir() && info.Size() > 0
		changes = append(changes, plan.Remove(file, why))
		return err
	}
	s.checkRead(top, walk(top))
	if holdsData {
		s.report(f, top)
		s.check(s.tree.Apply(changes...))
	}
}

// rule finds one kind of thing by the files that it is kept in. With no edits and no refusal it removes them.
type rule struct {
	finding
	// files are patterns, as for glob.
	files string
	// holding, if set, is a regular expression that a file must match. Here and in edits, ^ and $ match at each line.
	holding string
	// edits are pairs of a regular expression and its replacement.
	edits []string
	// refuse is for what cannot be taken out without breaking the rest.
	refuse bool
	// then is planned if the rule has taken something out.
	then []plan.Change
}

// dropLines is a rule that takes out the lines which begin with a match.
func dropLines(f finding, files, start string) rule {
	line := `^[ \t]*(` + start + `).*\n?`
	return rule{finding: f, files: files, holding: line, edits: []string{line, ""}}
}

func (s *scrubber) applyRules() {
	for _, r := range slices.Concat(loginRules, identityRules, networkRules, bootRules) {
		s.apply(r)
		if s.files[r.finding] != nil {
			s.check(s.tree.Apply(r.then...))
		}
	}
}

func (s *scrubber) apply(r rule) {
	if r.holding == "" {
		for _, file := range s.glob(r.files) {
			s.remove(r.finding, file)
		}
		return
	}
	holding := regexp.MustCompile("(?m)" + r.holding)
	s.eachText(r.files, func(file, text string) {
		matches := holding.FindAllString(text, -1)
		if matches == nil {
			return
		}
		f := r.finding
		if f == fixedAddress {
			f = fixedAddresses(matches...)
		}
		switch {
		case r.refuse:
			s.refuse(file, f.what, "take it out there, or build from the vendor's image")
		case r.edits == nil:
			target, err := s.tree.Resolve(file)
			s.check(err)
			s.remove(f, target)
			s.check(s.tree.Apply(plan.Remove(file, why)))
		default:
			for edit := range slices.Chunk(r.edits, 2) {
				text = regexp.MustCompile("(?m)"+edit[0]).ReplaceAllString(text, edit[1])
			}
			s.report(f, file)
			s.rewrite(file, text)
		}
	})
}
