package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
)

// nfpmDir holds the package's description, and the module that pins nfpm.
const nfpmDir = "packaging/nfpm"

// deb lays the files out as in the archive, and has nfpm make a package of them.
func (r *release) deb(files tree, arch string) ([]byte, error) {
	stage, err := os.MkdirTemp("", "prole-deb-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(stage)
	const manual = "man/" + program + ".1"
	files[manual+".gz"] = gzipped(files[manual])
	for name, data := range files {
		if _, err := atomicfile.Write(filepath.Join(stage, name), data, mode(name)); err != nil {
			return nil, err
		}
	}
	target := filepath.Join(stage, "package.deb")
	env := []string{"STAGE=" + stage, "DEB_ARCH=" + arch, "DEB_VERSION=" + debianVersion(r.version),
		fmt.Sprint("SOURCE_DATE_EPOCH=", r.date.Unix())}
	if _, err := goTool(nfpmDir, env, "tool", "nfpm", "package", "--target", target); err != nil {
		return nil, err
	}
	return os.ReadFile(target)
}

// described splits what `git describe` prints into the tag's number, its pre-release, and what came after the tag.
var described = regexp.MustCompile(`^v?(\d+\.\d+\.\d+)(-.+?)??(-\d+-g[0-9a-f]+(?:-dirty)?|-dirty)?$`)

// debianVersion rewrites a version so that dpkg puts a pre-release before its
// release, later commits after it, and a build with no tag before all.
func debianVersion(version string) string {
	part := func(sign, text string) string {
		if text == "" {
			return ""
		}
		return sign + strings.ReplaceAll(strings.TrimPrefix(text, "-"), "-", ".")
	}
	match := described.FindStringSubmatch(version)
	if match == nil {
		return "0.0.0" + part("~", version)
	}
	return match[1] + part("~", match[2]) + part("+", match[3])
}
