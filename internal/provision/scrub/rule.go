package scrub

import (
	"regexp"
	"slices"

	"github.com/prole-image/prole-image/internal/shared/plan"
)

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
