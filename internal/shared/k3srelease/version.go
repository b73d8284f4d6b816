package k3srelease

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Version is a k3s release, such as v1.36.4+k3s1 or v1.37.0-rc2+k3s1.
type Version struct {
	Major, Minor, Patch int
	// RC numbers a release candidate; it is 0 for a final release.
	RC int
	// Revision is the number after "+k3s".
	Revision int
}

var versionPattern = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})(?:-rc([1-9]\d{0,3}))?[+-]k3s(\d{1,4})$`)

// ParseVersion reads a release name. It also takes one without the "v", and one
// with "-k3s" as in the tags of container images.
func ParseVersion(text string) (Version, error) {
	m := versionPattern.FindStringSubmatch(text)
	if m == nil {
		err := fmt.Errorf("%q is not a k3s version", text)
		if m := versionPattern.FindStringSubmatch(text + "+k3s1"); m != nil {
			return Version{}, hint.With(err, "did you mean %s?", versionOf(m))
		}
		return Version{}, hint.With(err, "a version looks like v1.36.4+k3s1")
	}
	return versionOf(m), nil
}

func versionOf(match []string) Version {
	var v Version
	for i, field := range []*int{&v.Major, &v.Minor, &v.Patch, &v.RC, &v.Revision} {
		*field, _ = strconv.Atoi(match[i+1]) // digits, or empty for no candidate
	}
	return v
}

func (v Version) String() string {
	candidate := ""
	if v.RC > 0 {
		candidate = fmt.Sprintf("-rc%d", v.RC)
	}
	return fmt.Sprintf("v%d.%d.%d%s+k3s%d", v.Major, v.Minor, v.Patch, candidate, v.Revision)
}

// Compare returns -1, 0 or 1 as v is older than, the same as or newer than w.
// Unlike semantic versioning it counts the revision, each of which has its own candidates.
func (v Version) Compare(w Version) int {
	// Less one and unsigned, a final release's 0 comes after every candidate.
	return cmp.Or(cmp.Compare(v.Major, w.Major), cmp.Compare(v.Minor, w.Minor), cmp.Compare(v.Patch, w.Patch),
		cmp.Compare(v.Revision, w.Revision), cmp.Compare(uint(v.RC-1), uint(w.RC-1)))
}
