package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

var licenceFile = regexp.MustCompile(`(?i)^((un)?licen[cs]e|copying|notice)`)

// licences returns the notices that must go with a platform's program: those of
// Go, and of each module in it or in the node binaries that it carries.
func licences(goos, arch string) ([]byte, error) {
	dirs := map[string]string{}
	for command, env := range map[string][]string{
		"./cmd/prole-image":     {"GOOS=" + goos, "GOARCH=" + arch},
		"./cmd/prole-firstboot": {"GOOS=linux"},
	} {
		const format = "{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}"
		list, err := goTool(".", env, "list", "-deps", "-f", format, command)
		if err != nil {
			return nil, err
		}
		for line := range strings.SplitSeq(list, "\n") {
			module, dir, _ := strings.Cut(line, " ")
			dirs[module] = dir
		}
	}
	var out bytes.Buffer
	for _, module := range slices.Sorted(maps.Keys(dirs)) {
		entries, err := os.ReadDir(dirs[module])
		if err != nil {
			return nil, err
		}
		entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool {
			return e.IsDir() || !licenceFile.MatchString(e.Name())
		})
		if len(entries) == 0 {
			return nil, hint.With(fmt.Errorf("%s has no licence file", module),
				"look in %s, and add the file's name to licenceFile", dirs[module])
		}
		// Some distributions take the licence out of GOROOT. This module has the same one.
		title := strings.Replace(module, "golang.org/x/sys", "Go, and golang.org/x/sys", 1)
		for _, entry := range entries {
			text, err := os.ReadFile(filepath.Join(dirs[module], entry.Name()))
			if err != nil {
				return nil, err
			}
			fmt.Fprintf(&out, "==== %s: %s\n\n%s\n", title, entry.Name(), text)
		}
	}
	return out.Bytes(), nil
}
