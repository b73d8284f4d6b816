package scrub

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/plan"
)

// unitDirs leaves out that of the packages, whose units are for any machine.
const unitDirs = "/etc/systemd/system/ /usr/local/lib/systemd/system/ "

// inUnitDirs is for glob.
func inUnitDirs(pattern string) string { return strings.ReplaceAll(unitDirs, " ", pattern+" ") }

// setting returns the last value that a unit gives to key, which is the one that holds.
func setting(unit, key string) (value string) {
	assignment := regexp.MustCompile(`(?m)` + indent + key + `[ \t]*=(.*)`)
	for _, match := range assignment.FindAllStringSubmatch(unit, -1) {
		value = strings.TrimSpace(match[len(match)-1])
	}
	return value
}

// mountUnits treats each unit as the line of fstab that says the same.
func (s *scrubber) mountUnits() {
	s.eachText(inUnitDirs("*.mount"), func(file, text string) {
		what, where := setting(text, "What"), setting(text, "Where")
		if !path.IsAbs(where) || strings.HasSuffix(what, ".snap") { // a snap is in the image, and its unit is snapd's
			return
		}
		fields := []string{what, where, setting(text, "Type"), cmp.Or(setting(text, "Options"), "defaults")}
		s.removeKeys(strings.Join(fields, " "))
		fixed := s.mount(file, slices.Clone(fields))
		if fixed == nil {
			s.removeUnits(file, strings.TrimSuffix(file, ".mount")+".automount")
		} else if !slices.Equal(fixed, fields) {
			s.rewrite(file, fmt.Sprintf("%s\n[Mount]\nWhat=%s\nOptions=%s\n", text, fixed[0], fixed[3]))
		}
	})
}

func (s *scrubber) swapUnits() {
	s.eachText(inUnitDirs("*.swap"), func(file, text string) {
		what := setting(text, "What")
		if strings.HasPrefix(what, "/dev/zram") {
			return
		}
		swap := finding{"swap on " + what, ""}
		s.report(swap, file)
		if s.isRegular(what) {
			s.remove(swap, what)
		}
		s.removeUnits(file)
	})
}

// removeUnits also takes out the links that enable them.
func (s *scrubber) removeUnits(files ...string) {
	for _, file := range s.glob(inUnitDirs("*") + inUnitDirs("*.wants/*")) {
		if slices.ContainsFunc(files, func(unit string) bool { return path.Base(unit) == path.Base(file) }) {
			s.check(s.tree.Apply(plan.Remove(file, why)))
		}
	}
}
